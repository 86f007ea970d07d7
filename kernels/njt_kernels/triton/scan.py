"""Sums the pieces of long segments, scans those sums, then scans the rows from what precedes them."""

import triton
import triton.language as tl
from torch import Tensor

from njt_kernels.triton import pieces
from njt_kernels.triton.fold import SLOT_GROUP, fold_pieces, launch_over_slots
from njt_kernels.triton.launch import launch
from njt_kernels.triton.pieces import SIZES, aligned, assign, split_program, tile_at


def segment_cumsum(values: Tensor, offsets: Tensor, reverse: bool) -> Tensor:
    if not pieces.covers(values, offsets):
        return NotImplemented
    values, stride = pieces.as_rows(values)
    plan = pieces.plan(offsets, values.shape[0], values, stride)
    sums, counts = fold_pieces(plan, "sum", values, stride)
    if counts is not None:
        launch_over_slots(_cumsum_slots, sums, counts, plan.width, reverse)
    out = values.new_empty(values.shape)
    programs = plan.programs(plan.slots, plan.batch)
    launch(_cumsum, programs, values, stride, sums, out, *plan.arguments(), reverse, num_warps=1)
    return out


@triton.jit
def _scan(
    values: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    carry: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    for done in range(0, tl.max(stop - start), ROWS):
        row, mask = tile_at(done, start, stop, column, width, ROWS)
        if REVERSE:
            row = (start + stop - 1)[:, None, None] - row
        x = tl.load(values + row * stride + column, mask, 0).to(carry.dtype)
        tl.store(out + row * width + column, carry + tl.cumsum(x, 1), mask)
        carry += tl.sum(x, 1, keep_dims=True)


@triton.jit(do_not_specialize=["slots", "width"])
def _cumsum_slots(
    sums: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    group, column = split_program(width, COLUMNS)
    for slot in range(group * SLOT_GROUP, tl.minimum((group + 1) * SLOT_GROUP, slots)):
        count = tl.load(counts + slot)
        if count > 0:
            first, carry = tl.full((1,), slot, tl.int64), tl.zeros((1, 1, COLUMNS), sums.dtype.element_ty)
            _scan(sums, width, sums, carry, first, first + count, column, width, ROWS, REVERSE)


@triton.jit(do_not_specialize=SIZES)
def _cumsum(
    values: tl.tensor,
    stride: tl.tensor,
    sums: tl.tensor,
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
    REVERSE: tl.constexpr,
) -> None:
    width, stride = aligned(width, VECTOR), aligned(stride, VECTOR)
    group, column = split_program(width, COLUMNS)
    work = assign(group, offsets, batch, rows, piece, slots, SEGMENTS)
    before = work.slot + (1 if REVERSE else -1)
    carried = (before >= work.first_slot) & (before < work.first_slot + work.pieces)
    stored = sums + before[:, None, None] * width + column
    carry = tl.load(stored, carried[:, None, None] & (column < width), 0)
    _scan(values, stride, out, carry, work.start, work.stop, column, width, ROWS, REVERSE)
