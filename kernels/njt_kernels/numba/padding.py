"""Padding and unpadding, a run of rows at a time."""

from typing import Any

import numpy as np
from numba.extending import register_jitable
from torch import Tensor

from njt_kernels import metadata
from njt_kernels.elements import Scalar
from njt_kernels.numba import copy, memory, runtime
from njt_kernels.numba.memory import copy_rows, fill, segment_of
from njt_kernels.numba.simd import KINDS, apply


@runtime.loop
def _pad(
    begin: int,
    end: int,
    out: int,
    values: int,
    values_end: int,
    size: int,
    stride: int,
    offsets: np.ndarray,
    length: int,
    value: np.ndarray,
    left: bool,
) -> None:
    """Covers the slots of the flattened `(B, length)`. Each gap between sequences is filled at once."""
    done, ends = begin, (out + end * size, values_end)
    for sequence in range(max(begin // length, 0), (end - 1) // length + 1):
        kept = min(offsets[sequence + 1] - offsets[sequence], length)
        slot = sequence * length + (length - kept if left else 0)
        first, last = max(slot, begin), min(slot + kept, end)
        if first < last:
            fill(out + done * size, (first - done) * size, value)
            source = values + (offsets[sequence] + first - slot) * stride
            copy_rows(out + first * size, source, last - first, size, stride, ends)
            done = last
    fill(out + done * size, (end - done) * size, value)


@runtime.loop
def _unpad(
    begin: int,
    end: int,
    out: int,
    dense: int,
    dense_end: int,
    size: int,
    batch_stride: int,
    stride: int,
    offsets: np.ndarray,
    length: int,
    value: np.ndarray,
    left: bool,
) -> None:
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
    dense: int,
    dense_end: int,
    size: int,
    batch_stride: int,
    stride: int,
    offsets: np.ndarray,
    length: int,
    kind: np.ndarray,
    product: bool,
) -> None:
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
    values, size, stride = memory.whole_rows(values)
    host = metadata.host_offsets(offsets)
    out = runtime.empty((len(host) - 1, max_length, *values.shape[1:]), values.dtype)
    arguments = (
        memory.end_of(values),
        size,
        stride,
        host,
        max_length,
        memory.filler(value, values.dtype),
        left,
    )
    _pad(
        (len(host) - 1) * max_length,
        out.nbytes + values.nbytes,
        out.data_ptr(),
        values.data_ptr(),
        *arguments,
    )
    return out


def unpad(dense: Tensor, offsets: Tensor, rows: int, fill: Scalar, left: bool) -> Tensor:
    if dense.itemsize > 8 or not memory.has_whole_rows(dense, 2):
        return NotImplemented
    out = runtime.empty((rows, *dense.shape[2:]), dense.dtype)
    _unpad(
        rows, 2 * out.nbytes, out.data_ptr(), *_padded(dense, offsets), memory.filler(fill, dense.dtype), left
    )
    return out


def combine(values: Tensor, offsets: Tensor, dense: Tensor, op: str) -> Tensor:
    if values.dtype not in KINDS or not memory.has_whole_rows(dense, 2):
        return NotImplemented
    values, out = values.contiguous(), runtime.empty(values.shape, values.dtype)
    arguments = *_padded(dense, offsets), KINDS[values.dtype], op == "mul"
    _combine(values.shape[0], 3 * out.nbytes, out.data_ptr(), values.data_ptr(), *arguments)
    return out


def position_sum(values: Tensor, offsets: Tensor, length: int) -> Tensor:
    host = metadata.host_offsets(offsets)
    return copy.add_segments(values, np.zeros(len(host) - 1, np.int64), host, length)


def _padded(dense: Tensor, offsets: Tensor) -> tuple[Any, ...]:
    shape, strides, itemsize = dense.shape, dense.stride(), dense.itemsize
    batch_stride = strides[0] * itemsize if shape[0] > 1 else 0
    layout = shape[2:].numel() * itemsize, batch_stride, strides[1] * itemsize
    return dense.data_ptr(), memory.end_of(dense), *layout, metadata.host_offsets(offsets), shape[1]
