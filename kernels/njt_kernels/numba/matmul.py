"""A matrix product in Numba, since one call of torch's costs more than the work of a short segment."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from njt_kernels import metadata
from njt_kernels.numba import pieces, runtime
from njt_kernels.numba.emitter import LANES
from njt_kernels.numba.matrices import SLACK, Matrix, pack, product
from njt_kernels.numba.memory import segment_of
from njt_kernels.numba.pieces import segments_from
from njt_kernels.numba.reduce import fold
from njt_kernels.numba.routines import address_of, aligned, have_addresses, inlined, routine, whole_vectors
from njt_kernels.numba.runtime import loop
from njt_kernels.numba.simd import KINDS

# The terms of a sum, and the columns, that are packed at a time, to stay in a core's own cache.
DEPTH = 256
COLUMNS = 256
# Rows that pass over those columns together. The height of each strip of `product` divides it.
_BAND = 48
# Up to this many terms, the cache holds a first matrix whose columns lie apart.
_UNPACKED_DEPTH = 32

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# The address of a tensor, and its strides.
Operand = tuple[int, tuple[int, ...]]
# The address of a matrix, and its two strides.
View = tuple[int, int, int]


def segment_matmul(x: Tensor, offsets: Tensor, matrices: Tensor) -> Tensor:
    if not covers(x, matrices):
        return NotImplemented
    (rows, heads, inner), columns = x.shape, matrices.shape[3]
    out, (left, right) = runtime.empty((rows, heads, columns), torch.float32), readable(x, matrices)
    job = address_of(out), operand(left), operand(right), KINDS[right.dtype], (heads, inner, columns)
    _matmul(rows, cost_of(out, inner), metadata.host_offsets(offsets), *job)
    return runtime.converted(out, x.dtype)


def segment_outer(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    if not covers(x, y):
        return NotImplemented
    (rows, heads, inner), columns = x.shape, y.shape[2]
    out, (left, right) = (
        runtime.empty((len(offsets) - 1, heads, inner, columns), torch.float32),
        readable(x, y),
    )
    cuts = pieces.cut(offsets, rows, inner + columns, rows * heads // pieces.PIECES)
    bounds = metadata.host_offsets(offsets) if cuts is None else cuts.offsets
    products = out if cuts is None else runtime.empty((len(bounds) - 1, *out.shape[1:]), out.dtype)
    job = address_of(products), operand(left), operand(right), KINDS[right.dtype], (heads, inner, columns)
    _outer(heads * (rows + len(bounds) - 1), out.nbytes + cost_of(left, columns), bounds, *job)
    if cuts is not None:
        fold(pieces.rows_of(products), cuts.firsts, "sum", 0, pieces.rows_of(out))
    return runtime.converted(out, x.dtype)


def covers(x: Tensor, y: Tensor) -> bool:
    return x.dtype in _DTYPES and x.numel() > 0 and y.numel() > 0 and have_addresses(x, y)


def readable(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The operands in dtypes that `multiply` takes."""
    return runtime.converted(a, torch.float32), b.float() if b.dtype == torch.float16 else b


def operand(tensor: Tensor) -> Operand:
    return address_of(tensor), tensor.stride()


def cost_of(tensor: Tensor, products_of_each: int) -> int:
    return 2 * tensor.nbytes + tensor.numel() * products_of_each // 2


@routine
def new_scratch() -> ndarray:
    return np.empty((DEPTH + SLACK) * (COLUMNS + 2 * LANES + _BAND) + LANES, np.float32)


@inlined
def multiply(c: Matrix, a: View, b: View, kind: Any, shape: tuple[int, int, int], scratch: int) -> None:
    """`c = a @ b`, of any size. a is float32, and b of the dtype `kind`."""
    rows, depth, columns = shape
    for left in range(0, columns, COLUMNS):
        width = min(COLUMNS, columns - left)
        # An odd number of vectors spreads the rows of a strip over the sets of the cache.
        right = scratch + (DEPTH + SLACK) * _BAND, whole_vectors(width) | LANES
        for done in range(0, max(depth, 1), DEPTH):
            steps = min(DEPTH, depth - done)
            pack(right, b[0] + done * b[1] + left * b[2], b[1:], steps, width, kind)
            for top in range(0, rows, _BAND):
                height, band, step = min(_BAND, rows - top), (a[0] + top * a[1] + done * a[2], a[1]), a[2]
                if step > 1 and steps > _UNPACKED_DEPTH:
                    pack((scratch, _BAND), band[0], (step, a[1]), steps, height, np.float32)
                    band, step = (scratch, 1), _BAND
                product((c[0] + top * c[1] + left, c[1]), band, step, right, height, steps, width, done > 0)


@routine
def head_of(tensor: Operand, row: int, head: int) -> View:
    """The rows from `row` on of one head of `(N, H, D)`."""
    start, strides = tensor
    return start + row * strides[0] + head * strides[1], strides[0], strides[2]


@routine
def transposed(matrix: View) -> View:
    return matrix[0], matrix[2], matrix[1]


@loop
def _matmul(
    begin: int, end: int, offsets: ndarray, out: int, x: Operand, y: Operand, kind: ndarray, sizes: View
) -> None:
    """The rows from `begin` to `end`."""
    (heads, inner, columns), (start, strides), scratch = sizes, y, new_scratch()
    for segment in range(segment_of(offsets, begin), segment_of(offsets, end - 1) + 1):
        row, stop = max(offsets[segment], begin), min(offsets[segment + 1], end)
        for head in range(heads if stop > row else 0):
            c = out + (row * heads + head) * columns, heads * columns
            matrix = start + segment * strides[0] + head * strides[1], strides[2], strides[3]
            multiply(
                c, head_of(x, row, head), matrix, kind.dtype, (stop - row, inner, columns), aligned(scratch)
            )


@loop
def _outer(
    begin: int, end: int, offsets: ndarray, out: int, x: Operand, y: Operand, kind: ndarray, sizes: View
) -> None:
    """Each head of a segment is as many items as it has rows, plus one, and goes with the first of them."""
    (heads, inner, columns), scratch = sizes, new_scratch()
    first = max(segments_from(offsets, begin // heads) - 1, 0)
    for segment in range(first, segments_from(offsets, -(-end // heads))):
        start, length = offsets[segment], offsets[segment + 1] - offsets[segment]
        for head in range(heads):
            if begin <= heads * (start + segment) + head * (length + 1) < end:
                c = out + (segment * heads + head) * inner * columns, columns
                a, b = transposed(head_of(x, start, head)), head_of(y, start, head)
                multiply(c, a, b, kind.dtype, (inner, length, columns), aligned(scratch))
