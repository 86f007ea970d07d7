"""Small matrices, each `(address, row stride)`, in the terms of `attention_vectors`.

Those that are written live in a scratch buffer, with whole vectors in each row and `SLACK` rows to spare.
"""

import numba

from njt_kernels.numba.attention_vectors import (
    LANES,
    load,
    load_some,
    product_strip,
    splat,
    store,
    store_some,
    transpose_square,
)

Matrix = tuple[int, int]

SLACK = LANES
# The widest strip whose sums stay in registers.
_WIDEST = 4 if LANES == 16 else 3
_strip_1, _strip_2, _strip_3, _strip_4 = map(product_strip, (8, 6, 4, 4), (1, 2, 3, 4))

routine = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


@routine
def whole_vectors(count: int) -> int:
    return (count + LANES - 1) & -LANES


@routine
def product(
    c: Matrix, a: Matrix, a_column: int, b: Matrix, rows: int, depth: int, columns: int, add: bool
) -> None:
    """`c = a @ b`, or `+=`. The columns of `a` lie `a_column` apart."""
    for at in range(0, columns, _WIDEST * LANES):
        arguments = c[0] + at, c[1], a[0], a[1], a_column, b[0] + at, b[1], rows, depth, add
        if columns - at <= LANES:
            _strip_1(*arguments)
        elif columns - at <= 2 * LANES:
            _strip_2(*arguments)
        elif columns - at <= 3 * LANES or _WIDEST == 3:
            _strip_3(*arguments)
        else:
            _strip_4(*arguments)


@routine
def transpose(to: Matrix, source: Matrix, rows: int, columns: int, factor: float) -> None:
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            corner = source[0] + row * source[1] + column
            transpose_square(
                to[0] + column * to[1] + row, to[1], corner, source[1], rows - row, columns - column, factor
            )


@routine
def gather(to: Matrix, source: Matrix, rows: int, columns: int) -> None:
    """Copy into the scratch buffer."""
    for row in range(rows):
        for column in range(0, columns, LANES):
            store(
                to[0] + row * to[1] + column,
                load_some(source[0] + row * source[1] + column, columns - column),
            )


@routine
def write_row(to: int, source: int, columns: int, factor: float) -> None:
    """Copy out of the scratch buffer, or within it."""
    for column in range(0, columns, LANES):
        store_some(to + column, load(source + column) * splat(factor), columns - column)


@routine
def fill(address: int, count: int, value: float) -> None:
    for at in range(0, count, LANES):
        store(address + at, splat(value))
