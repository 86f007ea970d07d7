"""Copies of ranges of rows, and their sums."""

import numpy as np
import torch
from torch import Tensor

from njt_kernels import elements, entries, metadata
from njt_kernels.numba import memory, runtime
from njt_kernels.numba.emitter import LANES
from njt_kernels.numba.memory import Rows, clear, copy_rows, pointer, segment_of
from njt_kernels.numba.pieces import SEGMENT_COST
from njt_kernels.numba.routines import keep
from njt_kernels.numba.simd import KINDS, apply, load_some, store_some

# Segments of fewer bytes take about as long to skip as to add.
SHORT_SEGMENT = 256
# This many bytes stay in a core's cache from being cleared to being added to.
PART = 1 << 17


@runtime.loop
def _copy(begin: int, end: int, out: int, values: Rows, starts: np.ndarray, offsets: np.ndarray) -> None:
    start, stop, size, stride = values
    for segment in range(segment_of(offsets, begin), segment_of(offsets, end - 1) + 1):
        first, last = max(offsets[segment], begin), min(offsets[segment + 1], end)
        source = start + (starts[segment] + first - offsets[segment]) * stride
        copy_rows(out + first * size, source, last - first, size, stride, (out + end * size, stop))


@runtime.loop
def _scatter(
    begin: int,
    end: int,
    parts: int,
    shape: tuple[int, int],
    out: int,
    values: int,
    kind: np.ndarray,
    wide: np.ndarray,
    starts: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Each part of the output goes through all segments in order, so sums neither race nor vary.

    Sums of a `wide` kind are kept in scratch, and then rounded.
    """
    (rows, width), rounds = shape, wide.itemsize > kind.itemsize
    size, sum_size = width * kind.itemsize, width * wide.itemsize
    scratch = np.empty((rows // parts + 1) * width if rounds else 0, np.float32)
    for part in range(begin, end):
        low, high = rows * part // parts, rows * (part + 1) // parts
        sums = np.int64(scratch.ctypes.data) if rounds else out + low * size
        clear(sums, (high - low) * sum_size)
        for segment in range(len(starts)):
            start, length = starts[segment], offsets[segment + 1] - offsets[segment]
            first, last = max(start, low), min(start + length, high)
            if first < last:
                target, count = sums + (first - low) * sum_size, (last - first) * width
                source = values + (offsets[segment] + first - start) * size
                apply(target, wide, target, source, kind, False, count, count)
        for at in range(0, (high - low) * width if rounds else 0, LANES):
            count = (high - low) * width - at
            vector = load_some(sums // 4 + at, count, np.float32)
            store_some(out // 2 + low * width + at, vector, count, np.uint16)
    keep(scratch)


@runtime.loop
def _range_rows(begin: int, end: int, out: int, starts: np.ndarray, offsets: np.ndarray) -> None:
    found = pointer(out, offsets)
    for segment in range(segment_of(offsets, begin), segment_of(offsets, end - 1) + 1):
        shift = starts[segment] - offsets[segment]
        for row in range(max(offsets[segment], begin), min(offsets[segment + 1], end)):
            found[row] = row + shift


@runtime.jit
def _in_range(starts: np.ndarray, offsets: np.ndarray, limit: int) -> bool:
    valid = True
    for segment in range(len(starts)):
        length = offsets[segment + 1] - offsets[segment]
        valid &= (length == 0) | ((starts[segment] >= 0) & (starts[segment] <= limit - length))
    return valid


def range_rows(starts: Tensor, offsets: Tensor, rows: int, limit: int) -> Tensor:
    out = runtime.empty((rows,), torch.int64)
    _range_rows(rows, out.nbytes, out.data_ptr(), *_checked_ranges("range_rows", starts, offsets, limit))
    return out


def segment_copy(values: Tensor, starts: Tensor, offsets: Tensor, rows: int) -> Tensor:
    return copy_ranges(values, *_checked_ranges("segment_copy", starts, offsets, values.shape[0]), rows)


def copy_ranges(values: Tensor, starts: np.ndarray, offsets: np.ndarray, rows: int) -> Tensor:
    """`segment_copy` of ranges that have been checked."""
    values, row_shape, source = memory.whole_rows(values, 1)
    out = runtime.empty((rows, *row_shape), values.dtype)
    _copy(rows, 2 * out.nbytes + SEGMENT_COST * len(starts), out.data_ptr(), source, starts, offsets)
    return out


def segment_scatter(values: Tensor, starts: Tensor, offsets: Tensor, rows: int) -> Tensor:
    return add_segments(values, *_checked_ranges("segment_scatter", starts, offsets, rows), rows)


def add_segments(values: Tensor, starts: np.ndarray, offsets: np.ndarray, rows: int) -> Tensor:
    """`segment_scatter` that cuts ranges off at `rows`."""
    if values.dtype not in KINDS:
        return NotImplemented
    values, row_shape, dtype = values.contiguous(), values.shape[1:], values.dtype
    out, wide = runtime.empty((rows, *row_shape), dtype), KINDS[elements.accumulator(dtype)]
    cost = out.nbytes + 2 * values.nbytes + SEGMENT_COST * len(starts)
    affordable = values.nbytes // (SHORT_SEGMENT * max(len(starts), 1))
    parts = max(min(out.numel() * wide.itemsize // PART, affordable), runtime.threads_for(cost))
    operands = out.data_ptr(), values.data_ptr(), KINDS[dtype], wide
    _scatter(parts, cost, parts, (rows, row_shape.numel()), *operands, starts, offsets)
    return out


def _checked_ranges(op: str, starts: Tensor, offsets: Tensor, limit: int) -> tuple[np.ndarray, np.ndarray]:
    ranges = runtime.integers(starts), metadata.host_offsets(offsets)
    if not _in_range(*ranges, limit):
        entries.check_ranges(op, *ranges, limit)
    return ranges
