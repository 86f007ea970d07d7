"""Each kernel folds a segment, or finds its totals if it is cut, then passes over the rows again."""

import triton
import triton.language as tl
from torch import Tensor

from njt_kernels.triton import pieces
from njt_kernels.triton.fold import fold_pieces, fold_segments, fold_slots
from njt_kernels.triton.launch import launch
from njt_kernels.triton.pieces import SIZES, aligned, assign, split_program, tile_at


def segment_softmax(values: Tensor, offsets: Tensor, log: bool) -> Tensor:
    if not pieces.covers(values, offsets):
        return NotImplemented
    values, stride = pieces.as_rows(values)
    plan = pieces.plan(offsets, values.shape[0], values, stride)
    totals = fold_slots(*fold_pieces(plan, "softmax", values, stride), "softmax")
    out = values.new_empty(values.shape)
    programs = plan.programs(plan.slots, plan.batch)
    launch(_softmax, programs, values, stride, totals, out, *plan.arguments(), log, num_warps=1)
    return out


def segment_softmax_backward(grad: Tensor, output: Tensor, offsets: Tensor, log: bool) -> Tensor:
    if not pieces.covers(output, offsets):
        return NotImplemented
    (grad, stride), (output, output_stride) = pieces.as_rows(grad), pieces.as_rows(output)
    plan = pieces.plan(offsets, grad.shape[0], grad, stride, output_stride)
    weights = None if log else output
    totals = fold_slots(*fold_pieces(plan, "sum", grad, stride, weights, output_stride), "sum")
    out = grad.new_empty(grad.shape)
    operands = grad, stride, output, output_stride, totals, out
    launch(
        _softmax_backward,
        plan.programs(plan.slots, plan.batch),
        *operands,
        *plan.arguments(),
        log,
        num_warps=1,
    )
    return out


@triton.jit(do_not_specialize=SIZES)
def _softmax(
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
    LOG: tl.constexpr,
) -> None:
    width, stride = aligned(width, VECTOR), aligned(stride, VECTOR)
    group, column = split_program(width, COLUMNS)
    work = assign(group, offsets, batch, rows, piece, slots, SEGMENTS)
    highest, mass = fold_segments(
        values, stride, None, 0, totals, work, column, width, ROWS, "softmax", float("-inf")
    )
    scale = (tl.log(mass) if LOG else 1 / mass)[:, None, :]
    for done in range(0, tl.max(work.stop - work.start), ROWS):
        row, mask = tile_at(done, work.start, work.stop, column, width, ROWS)
        shifted = tl.load(values + row * stride + column, mask, 0).to(mass.dtype) - highest[:, None, :]
        tl.store(out + row * width + column, shifted - scale if LOG else tl.exp(shifted) * scale, mask)


@triton.jit(do_not_specialize=SIZES)
def _softmax_backward(
    grad: tl.tensor,
    stride: tl.tensor,
    output: tl.tensor,
    weight_stride: tl.tensor,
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
    LOG: tl.constexpr,
) -> None:
    width, stride, weight_stride = (
        aligned(width, VECTOR),
        aligned(stride, VECTOR),
        aligned(weight_stride, VECTOR),
    )
    group, column = split_program(width, COLUMNS)
    work = assign(group, offsets, batch, rows, piece, slots, SEGMENTS)
    total, _ = fold_segments(
        grad, stride, None if LOG else output, weight_stride, totals, work, column, width, ROWS, "sum", 0
    )
    total = total[:, None, :]
    for done in range(0, tl.max(work.stop - work.start), ROWS):
        row, mask = tile_at(done, work.start, work.stop, column, width, ROWS)
        g = tl.load(grad + row * stride + column, mask, 0).to(total.dtype)
        y = tl.load(output + row * weight_stride + column, mask, 0).to(total.dtype)
        tl.store(out + row * width + column, g - tl.exp(y) * total if LOG else y * (g - total), mask)
