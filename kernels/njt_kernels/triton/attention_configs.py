"""The compile-time constants of the attention kernel, and its tile sizes."""

import functools
from typing import NamedTuple

import torch
import triton.language as tl
from triton.language.target_info import current_target

MAX_WIDTH = 256


class Tiling(NamedTuple):
    own: int
    other: int
    warps: int
    stages: int


_PASSES = ("forward", "backward_queries", "backward_keys")
# A tiling for each pass, by the size of an element and the padded width. The tables follow the
# compiler's reports of registers and shared memory, and no timing.
_HOPPER = {
    (2, 32): ((64, 64, 4, 2), (64, 64, 4, 2), (64, 32, 4, 2)),
    (2, 64): ((64, 64, 4, 2), (64, 32, 4, 3), (64, 32, 4, 2)),
    (2, 128): ((64, 32, 4, 3), (64, 32, 4, 2), (64, 16, 4, 1)),
    (2, 256): ((64, 32, 8, 2), (32, 32, 8, 2), (32, 16, 8, 2)),
    (4, 32): ((64, 32, 4, 2), (64, 32, 4, 2), (64, 32, 4, 2)),
    (4, 64): ((64, 32, 4, 2), (64, 16, 4, 2), (64, 16, 4, 1)),
    (4, 128): ((16, 16, 4, 1), (16, 16, 8, 1), (16, 16, 4, 1)),
    (4, 256): ((16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
}
# A bias entry or a dropout draw for each score takes registers.
_HOPPER_CROWDED = _HOPPER | {
    (2, 128): ((64, 16, 4, 2), (64, 16, 4, 2), (64, 16, 4, 2)),
    (2, 256): ((64, 32, 8, 2), (32, 16, 4, 2), (32, 16, 8, 2)),
    (4, 64): ((64, 16, 4, 2), (32, 16, 8, 2), (32, 16, 4, 2)),
}
# These fit the 64 KiB of shared memory on AMD, and 99 KiB on NVIDIA.
_PORTABLE = {
    (2, 32): ((64, 32, 4, 2), (64, 32, 4, 2), (64, 32, 4, 2)),
    (2, 64): ((64, 32, 4, 3), (64, 32, 4, 2), (64, 16, 4, 3)),
    (2, 128): ((64, 32, 4, 2), (64, 16, 4, 2), (32, 16, 4, 2)),
    (2, 256): ((32, 16, 4, 2), (16, 16, 4, 2), (16, 16, 4, 1)),
    (4, 32): ((64, 32, 4, 2), (64, 16, 4, 2), (32, 16, 4, 2)),
    (4, 64): ((32, 16, 4, 2), (32, 16, 4, 2), (16, 16, 4, 1)),
    (4, 128): ((16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 8, 1)),
    (4, 256): ((16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
}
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


def tiling(run: str, variant: Variant, itemsize: int, device: torch.device) -> Tiling:
    """One tiling for all lengths, so that no batch causes a new compilation."""
    if FORCED:
        return Tiling(*FORCED)
    crowded = variant.dropout or (variant.bias and not variant.bias_per_key)
    table = (_HOPPER_CROWDED if crowded else _HOPPER) if _architecture(device) == 90 else _PORTABLE
    width = max(32, 1 << (max(variant.width, variant.v_width) - 1).bit_length())
    own, other, warps, stages = table[itemsize, width][_PASSES.index(run)]
    if crowded:
        other = min(other, 32 if run == "forward" else 16)
    return Tiling(own, other, warps, stages)


def precision(dtype: torch.dtype, device: torch.device) -> str:
    """Unless TF32 is allowed, float32 takes three TF32 products, as in torch's own attention."""
    if dtype != torch.float32 or not isinstance(_architecture(device), int):
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def _architecture(device: torch.device) -> int | str | None:
    """A number for NVIDIA and a name for AMD. Tensors off the GPU are interpreted, or compiled ahead."""
    return _gpu_architecture(device) if device.type == "cuda" else getattr(current_target(), "arch", None)


@functools.cache
def _gpu_architecture(device: torch.device) -> int | str:
    with torch.cuda.device(device):
        return current_target().arch
