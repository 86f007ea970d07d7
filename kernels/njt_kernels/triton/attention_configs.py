"""The compile-time constants of the attention kernel, and the tile sizes that measured fastest."""

import functools
from typing import NamedTuple

import torch
import triton.language as tl

MAX_WIDTH = 256


class Tiling(NamedTuple):
    own: int
    other: int
    warps: int
    stages: int


# Set to use one tiling for every launch.
FORCED: Tiling | None = None
# Small, so that the rare second attempt claims no more registers than the first.
_RETRY = Tiling(16, 16, 0, 1)


class Variant(NamedTuple):
    """What a launch computes, apart from sizes that change with the batch."""

    own_heads: int
    group: int
    width: int
    v_width: int
    owns_keys: bool
    bias: bool
    float_bias: bool
    bias_per_key: bool
    bias_grad: bool
    dropout: bool
    precision: str


class Config:
    """A variant and a tiling, as the constants `OWN_HEADS`, `OWN` and so on."""

    def __init__(self, variant: Variant, tiling: Tiling) -> None:
        self._name = "_".join(map(str, (*variant, *tiling)))
        for name, value in (variant._asdict() | tiling._asdict()).items():
            setattr(self, name.upper(), tl.constexpr(value))

    def __repr__(self) -> str:
        """Keys Triton's cache on disk."""
        return self._name


@functools.cache
def constants(variant: Variant, tiling: Tiling) -> tuple[Config, Config]:
    """For the first attempt and the second, which must not add to the gradient of the bias again."""
    return Config(variant, tiling), Config(variant._replace(bias_grad=False), _RETRY)


def tiling(kernel: str, width: int, itemsize: int, long: bool, plain: bool, device: torch.device) -> Tiling:
    return Tiling(*FORCED) if FORCED else Tiling(64, 32, 4, 2)


def precision(dtype: torch.dtype) -> str:
    if dtype != torch.float32:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"
