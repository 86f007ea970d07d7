"""FBGEMM's running sums and ranges, in loops that also check them. The composites explain what fails."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from njt_kernels.numba import runtime
from njt_kernels.numba.integers import rises, running_sums, scan
from njt_kernels.numba.memory import pointer, segment_of
from njt_kernels.numba.pieces import SEGMENT_COST, in_blocks
from njt_kernels.numba.simd import KINDS


@runtime.jit
def _sums(out: int, lengths: ndarray, zero_first: bool, total_last: bool) -> bool:
    sums = pointer(out, lengths)
    if zero_first:
        sums[0] = 0
    summed = lengths if total_last else lengths[:-1]
    return running_sums(out + zero_first * lengths.itemsize, lengths, summed)


def _cumsum(lengths: Tensor, shape: Sequence[int], zero_first: bool, total_last: bool) -> Any:
    if not runtime.are_indices(lengths):
        return NotImplemented
    out = runtime.empty(shape, lengths.dtype)
    return out if _sums(out.data_ptr(), lengths.numpy().ravel(), zero_first, total_last) else NotImplemented


def asynchronous_complete_cumsum(t_in: Tensor) -> Any:
    return _cumsum(t_in, (t_in.numel() + 1,), True, True) if t_in.dim() == 1 else NotImplemented


def asynchronous_inclusive_cumsum(t_in: Tensor) -> Any:
    return _cumsum(t_in, t_in.shape, False, True)


def asynchronous_exclusive_cumsum(t_in: Tensor) -> Any:
    return _cumsum(t_in, t_in.shape, True, False)


@runtime.loop
def _count(begin: int, end: int, out: int, kind: ndarray, offsets: ndarray) -> None:
    """What is written past the end of a segment, the next ones overwrite."""
    positions = pointer(out, kind)
    for segment in range(segment_of(offsets, begin), segment_of(offsets, end - 1) + 1):
        start = offsets[segment]
        first, last = max(start, begin), min(offsets[segment + 1], end)
        for row in range(first, first + in_blocks(last - first, end - first)):
            positions[row] = row - start


def _ranges(like: Tensor, offsets: ndarray) -> Tensor:
    out = runtime.empty((offsets.item(-1),), like.dtype)
    _count(out.numel(), out.nbytes + SEGMENT_COST * len(offsets), out.data_ptr(), KINDS[like.dtype], offsets)
    return out


def offsets_range(starts: Tensor, size: int) -> Any:
    if not (starts.dim() == 1 and runtime.are_indices(starts) and size <= torch.iinfo(starts.dtype).max):
        return NotImplemented
    offsets = np.empty(starts.numel() + 1, np.int64)
    offsets[:-1], offsets[-1] = starts.numpy(), size
    return _ranges(starts, offsets) if rises(offsets, size) else NotImplemented


def lengths_range(lengths: Tensor, shape: Sequence[int] | None = None) -> Any:
    if not (lengths.dim() == 1 and runtime.are_indices(lengths)):
        return NotImplemented
    offsets = np.empty(lengths.numel() + 1, np.int64)
    valid = scan(offsets, lengths.numpy())
    fits = shape is None or (min(shape, default=0) >= 0 and math.prod(shape) == offsets.item(-1))
    return _ranges(lengths, offsets) if valid and fits else NotImplemented
