"""Floats of up to 32 bits are reduced in vectors, a piece at a time. Other totals are kept in 64 bits."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy import ndarray
from torch import Tensor

from njt_kernels import elements, metadata
from njt_kernels.elements import identity
from njt_kernels.numba import lines, pieces, runtime, simd
from njt_kernels.numba.lines import inline
from njt_kernels.numba.matrices import address_of, aligned, keep, whole_vectors
from njt_kernels.numba.memory import Rows, repeat_row, segment_of, whole_rows
from njt_kernels.numba.pieces import NARROW, number, rows_in, rows_of, segments_from
from njt_kernels.numba.runtime import loop
from njt_kernels.numba.simd import LANES, load, splat, store_some

_SUM, _MEAN, _AMAX, _AMIN = range(4)
_IN_VECTORS = {"sum": _SUM, "mean": _MEAN, "amax": _AMAX, "amin": _AMIN}


def segment_reduce(values: Tensor, offsets: Tensor, op: str) -> Tensor:
    if not pieces.covers(values):
        return NotImplemented
    dtype, (rows, *row_shape) = values.dtype, values.shape
    bounds, width = metadata.host_offsets(offsets), values.numel() // rows
    in_vectors = dtype in lines.DTYPES and op in _IN_VECTORS
    out = runtime.empty((len(bounds) - 1, *row_shape), elements.accumulator(dtype))
    cuts = (pieces.cut_short if in_vectors else pieces.cut)(offsets, rows, width)
    if in_vectors and cuts is None:
        _fold_in_vectors(values, bounds, op, width, out)
        return runtime.narrowed(out, dtype)
    summing, start = "sum" if op == "mean" else op, identity(op, dtype)
    partials = out if cuts is None else runtime.empty((len(cuts.offsets) - 1, width), out.dtype)
    if in_vectors and cuts is not None:
        _fold_in_vectors(values, cuts.offsets, summing, width, partials)
    else:
        fold(rows_of(values), bounds if cuts is None else cuts.offsets, summing, start, rows_of(partials))
    if cuts is not None:
        fold(rows_of(partials), cuts.firsts, summing, start, rows_of(out))
    if op == "mean":
        out.view(-1, width).div_(offsets.diff()[:, None])
    return out.to(dtype)


def _fold_in_vectors(values: Tensor, bounds: ndarray, op: str, width: int, out: Tensor) -> None:
    values, address, kind = lines.readable(values)
    operands = kind, address, bounds, width, _IN_VECTORS[op], address_of(out)
    _fold_vectors(values.shape[0] + len(bounds) - 1, pieces.cost(values, bounds), *operands)


@inline
def _fold_segments(segments: range, job: Any, totals: int, packed: bool) -> None:
    values, offsets, width, op, out = job
    for segment in segments:
        span = offsets[segment] * width, offsets[segment + 1] * width, width, packed
        if op == _AMAX:
            lines.fold(lines.read, values, simd.larger, -np.inf, span, totals)
        elif op == _AMIN:
            lines.fold(lines.read, values, simd.smaller, np.inf, span, totals)
        else:
            lines.fold(lines.read, values, lines.plus, 0.0, span, totals)
        for column in range(0, LANES if packed else width, LANES):
            total = load(totals + column)
            if op == _MEAN:
                total = total / splat(offsets[segment + 1] - offsets[segment])
            store_some(out + segment * width + column, total, width - column, np.float32)


@loop
def _fold_vectors(
    begin: int, end: int, kind: ndarray, values: int, offsets: ndarray, width: int, op: int, out: int
) -> None:
    segments = range(segments_from(offsets, begin), segments_from(offsets, end))
    job, scratch = (
        ((kind.dtype, values), offsets, width, op, out),
        np.empty(whole_vectors(width) + LANES, np.float32),
    )
    if LANES % width == 0:
        _fold_segments(segments, job, aligned(scratch), True)
    else:
        _fold_segments(segments, job, aligned(scratch), False)
    keep(scratch)


def fold(values: ndarray, offsets: ndarray, op: str, start: float, out: ndarray) -> None:
    """Write into `out` each segment's "sum", "prod", "amax" or "amin", beginning with `start`."""
    run = {"sum": _sums, "prod": _products, "amax": _maxima, "amin": _minima}[op]
    start = float(start) if out.dtype.kind == "f" else start
    run(len(values) + len(out), pieces.cost(values, offsets), values, offsets, start, out)


@numba.njit(inline="always")
def _fold(
    begin: int,
    end: int,
    values: ndarray,
    offsets: ndarray,
    start: Any,
    out: ndarray,
    combine: Callable[..., Any],
) -> None:
    width = values.shape[1]
    segments = range(segments_from(offsets, begin), segments_from(offsets, end))
    if width < NARROW:
        for segment in segments:
            for column in range(width):
                total = start
                for row in rows_in(offsets, segment):
                    total = combine(total, number(values[row, column]))
                out[segment, column] = total
    else:
        totals = np.full(width, start)
        for segment in segments:
            for row in rows_in(offsets, segment):
                for column in range(width):
                    totals[column] = combine(totals[column], number(values[row, column]))
            for column in range(width):
                out[segment, column], totals[column] = totals[column], start


_add = numba.njit(lambda total, x: total + x, fastmath={"reassoc"})
_multiply = numba.njit(lambda total, x: total * x)
_larger = numba.njit(lambda total, x: x if (x > total) | (x != x) else total)
_smaller = numba.njit(lambda total, x: x if (x < total) | (x != x) else total)


@loop
def _sums(begin: int, end: int, values: ndarray, offsets: ndarray, start: Any, out: ndarray) -> None:
    _fold(begin, end, values, offsets, start, out, _add)


@loop
def _products(begin: int, end: int, values: ndarray, offsets: ndarray, start: Any, out: ndarray) -> None:
    _fold(begin, end, values, offsets, start, out, _multiply)


@loop
def _maxima(begin: int, end: int, values: ndarray, offsets: ndarray, start: Any, out: ndarray) -> None:
    _fold(begin, end, values, offsets, start, out, _larger)


@loop
def _minima(begin: int, end: int, values: ndarray, offsets: ndarray, start: Any, out: ndarray) -> None:
    _fold(begin, end, values, offsets, start, out, _smaller)


def segment_repeat(dense: Tensor, offsets: Tensor, rows: int) -> Tensor:
    dense, row_shape, source = whole_rows(dense, 1)
    out, bounds = runtime.empty((rows, *row_shape), dense.dtype), metadata.host_offsets(offsets)
    _repeat(rows, pieces.cost(out, bounds), out.data_ptr(), source, bounds)
    return out


@loop
def _repeat(begin: int, end: int, out: int, dense: Rows, offsets: ndarray) -> None:
    start, stop, size, stride = dense
    for segment in range(segment_of(offsets, begin), segment_of(offsets, end - 1) + 1):
        first, last = max(offsets[segment], begin), min(offsets[segment + 1], end)
        repeat_row(out + first * size, start + segment * stride, last - first, size, (out + end * size, stop))
