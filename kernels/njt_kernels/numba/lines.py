"""Walks down the rows of a segment in vectors of float32.

The elements of a `Span` are read as *lines*. A line is one row or, if the rows are `packed`, one
vector that holds a whole number of them. Results for each column lie in a scratch line of whole vectors.

A walk calls `step(operands, at, count, column, ahead)` for the first `count` lanes at element `at`. `ahead`
leads it, and passes over the elements in the order of memory, for the step to prefetch by. Give `packed` as a
constant, so that each case is compiled by itself.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from njt_kernels.numba.emitter import LANES
from njt_kernels.numba.routines import address_of, inlined
from njt_kernels.numba.simd import KINDS, first_of, load, load_some, prefetch, splat, store, swapped

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Rows that are folded in a register.
BAND = 2
# Elements by which prefetching leads.
LEAD = 2048

# The first element, the end, the width of a row, and whether the rows are packed.
Span = tuple[int, int, int, bool]


def readable(values: Tensor) -> tuple[Tensor, int, np.ndarray]:
    """`values` or a copy, as contiguous float32 or bfloat16, with its address and its kind."""
    if values.dtype is torch.float16:
        values = values.float()
    if not values.is_contiguous() or values.data_ptr() % values.itemsize:
        values = values.clone(memory_format=torch.contiguous_format)
    return values, address_of(values), KINDS[values.dtype]


@inlined
def read(operands: tuple[Any, ...], at: int, count: int, column: int, ahead: int) -> Any:
    """The step that gives the elements of operands that start with a kind and an address."""
    kind, values = operands[0], operands[1]
    prefetch(values + ahead + LEAD, kind)
    return load_some(values + at, count, kind)


@inlined
def plus(a: Any, b: Any) -> Any:
    return a + b


def folding(step: Callable[..., Any], combine: Callable[..., Any], start: float) -> Any:
    """`fold(operands, span, totals)`, which combines what `step` gives. Packed rows each get the result."""

    @inlined
    def across(total: Any, width: int) -> Any:
        if LANES == 16 and width <= 8:
            total = combine(total, swapped(total, 8))
        if width <= 4:
            total = combine(total, swapped(total, 4))
        if width <= 2:
            total = combine(total, swapped(total, 2))
        return combine(total, swapped(total, 1)) if width == 1 else total

    @inlined
    def fold(operands: Any, span: Span, totals: int) -> None:
        top, end, width, packed = span
        if packed:
            total = splat(start)
            while True:
                total = first_of(end - top, combine(total, step(operands, top, end - top, 0, top)), total)
                top += LANES
                if top >= end:
                    break
            store(totals, across(total, width))
            return
        for column in range(0, width, LANES):
            store(totals + column, splat(start))
        whole = width & -LANES
        while top < end:
            # The hardware's own prefetching loses track of a walk in bands.
            rows, ahead = BAND if top + BAND * width <= end else 1, top + BAND * width
            for column in range(0, whole if rows == BAND else 0, LANES):
                total = load(totals + column)
                for row in range(BAND):
                    at, later = top + row * width + column, ahead + BAND * column + row * LANES
                    total = combine(total, step(operands, at, LANES, column, later))
                store(totals + column, total)
            for row in range(rows):
                for column in range(whole if rows == BAND else 0, width, LANES):
                    at = row * width + column
                    found = step(operands, top + at, width - column, column, ahead + at)
                    store(totals + column, combine(load(totals + column), found))
            top += rows * width

    return fold


def visiting(step: Callable[..., None]) -> Any:
    """`visit(operands, span)`."""

    @inlined
    def visit(operands: Any, span: Span) -> None:
        top, end, width, packed = span
        if packed:
            for at in range(top, end, LANES):
                step(operands, at, end - at, 0, at)
            return
        whole = width & -LANES
        while top < end:
            for column in range(0, whole, LANES):
                step(operands, top + column, LANES, column, top + column)
            if whole < width:
                step(operands, top + whole, width - whole, whole, top + whole)
            top += width

    return visit
