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
from njt_kernels.numba.emitter import LANES
from njt_kernels.numba.lines import folding
from njt_kernels.numba.memory import Rows, repeat_row, segment_of, whole_rows
from njt_kernels.numba.pieces import NARROW, number, rows_in, rows_of, segments_from
from njt_kernels.numba.routines import address_of, aligned, inlined, keep, whole_vectors
from njt_kernels.numba.runtime import loop
from njt_kernels.numba.simd import load, splat, store_some

_SUM, _MEAN, _AMAX, _AMIN = range(4)
_IN_VECTORS = {"sum": _SUM, "mean": _MEAN, "amax": _AMAX, "amin": _AMIN}


def segment_reduce(values: Tensor, offsets: Tensor, op: str) -> Tensor:
    if not pieces.covers(values):
        return NotImplemented
    dtype, (rows, *row_shape) = values.dtype, values.shape
    out = runtime.empty((offsets.numel() - 1, *row_shape), elements.accumulator(dtype))
    reduce = _in_vectors if dtype in lines.DTYPES and op in _IN_VECTORS else _in_64_bits
    reduce(values, offsets, op, rows, values.numel() // rows, out)
    return runtime.converted(out, dtype)


def _in_64_bits(values: Tensor, offsets: Tensor, op: str, rows: int, width: int, out: Tensor) -> None:
    folded, start = "sum" if op == "mean" else op, identity(op, values.dtype)
    source, bounds, totals = rows_of(values), metadata.host_offsets(offsets), rows_of(out)
    if cuts := pieces.cut(offsets, rows, width):
        partials = np.empty((len(cuts.places), width), totals.dtype)
        fold(source, cuts.offsets, folded, start, partials)
        source, bounds = partials, cuts.firsts
    fold(source, bounds, folded, start, totals)
    if op == "mean":
        out.view(-1, width).div_(offsets.diff()[:, None])


def _in_vectors(values: Tensor, offsets: Tensor, op: str, rows: int, width: int, out: Tensor) -> None:
    values, address, kind = lines.readable(values)
    bounds, cuts = metadata.host_offsets(offsets), pieces.cut_short(offsets, rows, width)
    job, cost = (kind, address, width, _IN_VECTORS[op], address_of(out)), pieces.cost(values, bounds)
    if cuts is None:
        _fold_vectors(rows + len(bounds) - 1, cost, *job, bounds, pieces.NO_PLACES, 0)
        return
    partials = np.empty((cuts.first_slots[-1], width), np.float32)
    _fold_vectors(rows + len(cuts.places), cost, *job, cuts.offsets, cuts.places, partials.ctypes.data // 4)
    totals = np.empty((len(cuts.long), width), np.float32)
    fold(partials, cuts.first_slots, "sum" if op == "mean" else op, identity(op, out.dtype), totals)
    if op == "mean":
        totals /= (bounds[cuts.long + 1] - bounds[cuts.long])[:, None]
    rows_of(out)[cuts.long] = totals


_add_rows = folding(lines.read, lines.plus, 0.0)
_largest_row = folding(lines.read, simd.larger, -np.inf)
_smallest_row = folding(lines.read, simd.smaller, np.inf)


@inlined
def _fold_pieces(chosen: range, job: Any, totals: int, packed: bool) -> None:
    values, width, op, out, offsets, places, partials = job
    for piece in chosen:
        span = offsets[piece] * width, offsets[piece + 1] * width, width, packed
        if op == _AMAX:
            _largest_row(values, span, totals)
        elif op == _AMIN:
            _smallest_row(values, span, totals)
        else:
            _add_rows(values, span, totals)
        place = places[piece] if len(places) else piece
        target = out + place * width if place >= 0 else partials + ~place * width
        for column in range(0, LANES if packed else width, LANES):
            total = load(totals + column)
            if op == _MEAN and place >= 0:
                total = total / splat(offsets[piece + 1] - offsets[piece])
            store_some(target + column, total, width - column, np.float32)


@loop
def _fold_vectors(
    begin: int,
    end: int,
    kind: ndarray,
    values: int,
    width: int,
    op: int,
    out: int,
    offsets: ndarray,
    places: ndarray,
    partials: int,
) -> None:
    chosen = range(segments_from(offsets, begin), segments_from(offsets, end))
    job = (kind.dtype, values), width, op, out, offsets, places, partials
    scratch = np.empty(whole_vectors(width) + LANES, np.float32)
    if LANES % width == 0:
        _fold_pieces(chosen, job, aligned(scratch), True)
    else:
        _fold_pieces(chosen, job, aligned(scratch), False)
    keep(scratch)


def fold(values: ndarray, offsets: ndarray, op: str, start: float, out: ndarray) -> None:
    """Write into `out` each segment's "sum", "prod", "amax" or "amin", beginning with `start`."""
    start = float(start) if out.dtype.kind == "f" else start
    _SCALAR_FOLDS[op](len(values) + len(out), pieces.cost(values, offsets), values, offsets, start, out)


def _scalar_fold(name: str, combine: Callable[..., Any]) -> Any:
    def body(begin: int, end: int, values: ndarray, offsets: ndarray, start: Any, out: ndarray) -> None:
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

    body.__name__ = name
    return loop(body)


_COMBINATIONS = {
    "sum": numba.njit(lambda total, x: total + x, fastmath={"reassoc"}),
    "prod": numba.njit(lambda total, x: total * x),
    "amax": numba.njit(lambda total, x: x if (x > total) | (x != x) else total),
    "amin": numba.njit(lambda total, x: x if (x < total) | (x != x) else total),
}
_SCALAR_FOLDS = {op: _scalar_fold(op, combine) for op, combine in _COMBINATIONS.items()}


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
