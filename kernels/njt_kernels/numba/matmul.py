"""A matrix product in Numba, since one call of torch's costs more than the work of a short segment."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from njt_kernels.numba import pieces, runtime
from njt_kernels.numba.matrices import (
    SLACK,
    Matrix,
    address_of,
    aligned,
    have_addresses,
    pack,
    product,
    routine,
    whole_vectors,
)
from njt_kernels.numba.pieces import segments_from
from njt_kernels.numba.reduce import fold
from njt_kernels.numba.runtime import loop
from njt_kernels.numba.simd import KINDS, LANES

# Elements of an operand that are packed at a time, to stay in a core's own cache.
PACKED = 1 << 16
# Rows that pass over all the columns together. The height of each strip of `product` divides it.
_BAND = 24

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# The address of a tensor, its strides, and an array of its kind.
_Operand = tuple[int, tuple[int, ...], ndarray]


def segment_matmul(x: Tensor, offsets: Tensor, matrices: Tensor) -> Tensor:
    if not _covers(x, matrices):
        return NotImplemented
    out = runtime.empty((*x.shape[:2], matrices.shape[3]), torch.float32)
    cost = x.nbytes + out.nbytes + matrices.nbytes
    left, right = x.float(), _readable(matrices)
    _matmul(len(x), cost, _operand(left), _operand(right), offsets.numpy(), x.shape[2], out.numpy())
    return out.to(x.dtype)


def segment_outer(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    if not _covers(x, y):
        return NotImplemented
    rows, heads, inner = x.shape
    out = runtime.empty((len(offsets) - 1, heads, inner, y.shape[2]), torch.float32)
    cuts = pieces.cut(offsets, rows, inner + y.shape[2], rows * heads // pieces.PIECES)
    bounds = offsets.numpy() if cuts is None else cuts.offsets
    products = out if cuts is None else runtime.empty((len(bounds) - 1, *out.shape[1:]), out.dtype)
    cost = x.nbytes + y.nbytes + out.nbytes
    left, right = _readable(x), _readable(y)
    _outer(heads * (rows + len(products)), cost, _operand(left), _operand(right), bounds, products.numpy())
    if cuts is not None:
        fold(pieces.rows_of(products), cuts.firsts, "sum", 0, pieces.rows_of(out))
    return out.to(x.dtype)


def _covers(x: Tensor, y: Tensor) -> bool:
    return x.dtype in _DTYPES and x.numel() > 0 and y.numel() > 0 and have_addresses(x, y)


def _readable(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float16 else tensor


def _operand(tensor: Tensor) -> _Operand:
    return address_of(tensor), tensor.stride(), KINDS[tensor.dtype]


@routine
def _pitch(width: int) -> int:
    """An odd number of vectors, so that the rows of a strip spread over the sets of the cache."""
    return whole_vectors(width) | LANES


@routine
def _new_scratch(depth: int, width: int) -> ndarray:
    return np.zeros((depth + SLACK) * _pitch(width) + LANES, np.float32)


@routine
def _pack(scratch: int, source: int, strides: tuple[int, int], depth: int, width: int, kind: Any) -> Matrix:
    packed = scratch, _pitch(width)
    pack(packed, source, strides, depth, width, kind)
    return packed


@routine
def _multiply(c: Matrix, a: Matrix, a_column: int, b: Matrix, shape: tuple[int, int, int], add: bool) -> None:
    """`product`, for more rows than the cache holds."""
    rows, depth, columns = shape
    for top in range(0, rows, _BAND):
        c_band, a_band = (c[0] + top * c[1], c[1]), (a[0] + top * a[1], a[1])
        product(c_band, a_band, a_column, b, min(_BAND, rows - top), depth, columns, add)


@loop
def _matmul(
    begin: int, end: int, x: _Operand, y: _Operand, offsets: ndarray, inner: int, out: ndarray
) -> None:
    """The rows from `begin` to `end`."""
    (x_start, x_strides, _), (y_start, y_strides, kind) = x, y
    heads, columns = out.shape[1:]
    depth = min(inner, max(PACKED // columns, 128))
    scratch, out_start = _new_scratch(depth, columns), np.int64(out.ctypes.data) // 4
    for segment in range(np.searchsorted(offsets, begin, "right") - 1, np.searchsorted(offsets, end)):
        row, stop = max(offsets[segment], begin), min(offsets[segment + 1], end)
        for head in range(heads if stop > row else 0):
            c = out_start + (row * heads + head) * columns, heads * columns
            for done in range(0, inner, depth):
                steps = min(depth, inner - done)
                a = x_start + row * x_strides[0] + head * x_strides[1] + done * x_strides[2], x_strides[0]
                matrix = y_start + segment * y_strides[0] + head * y_strides[1] + done * y_strides[2]
                b = _pack(aligned(scratch), matrix, y_strides[2:], steps, columns, kind.dtype)
                _multiply(c, a, x_strides[2], b, (stop - row, steps, columns), done > 0)


@routine
def _pack_rows(scratch: int, operand: _Operand, row: int, head: int, rows: int, width: int) -> Matrix:
    start, strides, kind = operand
    corner = start + row * strides[0] + head * strides[1]
    return _pack(scratch, corner, (strides[0], strides[2]), rows, width, kind.dtype)


@loop
def _outer(begin: int, end: int, x: _Operand, y: _Operand, offsets: ndarray, out: ndarray) -> None:
    """Each head of a segment is as many items as it has rows, plus one, and goes with the first of them."""
    _, heads, inner, columns = out.shape
    depth = min(max(PACKED // max(inner, columns), 64), 256)
    left, right = _new_scratch(depth, inner), _new_scratch(depth, columns)
    out_start = np.int64(out.ctypes.data) // 4
    first = max(segments_from(offsets, begin // heads) - 1, 0)
    for segment in range(first, segments_from(offsets, -(-end // heads))):
        start, length = offsets[segment], offsets[segment + 1] - offsets[segment]
        for head in range(heads):
            if not begin <= heads * (start + segment) + head * (length + 1) < end:
                continue
            c = out_start + (segment * heads + head) * inner * columns, columns
            for done in range(0, max(length, 1), depth):
                steps = min(depth, length - done)
                a, a_column = _pack_rows(aligned(left), x, start + done, head, steps, inner)
                b = _pack_rows(aligned(right), y, start + done, head, steps, columns)
                _multiply(c, (a, 1), a_column, b, (inner, steps, columns), done > 0)
