"""Folds runs of rows into one row each, and gathers the totals of the segments that are cut into pieces.

A fold is "sum", "prod", "amax", "amin" or "softmax". It gives two rows, of which only "softmax" uses the
second: the maximum, and the sum of `exp(row - maximum)`. A sum of either kind may be weighted.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from njt_kernels.elements import identity
from njt_kernels.triton.launch import launch
from njt_kernels.triton.pieces import SIZES, Plan, aligned, assign, split_program, tile_at

# The tile of a kernel that works down the slots of one segment, and the slots that a program looks at.
SLOT_TILE = 1024
SLOT_COLUMNS = 8
SLOT_GROUP = tl.constexpr(8)


def new_partials(values: Tensor, slots: int, width: int) -> tuple[Tensor, Tensor]:
    """A row for each slot, and at each segment's first slot its number of pieces, with 0 elsewhere."""
    return _new_rows(values, slots, width), values.new_empty(slots, dtype=torch.int64)


def _new_rows(values: Tensor, slots: int, width: int) -> Tensor:
    narrow = torch.float32 if values.is_floating_point() else torch.int32
    return values.new_empty((slots, width), dtype=narrow if values.itemsize < 4 else values.dtype)


def fold_pieces(
    plan: Plan, op: str, values: Tensor, stride: int, weights: Tensor | None = None, weight_stride: int = 0
) -> tuple[Tensor, Tensor | None]:
    """The fold of each piece, as `new_partials` lays them out. Without pieces, an empty tensor and None."""
    width = plan.width * (2 if op == "softmax" else 1)
    if not plan.slots:
        return _new_rows(values, 0, width), None
    partials, counts = new_partials(values, plan.slots, width)
    operands = values, stride, weights, weight_stride, partials, counts
    start = start_of(op, values.dtype)
    launch(_fold_pieces, plan.programs(plan.slots), *operands, *plan.arguments(), op, start, num_warps=1)
    return partials, counts


def fold_slots(partials: Tensor, counts: Tensor | None, op: str) -> Tensor:
    """`partials`, with the total of each segment in its first slot."""
    if counts is not None:
        width = partials.shape[1] // (2 if op == "softmax" else 1)
        launch_over_slots(_fold_slots, partials, counts, width, op, start_of(op, partials.dtype))
    return partials


def launch_over_slots(
    kernel: triton.JITFunction, partials: Tensor, counts: Tensor, width: int, *rest: object
) -> None:
    slots, columns = counts.shape[0], min(1 << (width - 1).bit_length(), SLOT_COLUMNS)
    programs = -(-slots // SLOT_GROUP.value) * -(-width // columns)
    tile = SLOT_TILE // columns, columns
    launch(kernel, programs, partials, counts, slots, width, *tile, *rest, num_warps=4)


def start_of(op: str, dtype: torch.dtype) -> float:
    """What stands for an absent row."""
    return identity("amax" if op == "softmax" else op, dtype)


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _smaller(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def fold(
    values: tl.tensor,
    stride: tl.tensor,
    weights: tl.tensor,
    weight_stride: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    OP: tl.constexpr,
    START: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """Two (segments, columns) tiles: the fold of the rows from each `start` to its `stop`."""
    kept: tl.constexpr = 1 if OP == "softmax" else ROWS
    total = tl.full((start.shape[0], kept, column.shape[0]), START, DTYPE)
    mass = tl.zeros((start.shape[0], 1, column.shape[0]), DTYPE)
    for done in range(0, tl.max(stop - start), ROWS):
        row, mask = tile_at(done, start, stop, column, width, ROWS)
        x = tl.load(values + row * stride + column, mask, START).to(DTYPE)
        if OP == "softmax":
            highest = tl.maximum(total, tl.max(x, 1, keep_dims=True))
            # Rows of -inf must weigh nothing, not NaN, until a finite one comes.
            shift = tl.where(highest == START, 0, highest)
            mass *= tl.exp(total - shift)
            total, x = highest, tl.exp(x - shift)
        if weights is not None:
            x *= tl.load(weights + row * weight_stride + column, mask, 0).to(DTYPE)
        if OP == "softmax":
            mass += tl.sum(x, 1, keep_dims=True)
        elif OP == "sum":
            total += x
        elif OP == "prod":
            total *= x
        elif OP == "amax":
            total = _larger(total, x)
        else:
            total = _smaller(total, x)
    if OP == "prod":
        folded = tl.reduce(total, 1, _multiply)
    elif OP == "amax":
        folded = tl.reduce(total, 1, _larger)
    elif OP == "amin":
        folded = tl.reduce(total, 1, _smaller)
    else:
        folded = tl.sum(total, 1)
    return folded, tl.sum(mass, 1)


@triton.jit
def _slot_rows(
    partials: tl.tensor, slot: tl.tensor, column: tl.tensor, width: tl.tensor, OP: tl.constexpr
) -> tl.tensor:
    return partials + slot[:, None] * (2 if OP == "softmax" else 1) * width + column


@triton.jit
def fold_segments(
    values: tl.tensor,
    stride: tl.tensor,
    weights: tl.tensor,
    weight_stride: tl.tensor,
    totals: tl.tensor,
    work: tl.tuple,
    column: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    OP: tl.constexpr,
    START: tl.constexpr,
) -> tl.tuple:
    """The fold of the whole segments of `work`: from their rows, or from `fold_slots` if they are cut."""
    cut = work.pieces > 0
    stop = tl.where(cut, work.start, work.stop)
    dtype: tl.constexpr = totals.dtype.element_ty
    total, mass = fold(
        values, stride, weights, weight_stride, work.start, stop, column, width, ROWS, OP, START, dtype
    )
    stored, mask = _slot_rows(totals, work.first_slot, column, width, OP), cut[:, None] & (column < width)
    if OP == "softmax":
        mass = tl.load(stored + width, mask, mass)
    return tl.load(stored, mask, total), mass


@triton.jit(do_not_specialize=SIZES)
def _fold_pieces(
    values: tl.tensor,
    stride: tl.tensor,
    weights: tl.tensor,
    weight_stride: tl.tensor,
    partials: tl.tensor,
    counts: tl.tensor,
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
) -> None:
    width, stride, weight_stride = (
        aligned(width, VECTOR),
        aligned(stride, VECTOR),
        aligned(weight_stride, VECTOR),
    )
    group, column = split_program(width, COLUMNS)
    work = assign(group, offsets, batch, rows, piece, slots, SEGMENTS)
    dtype: tl.constexpr = partials.dtype.element_ty
    total, mass = fold(
        values, stride, weights, weight_stride, work.start, work.stop, column, width, ROWS, OP, START, dtype
    )
    stored, mask = _slot_rows(partials, work.slot, column, width, OP), work.real[:, None] & (column < width)
    tl.store(stored, total, mask)
    if OP == "softmax":
        tl.store(stored + width, mass, mask)
    if tl.min(column) == 0:
        store_counts(counts, work, slots)


@triton.jit
def store_counts(counts: tl.tensor, work: tl.tuple, slots: tl.tensor) -> None:
    tl.store(counts + work.slot, tl.where(work.slot == work.first_slot, work.pieces, 0), work.slot < slots)


@triton.jit(do_not_specialize=["slots", "width"])
def _fold_slots(
    partials: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OP: tl.constexpr,
    START: tl.constexpr,
) -> None:
    group, column = split_program(width, COLUMNS)
    dtype: tl.constexpr = partials.dtype.element_ty
    for slot in range(group * SLOT_GROUP, tl.minimum((group + 1) * SLOT_GROUP, slots)):
        count = tl.load(counts + slot)
        if count > 0:
            first = tl.full((1,), slot, tl.int64)
            stored = _slot_rows(partials, first, column, width, OP)
            if OP == "softmax":
                total, mass = fold(
                    partials,
                    2 * width,
                    partials + width,
                    2 * width,
                    first,
                    first + count,
                    column,
                    width,
                    ROWS,
                    OP,
                    START,
                    dtype,
                )
                tl.store(stored + width, mass, column[None, :] < width)
            else:
                total, mass = fold(
                    partials, width, None, 0, first, first + count, column, width, ROWS, OP, START, dtype
                )
            tl.store(stored, total, column[None, :] < width)
