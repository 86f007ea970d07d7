"""Walks down the rows of a segment in vectors of float32.

The elements from `begin` to `end` are read as *lines*. A line is one row or, if the rows are `packed`, one
vector that holds a whole number of them. Results for each column lie in a scratch line of whole vectors.

A walk calls `step(operands, at, count, column, ahead)` for the first `count` lanes at element `at`. `ahead`
leads it, and passes over the elements in the order of memory, for the step to prefetch by. Give `packed` as a
constant, so that each case is compiled by itself.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from njt_kernels.numba.matrices import address_of
from njt_kernels.numba.simd import KINDS, LANES, first_of, load, load_some, prefetch, splat, store, swapped

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Rows that are folded in a register.
BAND = 4
# Elements by which prefetching leads.
LEAD = 2048

inline = numba.njit(inline="always", error_model="numpy")
routine = numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def readable(values: Tensor) -> tuple[Tensor, int, np.ndarray]:
    """`values` or a copy, as contiguous float32 or bfloat16, with its address and its kind."""
    if values.dtype is torch.float16:
        values = values.float()
    if not values.is_contiguous() or values.data_ptr() % values.itemsize:
        values = values.clone(memory_format=torch.contiguous_format)
    return values, address_of(values), KINDS[values.dtype]


@routine
def read(operands: tuple[Any, ...], at: int, count: int, column: int, ahead: int) -> Any:
    """The step that gives the elements of operands that start with a kind and an address."""
    kind, values = operands[0], operands[1]
    prefetch(values + ahead + LEAD, kind)
    return load_some(values + at, count, kind)


@routine
def plus(a: Any, b: Any) -> Any:
    return a + b


@inline
def fold(
    step: Callable[..., Any],
    operands: Any,
    combine: Callable[..., Any],
    start: float,
    span: tuple[int, int, int, bool],
    totals: int,
) -> None:
    """Combine what `step` gives over `(begin, end, width, packed)`. Packed rows each get the result."""
    top, end, width, packed = span
    if packed:
        total = splat(start)
        while True:
            total = first_of(end - top, combine(total, step(operands, top, end - top, 0, top)), total)
            top += LANES
            if top >= end:
                break
        if LANES == 16 and width <= 8:
            total = combine(total, swapped(total, 8))
        if width <= 4:
            total = combine(total, swapped(total, 4))
        if width <= 2:
            total = combine(total, swapped(total, 2))
        store(totals, combine(total, swapped(total, 1)) if width == 1 else total)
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
                at = top + row * width + column
                total = combine(total, step(operands, at, LANES, column, ahead + BAND * column + row * LANES))
            store(totals + column, total)
        for row in range(rows):
            for column in range(whole if rows == BAND else 0, width, LANES):
                at = row * width + column
                found = step(operands, top + at, width - column, column, ahead + at)
                store(totals + column, combine(load(totals + column), found))
        top += rows * width


@inline
def visit(step: Callable[..., None], operands: Any, span: tuple[int, int, int, bool]) -> None:
    top, end, width, packed = span
    if packed:
        for at in range(top, end, LANES):
            step(operands, at, end - at, 0, at)
        return
    while top < end:
        for column in range(0, width, LANES):
            step(operands, top + column, width - column, column, top + column)
        top += width
