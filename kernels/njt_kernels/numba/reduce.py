"""Loops accumulate in 64 bits, so a plain running sum is as accurate as torch's pairwise one."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic
from numpy import ndarray
from torch import Tensor

from njt_kernels import elements, metadata
from njt_kernels.numba import pieces, runtime, simd
from njt_kernels.numba.memory import pointer
from njt_kernels.numba.pieces import NARROW, in_blocks, number, rows_in, rows_of, segments_from
from njt_kernels.numba.runtime import loop
from njt_kernels.numba.simd import WIDE
from njt_kernels.reference.reduce import identity

_STEP = 16
# Rows this wide are summed faster in the order in which they lie.
_WIDE = 512
_BAG_WIDTH, _BAG_LENGTH = 16, 1024


def segment_reduce(values: Tensor, offsets: Tensor, op: str) -> Tensor:
    if not pieces.covers(values):
        return NotImplemented
    if op == "sum" and _suits_bags(values, offsets):
        return _sum_as_bags(values, offsets)
    out = runtime.empty((offsets.shape[0] - 1, *values.shape[1:]), elements.accumulator(values.dtype))
    totals = rows_of(out)
    fold_segments(rows_of(values), offsets, "sum" if op == "mean" else op, identity(op, values.dtype), totals)
    if op == "mean":
        out.view(totals.shape).div_(offsets.diff()[:, None])
    return out.to(values.dtype)


def _suits_bags(values: Tensor, offsets: Tensor) -> bool:
    """torch's embedding bags sum wide rows at the speed of memory, but one after another, in float32."""
    wide = values.dtype in (torch.float32, torch.bfloat16) and values.numel() >= _BAG_WIDTH * values.shape[0]
    return wide and values.is_contiguous() and (metadata.known_longest(offsets) or 0) <= _BAG_LENGTH


def _sum_as_bags(values: Tensor, offsets: Tensor) -> Tensor:
    rows = values.shape[0]
    every_row = metadata.cached(offsets, "every row", lambda: torch.arange(rows, device="cpu"))
    sums = torch.embedding_bag(values.detach().view(rows, -1), every_row, offsets, include_last_offset=True)[
        0
    ]
    return sums.view(-1, *values.shape[1:])


def segment_repeat(dense: Tensor, offsets: Tensor, rows: int) -> Tensor:
    if not pieces.covers(dense) or rows == 0:
        return NotImplemented
    out = runtime.empty((rows, *dense.shape[1:]), dense.dtype)
    source, target = rows_of(elements.as_bits(dense)), rows_of(elements.as_bits(out))
    bounds = offsets.numpy()
    _repeat(rows, pieces.cost(target, bounds), bounds, source, target)
    return out


def fold_segments(values: ndarray, offsets: Tensor, op: str, start: float, out: ndarray) -> None:
    """`fold`, with long segments shared among the threads."""
    cuts = pieces.cut(offsets, *values.shape)
    if cuts is None:
        return fold(values, offsets.numpy(), op, start, out)
    partials = np.empty((len(cuts.offsets) - 1, values.shape[1]), out.dtype)
    fold(values, cuts.offsets, op, start, partials)
    fold(partials, cuts.firsts, op, start, out)


def fold(values: ndarray, offsets: ndarray, op: str, start: float, out: ndarray) -> None:
    """Write into `out` each segment's "sum", "prod", "amax" or "amin", beginning with `start`."""
    run = {"sum": _sums, "prod": _products, "amax": _maxima, "amin": _minima}[op]
    if values.shape[1] == 1:
        run = {"sum": _column_sums, "amax": _column_maxima, "amin": _column_minima}.get(op, run)
    elif op == "sum" and out.dtype == np.float32 and values.shape[1] < _WIDE:
        run = _vector_sums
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


@numba.njit(inline="always")
def _fold_column(
    begin: int,
    end: int,
    values: ndarray,
    offsets: ndarray,
    start: Any,
    out: ndarray,
    combine: Callable[..., Any],
    takes_nan: bool,
) -> None:
    """`_fold` for rows of one element, in vectors, which combine the elements in any order."""
    flat = values.reshape(-1)
    for segment in range(segments_from(offsets, begin), segments_from(offsets, end)):
        first, total, has_nan = offsets[segment], start, False
        length = offsets[segment + 1] - first
        for at in range(in_blocks(length, len(flat) - first)):
            element = number(flat[np.uint64(first + at)])
            is_passed = takes_nan | (element == element)
            has_nan |= (at < length) & ~is_passed
            total = combine(total, element if (at < length) & is_passed else start)
        out[segment, 0] = total
        if has_nan:
            out[segment, 0] = np.nan


def _extreme(name: str, order: str) -> Any:
    """Of two numbers, the first in `order`. Numba's `max` and `min` of floats are never vectorised."""

    def typed(typing: Any, total: Any, x: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            if isinstance(total, numba.types.Integer):
                return builder.select(builder.icmp_signed(order, *args), *args)
            kind = args[0].type
            function = builder.module.declare_intrinsic(name, [kind], ir.FunctionType(kind, [kind, kind]))
            return builder.call(function, args, fastmath=("nnan", "nsz"))

        return total(total, total), emit

    return intrinsic(typed)


_larger_number, _smaller_number = _extreme("llvm.maxnum", ">"), _extreme("llvm.minnum", "<")


@loop
def _column_sums(begin: int, end: int, values: ndarray, offsets: ndarray, start: Any, out: ndarray) -> None:
    _fold_column(begin, end, values, offsets, start, out, _add, True)


@loop
def _column_maxima(begin: int, end: int, values: ndarray, offsets: ndarray, start: Any, out: ndarray) -> None:
    _fold_column(begin, end, values, offsets, start, out, _larger_number, False)


@loop
def _column_minima(begin: int, end: int, values: ndarray, offsets: ndarray, start: Any, out: ndarray) -> None:
    _fold_column(begin, end, values, offsets, start, out, _smaller_number, False)


@numba.njit(inline="always")
def _sum_vectors(segments: range, values: ndarray, offsets: ndarray, out: ndarray, lanes: int) -> None:
    """Adds _STEP rows in registers, _STEP such sums in `out`, and only what comes of those in 64 bits."""
    width = values.shape[1]
    totals = np.zeros(width)
    for segment in segments:
        top, stop, steps = offsets[segment], offsets[segment + 1], 0
        is_long = stop - top > _STEP * _STEP
        while top < stop or steps == 0:
            bottom = min(top + _STEP, stop)
            for column in range(0, width, lanes):
                total, place = simd.zeros(lanes), segment * width + column
                for row in range(top, bottom):
                    total = total + simd.read(values, row * width + column, lanes)
                if steps % _STEP:
                    total = total + simd.read(out, place, lanes)
                simd.write(out, place, total, width - column)
            top, steps = bottom, steps + 1
            if is_long and (top == stop or steps % _STEP == 0):
                for column in range(width):
                    totals[column] += out[segment, column]
        if is_long:
            for column in range(width):
                out[segment, column], totals[column] = totals[column], 0


@loop
def _vector_sums(begin: int, end: int, values: ndarray, offsets: ndarray, start: float, out: ndarray) -> None:
    segments = range(segments_from(offsets, begin), segments_from(offsets, end))
    if values.shape[1] <= 8:
        _sum_vectors(segments, values, offsets, out, 8)
    else:
        _sum_vectors(segments, values, offsets, out, WIDE)


@numba.njit(inline="always")
def spread(
    begin: int,
    end: int,
    offsets: ndarray,
    dense: ndarray,
    values: ndarray,
    out: ndarray,
    function: Callable[..., Any],
) -> None:
    """`out[row] = function(dense[segment], values[row], out[row])` for the rows from `begin` to `end`."""
    width = out.shape[1]
    segment = np.searchsorted(offsets, begin, "right") - 1
    source, target = pointer(values.ctypes.data, values), pointer(out.ctypes.data, out)
    while offsets[segment] < end:
        first, last = max(offsets[segment], begin), min(offsets[segment + 1], end)
        rows = range(np.uint64(first), np.uint64(last))
        if width == 1:
            shared = dense[segment, 0]
            for at in range(first, first + in_blocks(last - first, end - first)):
                if at < last:
                    target[at] = function(shared, source[at], target[at])
        elif width < NARROW:
            for column in range(width):
                shared = dense[segment, column]
                for row in rows:
                    out[row, column] = function(shared, values[row, column], out[row, column])
        else:
            for row in rows:
                for column in range(width):
                    out[row, column] = function(dense[segment, column], values[row, column], out[row, column])
        segment += 1


_first = numba.njit(lambda shared, value, old: shared)


@loop
def _repeat(begin: int, end: int, offsets: ndarray, dense: ndarray, out: ndarray) -> None:
    spread(begin, end, offsets, dense, out, out, _first)
