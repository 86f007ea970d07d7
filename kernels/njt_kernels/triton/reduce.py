"""One row from each segment, and its adjoint."""

import triton
import triton.language as tl
from torch import Tensor

from njt_kernels.triton import pieces
from njt_kernels.triton.fold import fold_pieces, fold_segments, fold_slots, start_of
from njt_kernels.triton.launch import launch
from njt_kernels.triton.pieces import SIZES, aligned, assign, split_program, tile_at


def segment_reduce(values: Tensor, offsets: Tensor, op: str) -> Tensor:
    if not pieces.covers(values, offsets):
        return NotImplemented
    values, stride = pieces.as_rows(values)
    plan = pieces.plan(offsets, values.shape[0], values, stride)
    fold = "sum" if op == "mean" else op
    totals = fold_slots(*fold_pieces(plan, fold, values, stride), fold)
    out = values.new_empty((plan.batch, *values.shape[1:]))
    options = fold, start_of(fold, values.dtype), op == "mean"
    launch(
        _reduce,
        plan.programs(plan.batch),
        values,
        stride,
        totals,
        out,
        *plan.arguments(),
        *options,
        num_warps=1,
    )
    return out


def segment_repeat(dense: Tensor, offsets: Tensor, rows: int) -> Tensor:
    if not pieces.covers(dense, offsets) or rows == 0:
        return NotImplemented
    dense, stride = pieces.as_rows(dense)
    plan = pieces.plan(offsets, rows, dense, stride)
    out = dense.new_empty((rows, *dense.shape[1:]))
    launch(_repeat, plan.programs(plan.slots, plan.batch), dense, stride, out, *plan.arguments(), num_warps=1)
    return out


@triton.jit(do_not_specialize=SIZES)
def _reduce(
    values: tl.tensor,
    stride: tl.tensor,
    totals: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,
    batch: tl.tensor,
    rows: tl.tensor,
    piece: tl.tensor,
    slots: tl.tensor,
    width: tl.tensor,
    SEGMENTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
    OP: tl.constexpr,
    START: tl.constexpr,
    MEAN: tl.constexpr,
) -> None:
    width, stride = aligned(width, VECTOR), aligned(stride, VECTOR)
    group, column = split_program(width, COLUMNS)
    work = assign(group + tl.cdiv(slots, SEGMENTS), offsets, batch, rows, piece, slots, SEGMENTS)
    total, _ = fold_segments(values, stride, None, 0, totals, work, column, width, ROWS, OP, START)
    if MEAN:
        total /= work.length[:, None].to(total.dtype)
    tl.store(out + work.segment[:, None] * width + column, total, work.real[:, None] & (column < width))


@triton.jit(do_not_specialize=SIZES)
def _repeat(
    dense: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,
    batch: tl.tensor,
    rows: tl.tensor,
    piece: tl.tensor,
    slots: tl.tensor,
    width: tl.tensor,
    SEGMENTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    width, stride = aligned(width, VECTOR), aligned(stride, VECTOR)
    group, column = split_program(width, COLUMNS)
    work = assign(group, offsets, batch, rows, piece, slots, SEGMENTS)
    source = dense + work.segment[:, None, None] * stride + column
    repeated = tl.load(source, work.real[:, None, None] & (column < width), 0)
    for done in range(0, tl.max(work.stop - work.start), ROWS):
        row, mask = tile_at(done, work.start, work.stop, column, width, ROWS)
        tl.store(out + row * width + column, repeated, mask)
