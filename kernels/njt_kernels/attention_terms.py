"""The terms of attention that every backend must read alike: the window, the bias and dropout."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from njt_kernels import metadata
from njt_kernels.elements import accumulator

T = TypeVar("T")

# Dropout keeps a weight when the top 24 bits of a 32-bit hash reach `Terms.threshold`:
#     mix(mix(mix(query row ^ low half of seed) + head) ^ mix(key row + high half of seed))
# `mix` is x ^= x >> 16; x *= MIX[0]; x ^= x >> 13; x *= MIX[1]; x ^= x >> 16, as in MurmurHash3.
MIX = (0x85EBCA6B, 0xC2B2AE35)

# Beyond this a logsumexp has lost digits, and the weights recovered from it no longer add up to 1. That
# happens where a bias such as `finfo.min` covers a whole row.
PRECISE_LOGSUMEXP = 1e3


class Terms(NamedTuple):
    """The arguments of `attention` that follow q, k and v."""

    q_offsets: Tensor
    k_offsets: Tensor
    max_q: int
    max_k: int
    bias: Tensor | None
    bias_layout: str
    seed: Tensor | None
    scale: float
    dropout: float
    left: int | None
    right: int | None
    align_end: bool

    @property
    def threshold(self) -> int:
        return round(self.dropout * 2**24)

    @property
    def boost(self) -> float:
        """What dropout multiplies the weights that it keeps by."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0

    @property
    def window(self) -> tuple[int, int]:
        """`left` and `right` as numbers small enough to add to a position."""
        far = 2**60
        return (
            far if self.left is None else max(-far, min(self.left, far)),
            far if self.right is None else max(-far, min(self.right, far)),
        )

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """`build()`, computed once for this pair of offsets and this window."""
        keys = metadata.lookup(self.k_offsets)
        if keys is None:
            return build()
        full_key = (key, keys.identity, self.left, self.right, self.align_end)
        return metadata.cached(self.q_offsets, full_key, build)


class BiasSteps(NamedTuple):
    """Strides that address all three layouts: each multiplies the number that it is named after."""

    sequence: int = 0
    first_query_row: int = 0
    first_key_row: int = 0
    head: int = 0
    query: int = 0
    key: int = 0


def bias_steps(bias: Tensor | None, layout: str) -> BiasSteps:
    if bias is None:
        return BiasSteps()
    steps = [0 if size == 1 else step for size, step in zip(bias.shape, bias.stride(), strict=True)]
    if layout == "dense":
        return BiasSteps(steps[0], 0, 0, *steps[1:])
    row, head, column = steps
    if layout == "query":
        return BiasSteps(0, row, 0, head, row, column)
    return BiasSteps(0, 0, row, head, column, row)


def unit_stride(values: Tensor) -> Tensor:
    return values if values.stride(2) == 1 else values.clone(memory_format=torch.contiguous_format)


def new_outputs(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Unwritten `out` and `logsumexp`."""
    rows, heads, _ = q.shape
    return q.new_empty(rows, heads, v.shape[2]), q.new_empty(heads, rows, dtype=accumulator(q.dtype))
