"""Small matrices for compiled loops, each `(address, row stride)` in the terms of `simd`.

Those in a scratch buffer have whole vectors in each row, and `SLACK` rows to spare.
"""

from typing import Any

import numba
import numpy as np
from numba.core import cgutils

from njt_kernels.numba.emitter import INT, INT64, KIND, LANES, Emitter, instruction
from njt_kernels.numba.routines import inlined, routine
from njt_kernels.numba.simd import floats, load, load_one, load_some, splat, store, store_some

Matrix = tuple[int, int]

SLACK = LANES
# The widest strip whose sums stay in registers.
_WIDEST = 4 if LANES == 16 else 3
PANEL = _WIDEST * LANES


def _step(emit: Emitter, address: Any, count: Any, stride: Any) -> Any:
    return emit.builder.add(address, emit.builder.mul(count, stride))


@instruction(numba.void, *[INT] * 6, numba.float32, KIND)
def _transpose_square(
    emit: Emitter,
    to: Any,
    to_stride: Any,
    source: Any,
    stride: Any,
    rows: Any,
    columns: Any,
    factor: Any,
    kind: Any,
) -> None:
    """Write `LANES` columns, times `factor`, as rows. Missing rows repeat the last; missing columns are 0."""
    builder, half = emit.builder, LANES // 2
    last = builder.sub(rows, INT64(1))
    starts = [_step(emit, source, emit.least(INT64(row), last), stride) for row in range(LANES)]
    lines = [emit.load(emit.pointer(start, kind), kind, columns) for start in starts]
    zips = [emit.ints([start + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for start in (0, half)]
    for _ in range(half.bit_length()):
        pairs = zip(lines[:half], lines[half:], strict=True)
        lines = [builder.shuffle_vector(*pair, order) for pair in pairs for order in zips]
    for row, line in enumerate(lines):
        target = emit.pointer(_step(emit, to, INT64(row), to_stride))
        emit.store(target, builder.fmul(line, emit.splat(factor)))


def _product_strip(height: int, vectors: int) -> Any:
    """`product` for `columns` that end in the last of `vectors` or later. It takes `height` rows at once."""

    @instruction(numba.void, *[INT] * 10, numba.boolean)
    def strip(emit: Emitter, *operands: Any) -> None:
        c, c_row, a, a_row, a_column, b, b_row, rows, depth, columns, add = operands
        builder = emit.builder
        sums = [[cgutils.alloca_once(builder, emit.floats) for _ in range(vectors)] for _ in range(height)]
        with cgutils.for_range_slice(builder, INT64(0), rows, INT64(height)) as (top, _):
            # Rows beyond the last repeat it, and store the same sums again.
            last = builder.sub(rows, INT64(1))
            numbers = [emit.least(builder.add(top, INT64(row)), last) for row in range(height)]
            starts = [emit.pointer(_step(emit, a, row, a_row)) for row in numbers]
            for line in sums:
                for total in line:
                    builder.store(emit.constant(0), total)
            with cgutils.for_range(builder, depth) as inner:
                left = [builder.gep(start, [builder.mul(inner.index, a_column)]) for start in starts]
                _add_outer_product(emit, sums, left, emit.pointer(_step(emit, b, inner.index, b_row)))
            _put(emit, sums, [emit.pointer(_step(emit, c, row, c_row)) for row in numbers], columns, add)

    return strip


def _add_outer_product(emit: Emitter, sums: list[list[Any]], left: list[Any], right: Any) -> None:
    builder = emit.builder
    vectors = [emit.load(builder.gep(right, [INT64(column * LANES)])) for column in range(len(sums[0]))]
    for element, line in zip(left, sums, strict=True):
        scale = emit.splat(builder.load(element))
        for vector, total in zip(vectors, line, strict=True):
            builder.store(emit.fma(scale, vector, builder.load(total)), total)


def _put(emit: Emitter, sums: list[list[Any]], rows: list[Any], columns: Any, add: Any) -> None:
    builder, whole = emit.builder, len(sums[0]) - 1
    counts = [*[None] * whole, builder.sub(columns, INT64(whole * LANES))]
    cells = [
        (total, builder.gep(row, [INT64(column * LANES)]), counts[column])
        for row, line in zip(rows, sums, strict=True)
        for column, total in enumerate(line)
    ]
    with builder.if_then(add):
        for total, pointer, count in cells:
            builder.store(builder.fadd(builder.load(total), emit.load(pointer, count=count)), total)
    for total, pointer, count in cells:
        emit.store(pointer, builder.load(total), count=count)


_strip_1, _strip_2, _strip_3, _strip_4 = map(_product_strip, (8, 4, 4, 4), (1, 2, 3, 4))
# It fills the registers, and wastes more on a last strip.
_tall_strip = _product_strip(6, _WIDEST)


@routine
def product(
    c: Matrix, a: Matrix, a_column: int, b: Matrix, rows: int, depth: int, columns: int, add: bool
) -> None:
    """`c = a @ b`, or `+=`, with `b` in a scratch buffer. The columns of `a` lie `a_column` apart."""
    for at in range(0, columns, PANEL):
        rest = columns - at
        arguments = c[0] + at, c[1], a[0], a[1], a_column, b[0] + at, b[1], rows, depth, rest, add
        if rest <= LANES:
            _strip_1(*arguments)
        elif rest <= 2 * LANES:
            _strip_2(*arguments)
        elif rest <= 3 * LANES or _WIDEST == 3:
            _strip_3(*arguments)
        else:
            _strip_4(*arguments)


@routine
def panel_product(
    c: Matrix, a: Matrix, a_column: int, b: Matrix, shape: tuple[int, int, int], add: bool
) -> None:
    """`product` for many rows, and at most `PANEL` columns."""
    rows, depth, columns = shape
    if columns > PANEL - LANES:
        _tall_strip(c[0], c[1], a[0], a[1], a_column, b[0], b[1], rows, depth, columns, add)
    else:
        product(c, a, a_column, b, rows, depth, columns, add)


@routine
def transpose(
    to: Matrix, source: Matrix, rows: int, columns: int, factor: float, kind: Any = np.float32
) -> None:
    """Copy into a scratch buffer, with columns as rows."""
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            corner, target = source[0] + row * source[1] + column, to[0] + column * to[1] + row
            _transpose_square(target, to[1], corner, source[1], rows - row, columns - column, factor, kind)


@routine
def gather(to: Matrix, source: Matrix, rows: int, columns: int, kind: Any = np.float32) -> None:
    """Copy into a scratch buffer."""
    for row in range(rows):
        for column in range(0, columns, LANES):
            vector = load_some(source[0] + row * source[1] + column, columns - column, kind)
            store(to[0] + row * to[1] + column, vector)


@inlined
def pack(to: Matrix, source: int, strides: tuple[int, int], rows: int, columns: int, kind: Any) -> None:
    """Copy a matrix of any strides into a scratch buffer."""
    if strides[1] == 1:
        gather(to, (source, strides[0]), rows, columns, kind)
    elif strides[0] == 1:
        transpose(to, (source, strides[1]), columns, rows, 1.0, kind)
    else:
        for row in range(rows):
            line = floats(to[0] + row * to[1])
            for column in range(columns):
                line[column] = load_one(source + row * strides[0] + column * strides[1], kind)


@routine
def write_row(to: int, source: int, columns: int, factor: float) -> None:
    """Copy out of a scratch buffer, or within it."""
    for column in range(0, columns, LANES):
        store_some(to + column, load(source + column) * splat(factor), columns - column, np.float32)


@routine
def fill(address: int, count: int, value: float) -> None:
    for at in range(0, count, LANES):
        store(address + at, splat(value))
