"""Running sums in 64 bits. The pieces of a long segment start from the sums of those before them."""

from typing import Any

import numpy as np
from numpy import ndarray
from torch import Tensor

from njt_kernels import elements
from njt_kernels.numba import pieces, runtime
from njt_kernels.numba.pieces import NARROW, number, rows_of, segments_from
from njt_kernels.numba.reduce import fold
from njt_kernels.numba.runtime import loop


def segment_cumsum(values: Tensor, offsets: Tensor, reverse: bool) -> Tensor:
    if not pieces.covers(values):
        return NotImplemented
    out = runtime.empty(values.shape, elements.accumulator(values.dtype))
    source, target = rows_of(values), rows_of(out)
    cuts = pieces.cut(offsets, *source.shape)
    if cuts is None:
        _scan(source, offsets.numpy(), target[:0], reverse, target)
    else:
        _scan(source, cuts.offsets, _carries(source, cuts, reverse, target.dtype), reverse, target)
    return out.to(values.dtype)


def _carries(values: ndarray, cuts: pieces.Cuts, reverse: bool, dtype: np.dtype) -> ndarray:
    """For each piece, the sum of those that come before it in its segment."""
    # The spare row at each end lets a view shift the sums by one piece.
    padded = np.empty((len(cuts.offsets) + 1, values.shape[1]), dtype)
    sums = padded[1:-1]
    fold(values, cuts.offsets, "sum", 0, sums)
    _scan(sums, cuts.firsts, sums[:0], reverse, sums)
    carries = padded[2:] if reverse else padded[:-2]
    carries[cuts.firsts[1:] - 1 if reverse else cuts.firsts[:-1]] = 0
    return carries


def _scan(values: ndarray, offsets: ndarray, carries: ndarray, reverse: bool, out: ndarray) -> None:
    """Segment b starts from `carries[b]`, or from zero if there are none."""
    zero = 0.0 if out.dtype.kind == "f" else 0
    _cumsum(
        len(values) + len(offsets) - 1,
        2 * pieces.cost(values, offsets),
        values,
        offsets,
        carries,
        zero,
        reverse,
        out,
    )


@loop
def _cumsum(
    begin: int,
    end: int,
    values: ndarray,
    offsets: ndarray,
    carries: ndarray,
    zero: Any,
    reverse: bool,
    out: ndarray,
) -> None:
    width = values.shape[1]
    totals = np.full(width, zero)
    for segment in range(segments_from(offsets, begin), segments_from(offsets, end)):
        length = offsets[segment + 1] - offsets[segment]
        first, step = (offsets[segment + 1] - 1, -1) if reverse else (offsets[segment], 1)
        if width < NARROW:
            for column in range(width):
                total = zero + carries[segment, column] if len(carries) else zero
                for done in range(length):
                    row = np.uint64(first + done * step)
                    total += number(values[row, column])
                    out[row, column] = total
        else:
            for column in range(width):
                totals[column] = carries[segment, column] if len(carries) else zero
            for done in range(length):
                row = np.uint64(first + done * step)
                for column in range(width):
                    totals[column] += number(values[row, column])
                    out[row, column] = totals[column]
