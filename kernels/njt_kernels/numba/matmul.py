"""A matrix product in Numba, since one call of torch's costs more than the work of a short segment."""

import numba
import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from njt_kernels.numba import pieces, runtime, simd
from njt_kernels.numba.pieces import number, segments_from
from njt_kernels.numba.reduce import fold
from njt_kernels.numba.runtime import loop
from njt_kernels.numba.simd import LANES, SQUARE

# Elements of an operand that are packed at a time, to stay in a core's own cache.
PACKED = 1 << 16

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def segment_matmul(x: Tensor, offsets: Tensor, matrices: Tensor) -> Tensor:
    if x.dtype not in _DTYPES or x.numel() == 0 or matrices.numel() == 0:
        return NotImplemented
    out = runtime.empty((*x.shape[:2], matrices.shape[3]), torch.float32)
    cost = x.nbytes + out.nbytes + matrices.nbytes
    _matmul(len(x), cost, *_flat(x.float()), *_flat(matrices), offsets.numpy(), x.shape[2], out.numpy())
    return out.to(x.dtype)


def segment_outer(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    if x.dtype not in _DTYPES or x.numel() == 0 or y.numel() == 0:
        return NotImplemented
    rows, heads, inner = x.shape
    out = runtime.empty((len(offsets) - 1, heads, inner, y.shape[2]), torch.float32)
    cuts = pieces.cut(offsets, rows, inner + y.shape[2], rows * heads // pieces.PIECES)
    bounds = offsets.numpy() if cuts is None else cuts.offsets
    products = out if cuts is None else runtime.empty((len(bounds) - 1, *out.shape[1:]), out.dtype)
    cost = x.nbytes + y.nbytes + out.nbytes
    _outer(heads * (rows + len(products)), cost, *_flat(x), *_flat(y), bounds, products.numpy())
    if cuts is not None:
        fold(pieces.rows_of(products), cuts.firsts, "sum", 0, pieces.rows_of(out))
    return out.to(x.dtype)


def _flat(tensor: Tensor) -> tuple[ndarray, tuple[int, ...]]:
    """The memory that the tensor spans, and its strides there."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return pieces.rows_of(tensor.detach().as_strided((1, span), (span, 1)))[0], tensor.stride()


@numba.njit
def _new_panels(width: int, depth: int) -> ndarray:
    """Room for `_pack`, aligned so that no vector straddles a cache line."""
    spare = np.zeros(-(-width // LANES) * depth * LANES + 16, np.float32)
    return spare[-np.int64(spare.ctypes.data) % 64 // 4 :]


@numba.njit
def _pack(
    source: ndarray, first: int, strides: tuple[int, int], depth: int, width: int, panels: ndarray
) -> None:
    """Copy a (depth, width) matrix to (width / LANES, depth, LANES). Lanes past `width` hold anything."""
    if strides[1] == 1:
        for step in range(depth):
            for column in range(0, width, LANES):
                vector = simd.load_any(source, first + step * strides[0] + column, LANES)
                simd.store(panels, column * depth + step * LANES, vector, min(LANES, width - column))
        return
    squared = depth // SQUARE * SQUARE if strides[0] == 1 else 0
    for column in range(width):
        start, place = first + column * strides[1], column // LANES * LANES * depth + column % LANES
        whole = column // SQUARE < width // SQUARE
        if whole and column % SQUARE == 0:
            for step in range(0, squared, SQUARE):
                simd.transpose(source, start + step, strides[1], panels, place + step * LANES)
        for step in range(squared if whole else 0, depth):
            panels[place + step * LANES] = number(source[start + step * strides[0]])


@numba.njit
def _multiply(
    left: ndarray,
    first: int,
    strides: tuple[int, int],
    panels: ndarray,
    shape: tuple[int, int, int],
    out: ndarray,
    place: int,
    out_stride: int,
    accumulate: bool,
) -> None:
    """(height, depth) of `left` times the packed (depth, width), four rows and a panel at a time."""
    height, depth, width = shape
    for top in range(0, height, 4):
        # Rows past the last one repeat it.
        rows = top, min(top + 1, height - 1), min(top + 2, height - 1), min(top + 3, height - 1)
        for column in range(0, width, LANES):
            a = b = c = d = simd.zeros(LANES)
            for step in range(depth):
                vector, at = (
                    simd.load(panels, column * depth + step * LANES, LANES),
                    first + step * strides[1],
                )
                a = simd.add_scaled(a, left[np.uint64(at + rows[0] * strides[0])], vector)
                b = simd.add_scaled(b, left[np.uint64(at + rows[1] * strides[0])], vector)
                c = simd.add_scaled(c, left[np.uint64(at + rows[2] * strides[0])], vector)
                d = simd.add_scaled(d, left[np.uint64(at + rows[3] * strides[0])], vector)
            at, count = place + top * out_stride + column, width - column
            _put(out, at, a, count, accumulate)
            if top + 1 < height:
                _put(out, at + out_stride, b, count, accumulate)
            if top + 2 < height:
                _put(out, at + 2 * out_stride, c, count, accumulate)
            if top + 3 < height:
                _put(out, at + 3 * out_stride, d, count, accumulate)


@numba.njit(forceinline=True)
def _put(out: ndarray, place: int, vector: object, count: int, accumulate: bool) -> None:
    simd.store(
        out, place, simd.add(vector, simd.load_any(out, place, LANES)) if accumulate else vector, count
    )


@loop
def _matmul(
    begin: int,
    end: int,
    x: ndarray,
    x_strides: tuple[int, int, int],
    y: ndarray,
    y_strides: tuple[int, int, int, int],
    offsets: ndarray,
    inner: int,
    out: ndarray,
) -> None:
    """The rows from `begin` to `end`."""
    _, heads, columns = out.shape
    depth = min(inner, max(PACKED // columns, 128))
    panels = _new_panels(columns, depth)
    for segment in range(np.searchsorted(offsets, begin, "right") - 1, np.searchsorted(offsets, end)):
        row, stop = max(offsets[segment], begin), min(offsets[segment + 1], end)
        for head in range(heads if stop > row else 0):
            for done in range(0, inner, depth):
                shape = stop - row, min(depth, inner - done), columns
                matrix = segment * y_strides[0] + head * y_strides[1] + done * y_strides[2]
                _pack(y, matrix, y_strides[2:], shape[1], columns, panels)
                first = row * x_strides[0] + head * x_strides[1] + done * x_strides[2]
                place = (row * heads + head) * columns
                _multiply(
                    x,
                    first,
                    (x_strides[0], x_strides[2]),
                    panels,
                    shape,
                    out,
                    place,
                    heads * columns,
                    done > 0,
                )


@loop
def _outer(
    begin: int,
    end: int,
    x: ndarray,
    x_strides: tuple[int, int, int],
    y: ndarray,
    y_strides: tuple[int, int, int],
    offsets: ndarray,
    out: ndarray,
) -> None:
    """Each head of a segment is as many items as it has rows, plus one, and goes with the first of them."""
    _, heads, inner, columns = out.shape
    depth = min(max(PACKED // max(inner, columns), 64), 256)
    left, right = _new_panels(inner, depth), _new_panels(columns, depth)
    segments = range(
        max(segments_from(offsets, begin // heads) - 1, 0), segments_from(offsets, -(-end // heads))
    )
    for segment in segments:
        start, length = offsets[segment], offsets[segment + 1] - offsets[segment]
        for head in range(heads):
            if not begin <= heads * (start + segment) + head * (length + 1) < end:
                continue
            for done in range(0, max(length, 1), depth):
                row, steps = start + done, min(depth, length - done)
                _pack(
                    x,
                    row * x_strides[0] + head * x_strides[1],
                    (x_strides[0], x_strides[2]),
                    steps,
                    inner,
                    left,
                )
                _pack(
                    y,
                    row * y_strides[0] + head * y_strides[1],
                    (y_strides[0], y_strides[2]),
                    steps,
                    columns,
                    right,
                )
                for line in range(0, inner, LANES):
                    shape = min(LANES, inner - line), steps, columns
                    place = ((segment * heads + head) * inner + line) * columns
                    _multiply(left, line * steps, (1, LANES), right, shape, out, place, columns, done > 0)
