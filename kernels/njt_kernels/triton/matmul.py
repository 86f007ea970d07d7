"""Tiles are the same for all sizes that attention meets, so the padded length picks no kernel.

It only decides whether an operand's rows start on 16-byte boundaries, which makes two variants of each.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from njt_kernels import metadata
from njt_kernels.triton.fold import fold_slots, new_partials, store_counts
from njt_kernels.triton.launch import launch
from njt_kernels.triton.pieces import aligned, assign, extent, find_segment

# The side of an output tile, twice that once both sides of a matrix reach LARGE, and the bytes summed a step.
SIDE = 64
LARGE = 256
DEPTH_BYTES = 128
STAGES = 3
# The outer product cuts segments into pieces of at least PIECE rows, to keep about PROGRAMS programs busy.
PIECE = 1024
PROGRAMS = 512

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_SIZES = ["batch", "rows", "piece", "slots", "first_group", "heads", "inner", "columns"]
_SIZES += ["x_row", "x_head", "y_row", "y_head", "y_matrix"]


def segment_matmul(x: Tensor, offsets: Tensor, matrices: Tensor) -> Tensor:
    if x.dtype not in _DTYPES:
        return NotImplemented
    (rows, heads, inner), batch, columns = x.shape, matrices.shape[0], matrices.shape[3]
    if x.numel() == 0 or matrices.numel() == 0:
        return x.new_zeros((rows, heads, columns))
    transposed = matrices.stride(2) == 1 and (matrices.stride(3) != 1 or inner > columns == 1)
    x, y = _unit_stride(x), _unit_stride(matrices.mT if transposed else matrices)
    out = x.new_empty((rows, heads, columns))
    side, depth, precision, options = _tiling(x, columns)
    programs = (batch + rows // side) * heads * -(-columns // side)
    operands = *x.stride()[:2], y, *y.stride()[:3], out, offsets, batch, rows, heads, inner, columns
    vectors = _vector(x), _vector(y), _vector(out)
    launch(_matmul, programs, x, *operands, side, depth, precision, *vectors, transposed, **options)
    return out


def segment_outer(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    if x.dtype not in _DTYPES:
        return NotImplemented
    (rows, heads, inner), batch, columns = x.shape, offsets.shape[0] - 1, y.shape[2]
    if x.numel() == 0 or y.numel() == 0 or batch == 0:
        return x.new_zeros((batch, heads, inner, columns))
    x, y = _unit_stride(x), _unit_stride(y)
    out = x.new_empty((batch, heads, inner, columns))
    side, depth, precision, options = _tiling(x, columns)
    tiles = heads * -(-inner // side) * -(-columns // side)
    piece, longest = max(PIECE, rows * tiles // PROGRAMS), metadata.known_longest(offsets)
    if (rows if longest is None else longest) < 2 * piece:
        piece = rows + 1
    slots = rows // piece
    partials, counts = new_partials(x, slots, heads * inner * columns)
    operands = *x.stride()[:2], y, *y.stride()[:2], partials, counts, out
    sizes = offsets, batch, rows, piece, slots, heads, inner, columns
    tiling = side, depth, precision, _vector(x), _vector(y), _vector(out)
    if slots:
        launch(_outer, slots * tiles, x, *operands, 0, *sizes, *tiling, **options)
        fold_slots(partials, counts, "sum")
    launch(_outer, batch * tiles, x, *operands, slots, *sizes, *tiling, **options)
    return out


def _unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else tensor.contiguous()


def _vector(tensor: Tensor) -> int:
    """The elements in 16 bytes if every row is a whole number of such vectors from the first, or else 1."""
    vector = 16 // tensor.itemsize
    return 1 if math.gcd(tensor.shape[-1], *tensor.stride()[:-1]) % vector else vector


def _tiling(x: Tensor, columns: int) -> tuple[int, int, str, dict[str, Any]]:
    large = x.itemsize == 2 and min(x.shape[2], columns) >= LARGE
    tf32 = x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    options = {"num_warps": 8 if large else 4, "num_stages": STAGES}
    return SIDE * (1 + large), DEPTH_BYTES // x.itemsize, "tf32" if tf32 else "ieee", options


@triton.jit
def _block(
    base: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    """Pointers to some rows and columns of a (rows, width) matrix, and their mask."""
    pointers = base + row[:, None].to(tl.int64) * aligned(stride, VECTOR) + column[None, :]
    return pointers, (row[:, None] < rows) & (column[None, :] < aligned(width, VECTOR))


@triton.jit
def _load(
    base: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    pointers, mask = _block(base, row, rows, stride, column, width, VECTOR)
    return tl.load(pointers, mask, 0)


@triton.jit
def _take_block(program: tl.tensor, size: tl.tensor, SIDE: tl.constexpr) -> tl.tuple:
    """Split the choice of a block of `range(size)` off a program's number."""
    blocks = tl.cdiv(size, SIDE)
    return program // blocks, program % blocks * SIDE + tl.arange(0, SIDE)


@triton.jit(do_not_specialize=_SIZES)
def _matmul(
    x: tl.tensor,
    x_row: tl.tensor,
    x_head: tl.tensor,
    y: tl.tensor,
    y_matrix: tl.tensor,
    y_head: tl.tensor,
    y_row: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,
    batch: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    inner: tl.tensor,
    columns: tl.tensor,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    X_VECTOR: tl.constexpr,
    Y_VECTOR: tl.constexpr,
    OUT_VECTOR: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """The row tiles of segment b are numbered from `b + offsets[b] // SIDE`, so some numbers go unused."""
    program, column = _take_block(tl.program_id(0), columns, SIDE)
    tile, head = (program // heads).to(tl.int64), (program % heads).to(tl.int64)
    segment = tl.max(find_segment(offsets, batch, tl.full((1,), tile, tl.int64), SIDE, 1))
    start, length = extent(offsets, segment, rows)
    done = (tile - segment - start // SIDE) * SIDE
    if (done >= 0) & (done < length):
        row, height = tl.arange(0, SIDE), tl.minimum(length - done, SIDE).to(tl.int32)
        x += aligned((start + done) * x_row + head * x_head, X_VECTOR)
        y += aligned(segment * y_matrix + head * y_head, Y_VECTOR)
        total = tl.zeros((SIDE, SIDE), tl.float32)
        for first in range(0, inner, DEPTH):
            step = first + tl.arange(0, DEPTH)
            left = _load(x, row, height, x_row, step, inner, X_VECTOR)
            if TRANSPOSED:
                right = tl.trans(_load(y, column, columns, y_row, step, inner, Y_VECTOR))
            else:
                right = _load(y, step, inner, y_row, column, columns, Y_VECTOR)
            total = tl.dot(left, right, total, input_precision=PRECISION)
        out += ((start + done) * heads + head) * aligned(columns, OUT_VECTOR)
        pointers, mask = _block(out, row, height, heads.to(tl.int64) * columns, column, columns, OUT_VECTOR)
        tl.store(pointers, total, mask)


@triton.jit(do_not_specialize=_SIZES)
def _outer(
    x: tl.tensor,
    x_row: tl.tensor,
    x_head: tl.tensor,
    y: tl.tensor,
    y_row: tl.tensor,
    y_head: tl.tensor,
    partials: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    first_group: tl.tensor,
    offsets: tl.tensor,
    batch: tl.tensor,
    rows: tl.tensor,
    piece: tl.tensor,
    slots: tl.tensor,
    heads: tl.tensor,
    inner: tl.tensor,
    columns: tl.tensor,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    X_VECTOR: tl.constexpr,
    Y_VECTOR: tl.constexpr,
    OUT_VECTOR: tl.constexpr,
) -> None:
    """Runs on the slots, then, once they are folded, on the segments."""
    program, column = _take_block(tl.program_id(0), columns, SIDE)
    program, line = _take_block(program, inner, SIDE)
    group, head = first_group + program // heads, (program % heads).to(tl.int64)
    work = assign(group, offsets, batch, rows, piece, slots, 1)
    start, length = tl.max(work.start), tl.max(work.stop - work.start)
    x += aligned(start * x_row + head * x_head, X_VECTOR)
    y += aligned(start * y_row + head * y_head, Y_VECTOR)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for first in range(0, length, DEPTH):
        step, left_over = tl.arange(0, DEPTH), tl.minimum(length - first, DEPTH).to(tl.int32)
        left = _load(x + first * aligned(x_row, X_VECTOR), step, left_over, x_row, line, inner, X_VECTOR)
        right = _load(y + first * aligned(y_row, Y_VECTOR), step, left_over, y_row, column, columns, Y_VECTOR)
        total = tl.dot(tl.trans(left), right, total, input_precision=PRECISION)
    size = inner.to(tl.int64) * aligned(columns, OUT_VECTOR)
    place, mask = _block(head * size, line, inner, columns, column, columns, OUT_VECTOR)
    if group < slots:
        tl.store(partials + group * (heads * size) + place, total, mask)
        if (head == 0) & (tl.min(line) == 0) & (tl.min(column) == 0):
            store_counts(counts, work, slots)
    else:
        if tl.max(work.pieces) > 0:
            total = tl.load(partials + tl.max(work.first_slot) * (heads * size) + place, mask, 0)
        tl.store(out + (group - slots) * (heads * size) + place, total, mask)
