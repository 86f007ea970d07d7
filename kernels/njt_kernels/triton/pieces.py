"""How kernels that work down segments share the rows, with no schedule to build.

A segment shorter than two `piece`s is one program's work. A longer one is cut into `length // piece` pieces,
the last of which takes the remainder. Their partial results lie in consecutive *slots* from `start // piece`
on, which no other segment uses. So `rows // piece` slots serve any offsets, and the segment of a slot is the
one that holds row `(slot + 1) * piece - 1`.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from njt_kernels import metadata

# One warp's tile: the most elements, rows of one segment and bytes of one row, and loads for each thread.
TILE = 1024
TILE_ROWS = 32
TILE_BYTES = 128
LOADS = 8
# Tiles that one program may walk before further launches to cut segments are the faster way.
SERIAL_TILES = 32
# Pieces hold at least PIECE_TILES tiles, and grow so that about PROGRAMS programs work on them.
PIECE_TILES = 8
PROGRAMS = 4096

# Arguments that change with the batch.
SIZES = ("batch", "rows", "piece", "slots", "width", "stride", "weight_stride")


class Tile(NamedTuple):
    segments: int
    rows: int
    columns: int
    vector: int  # divides the width and the row strides


class Plan(NamedTuple):
    """`slots` is 0 where no segment is cut."""

    offsets: Tensor
    batch: int
    rows: int
    piece: int
    slots: int
    width: int
    tile: Tile

    def programs(self, *counts: int) -> int:
        """How many programs cover these counts of slots or segments."""
        groups = sum(-(-count // self.tile.segments) for count in counts)
        return groups * -(-self.width // self.tile.columns)

    def arguments(self) -> tuple[object, ...]:
        return (*self[:-1], *self.tile)


def as_rows(values: Tensor) -> tuple[Tensor, int]:
    """`values`, copied only if the elements of a row do not lie together, and its row stride."""
    width = math.prod(values.shape[1:])
    if values.is_contiguous() or not values[0].is_contiguous():
        return values.contiguous(), width
    return values, values.stride(0)


def plan(offsets: Tensor, rows: int, values: Tensor, *strides: int) -> Plan:
    """The plan for `rows` rows like those of `values`, in tensors with these row strides."""
    width = math.prod(values.shape[1:])
    tile = _tile(width, values.itemsize, math.gcd(width, *strides), TILE, TILE_ROWS, TILE_BYTES, LOADS)
    tiles = rows * -(-width // tile.columns) // (tile.segments * tile.rows)
    piece = tile.rows * max(PIECE_TILES, tiles // PROGRAMS)
    longest = metadata.known_longest(offsets)
    if (rows if longest is None else longest) < max(2 * piece, SERIAL_TILES * tile.rows + 1):
        piece = rows + 1
    return Plan(offsets, offsets.shape[0] - 1, rows, piece, rows // piece, width, tile)


@functools.lru_cache(maxsize=256)
def _tile(
    width: int, itemsize: int, divisor: int, elements: int, rows: int, row_bytes: int, loads: int
) -> Tile:
    vector = 1 if divisor * itemsize % 16 else 16 // itemsize
    elements = min(elements, 32 * loads * vector)
    columns = min(triton.next_power_of_2(width), row_bytes // itemsize, elements)
    rows = min(rows, elements // columns)
    return Tile(min(elements // (rows * columns), loads), rows, columns, vector)


def covers(values: Tensor, offsets: Tensor) -> bool:
    """Whether the kernels take this dtype, and there is work for them."""
    return values.dtype in _DTYPES and values.numel() > 0 and offsets.shape[0] > 1


_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}


class Work(NamedTuple):
    """The slots or whole segments that one program takes, side by side."""

    segment: tl.tensor
    real: tl.tensor  # false past the last segment, and for a slot that holds no piece
    start: tl.tensor  # the rows to work on: none for a whole segment that is cut
    stop: tl.tensor
    length: tl.tensor  # of the whole segment
    first_slot: tl.tensor
    pieces: tl.tensor  # 0 for a segment that is not cut
    slot: tl.tensor


@triton.jit
def aligned(size: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Shows the compiler that VECTOR divides `size`."""
    return size // VECTOR * VECTOR


@triton.jit
def find_segment(
    offsets: tl.tensor, batch: tl.tensor, slot: tl.tensor, piece: tl.tensor, SPARE: tl.constexpr
) -> tl.tensor:
    """For each slot, the last segment b with `offsets[b] // piece + SPARE * b <= slot`, 32 ways a step."""
    segment = tl.zeros(slot.shape, tl.int64)
    step = batch
    while step > 1:
        step = (step - 1) // 32 + 1
        probe = tl.minimum(segment[:, None] + tl.arange(0, 32)[None, :].to(tl.int64) * step, batch - 1)
        reached = tl.load(offsets + probe) < (slot[:, None] + 1 - SPARE * probe) * piece
        segment = tl.max(tl.where(reached, probe, segment[:, None]), 1)
    return segment


@triton.jit
def extent(offsets: tl.tensor, segment: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """A segment's first row and length, within `rows` whatever the offsets hold."""
    start = tl.minimum(tl.maximum(tl.load(offsets + segment), 0), rows)
    return start, tl.minimum(tl.maximum(tl.load(offsets + segment + 1), start), rows) - start


@triton.jit
def assign(
    group: tl.tensor,
    offsets: tl.tensor,
    batch: tl.tensor,
    rows: tl.tensor,
    piece: tl.tensor,
    slots: tl.tensor,
    SEGMENTS: tl.constexpr,
) -> Work:
    """The work of a group of programs. Groups that take slots precede those that take segments."""
    slot_groups = tl.cdiv(slots, SEGMENTS)
    of_slots = group < slot_groups
    slot = group.to(tl.int64) * SEGMENTS + tl.arange(0, SEGMENTS)
    segment = slot - slot_groups * SEGMENTS
    if of_slots:
        segment = find_segment(offsets, batch, slot, piece, 0)
    real = segment < batch
    start, length = extent(offsets, tl.minimum(segment, batch - 1), rows)
    first_slot, pieces = tl.zeros_like(start), tl.zeros_like(start)
    stop = start + length
    if piece < rows:
        first_slot = start // piece
        pieces = tl.where(length < 2 * piece.to(tl.int64), 0, length // piece)
    if of_slots:
        real = (slot >= first_slot) & (slot < first_slot + pieces)
        start += (slot - first_slot) * piece
        stop = tl.where(slot == first_slot + pieces - 1, stop, start + piece)
    stop = tl.where(real & (of_slots | (pieces == 0)), stop, start)
    return Work(segment, real, start, stop, length, first_slot, pieces, slot)


@triton.jit
def split_program(width: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's group, and its columns. Neighbouring programs read neighbouring memory."""
    blocks = tl.cdiv(width, COLUMNS)
    return tl.program_id(0) // blocks, tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def tile_at(
    done: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """The rows of the (segments, ROWS, columns) tile `done` rows after `start`, and its mask."""
    row = (start + done)[:, None, None] + tl.arange(0, ROWS)[None, :, None]
    return row, (row < stop[:, None, None]) & (column < width)[None, None, :]
