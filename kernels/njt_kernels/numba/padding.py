"""Padding and unpadding, a run of rows at a time."""

import numpy as np
from numba.extending import register_jitable
from numpy import ndarray
from torch import Tensor

from njt_kernels import metadata
from njt_kernels.elements import Scalar
from njt_kernels.numba import copy, memory, runtime
from njt_kernels.numba.memory import Rows, copy_rows, fill, segment_of
from njt_kernels.numba.simd import KINDS, apply

# `Rows`, the bytes between sequences, and the rows in each.
_Padded = tuple[int, int, int, int, int, int]


@runtime.loop
def _pad(
    begin: int, end: int, out: int, values: Rows, offsets: ndarray, length: int, value: ndarray, left: bool
) -> None:
    """Covers the slots of the flattened `(B, length)`. Each gap between sequences is filled at once."""
    start, stop, size, stride = values
    done, ends = begin, (out + end * size, stop)
    for sequence in range(max(begin // length, 0), (end - 1) // length + 1):
        kept = min(offsets[sequence + 1] - offsets[sequence], length)
        slot = sequence * length + (length - kept if left else 0)
        first, last = max(slot, begin), min(slot + kept, end)
        if first < last:
            fill(out + done * size, (first - done) * size, value)
            source = start + (offsets[sequence] + first - slot) * stride
            copy_rows(out + first * size, source, last - first, size, stride, ends)
            done = last
    fill(out + done * size, (end - done) * size, value)


@runtime.loop
def _unpad(
    begin: int, end: int, out: int, padded: _Padded, offsets: ndarray, value: ndarray, left: bool
) -> None:
    dense, dense_end, size, stride, batch_stride, length = padded
    for sequence in range(segment_of(offsets, begin), segment_of(offsets, end - 1) + 1):
        start, stop = offsets[sequence], offsets[sequence + 1]
        first, middle, last = _cut(start, stop, length, begin, end)
        slot = first - start + (max(length - (stop - start), 0) if left else 0)
        source = dense + sequence * batch_stride + slot * stride
        copy_rows(out + first * size, source, middle - first, size, stride, (out + end * size, dense_end))
        if middle < last:
            fill(out + middle * size, (last - middle) * size, value)


@runtime.loop
def _combine(
    begin: int,
    end: int,
    out: int,
    values: int,
    padded: _Padded,
    offsets: ndarray,
    kind: ndarray,
    product: bool,
) -> None:
    dense, dense_end, size, stride, batch_stride, length = padded
    width = size // kind.itemsize
    for sequence in range(segment_of(offsets, begin), segment_of(offsets, end - 1) + 1):
        start = offsets[sequence]
        first, middle, last = _cut(start, offsets[sequence + 1], length, begin, end)
        runs, run = (1, (middle - first) * width) if stride == size else (middle - first, width)
        for row in range(first, first + runs):
            other = dense + sequence * batch_stride + (row - start) * stride
            room = min((end - row) * width, (dense_end - other) // kind.itemsize)
            apply(out + row * size, kind, values + row * size, other, kind, product, run, room)
        # Rows that have no slot meet the zeros that `kind` holds.
        for at in range(middle * size, last * size, kind.nbytes):
            count = min(kind.nbytes, last * size - at) // kind.itemsize
            apply(out + at, kind, values + at, kind.ctypes.data, kind, product, count, count)


@register_jitable
def _cut(start: int, stop: int, length: int, begin: int, end: int) -> tuple[int, int, int]:
    """A sequence's rows within `begin:end`: the first, the first that has no slot, and the end."""
    first, last = max(start, begin), min(stop, end)
    return first, max(min(start + length, last), first), last


def pad(values: Tensor, offsets: Tensor, max_length: int, value: Scalar, left: bool) -> Tensor:
    if values.itemsize > 8:
        return NotImplemented
    (values, row_shape, source), host = memory.whole_rows(values, 1), metadata.host_offsets(offsets)
    out, batch = runtime.empty((len(host) - 1, max_length, *row_shape), values.dtype), len(host) - 1
    filling = max_length, memory.filler(value, values.dtype), left
    _pad(batch * max_length, out.nbytes + values.nbytes, out.data_ptr(), source, host, *filling)
    return out


def unpad(dense: Tensor, offsets: Tensor, rows: int, fill: Scalar, left: bool) -> Tensor:
    if dense.itemsize > 8 or not memory.has_whole_rows(dense, 2):
        return NotImplemented
    (row_shape, padded), host = _padded(dense), metadata.host_offsets(offsets)
    out = runtime.empty((rows, *row_shape), dense.dtype)
    _unpad(rows, 2 * out.nbytes, out.data_ptr(), padded, host, memory.filler(fill, dense.dtype), left)
    return out


def combine(values: Tensor, offsets: Tensor, dense: Tensor, op: str) -> Tensor:
    if values.dtype not in KINDS or not memory.has_whole_rows(dense, 2):
        return NotImplemented
    values, out = values.contiguous(), runtime.empty(values.shape, values.dtype)
    operands = values.data_ptr(), _padded(dense)[1], metadata.host_offsets(offsets), KINDS[values.dtype]
    _combine(values.shape[0], 3 * out.nbytes, out.data_ptr(), *operands, op == "mul")
    return out


def position_sum(values: Tensor, offsets: Tensor, length: int) -> Tensor:
    host = metadata.host_offsets(offsets)
    return copy.add_segments(values, np.zeros(len(host) - 1, np.int64), host, length)


def _padded(dense: Tensor) -> tuple[tuple[int, ...], _Padded]:
    """The shape of a row, and the memory, of a tensor that has whole rows."""
    (_, row_shape, rows), shape = memory.whole_rows(dense, 2), dense.shape
    return row_shape, (*rows, dense.stride()[0] * dense.itemsize if shape[0] > 1 else 0, shape[1])
