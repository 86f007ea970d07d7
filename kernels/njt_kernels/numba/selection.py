"""FBGEMM's selections of sequences, each in two loops. The composites explain what fails a check."""

from typing import Any

import numpy as np
from numpy import ndarray
from torch import Tensor

from njt_kernels.entries import INT64_MAX
from njt_kernels.numba import runtime
from njt_kernels.numba.copy import copy_ranges
from njt_kernels.numba.integers import scan
from njt_kernels.numba.memory import pointer


@runtime.jit
def _ranges(out: int, lengths: ndarray, group: int, index: ndarray, rows: int, ranges: ndarray) -> int:
    """Choose runs of `group` sequences: write their lengths, starts and offsets. Gives their rows, or -1."""
    offsets, chosen = np.empty(len(lengths) + 1, np.int64), pointer(out, lengths)
    if not scan(offsets, lengths) or offsets[-1] != rows or rows > INT64_MAX // (len(index) + 1):
        return -1
    runs, total = len(lengths) // group, 0
    for at in range(len(index)):
        if not 0 <= index[at] < runs:
            return -1
        first = np.uint64(index[at] * group)
        ranges[0, at], ranges[1, at] = offsets[first], total
        total += offsets[first + np.uint64(group)] - offsets[first]
        for each in range(np.uint64(group)):
            chosen[at * group + np.int64(each)] = lengths[first + each]
    ranges[1, -1] = total
    return total


def _select(index: Tensor, lengths: Tensor, values: Tensor, weights: Tensor | None, rows: int | None) -> Any:
    """The lengths, values and weights of the entries `index` of dim 0 of `lengths`."""
    if not (index.dim() == 1 and runtime.are_indices(index, lengths) and values.is_cpu and values.dim()):
        return NotImplemented
    if weights is not None and not (weights.is_cpu and weights.shape[:1] == values.shape[:1]):
        return NotImplemented
    chosen, (count, *group) = index.numpy(), lengths.shape
    out, ranges = (
        runtime.empty((len(chosen), *group), lengths.dtype),
        np.empty((2, len(chosen) + 1), np.int64),
    )
    flat = lengths.numpy().ravel()
    total = _ranges(out.data_ptr(), flat, len(flat) // count, chosen, values.shape[0], ranges)
    if total < 0 or rows not in (None, total):
        return NotImplemented
    moved = ranges[0], ranges[1], total
    return out, copy_ranges(values, *moved), None if weights is None else copy_ranges(weights, *moved)


def jagged_index_select(values: Tensor, lengths: Tensor, indices: Tensor, rows: int | None = None) -> Any:
    found = _select(indices, lengths, values, None, rows) if lengths.dim() == 1 else NotImplemented
    return found if found is NotImplemented else [found[1], found[0]]


def permute_1D_sparse_data(
    permute: Tensor, lengths: Tensor, values: Tensor, weights: Tensor | None = None, rows: int | None = None
) -> Any:
    return _select(permute, lengths if lengths.dim() == 1 else lengths.flatten(), values, weights, rows)


def permute_2D_sparse_data(
    permute: Tensor, lengths: Tensor, values: Tensor, weights: Tensor | None = None, rows: int | None = None
) -> Any:
    return _select(permute, lengths, values, weights, rows) if lengths.dim() == 2 else NotImplemented
