"""How loops that work down segments share the rows, and read them."""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba.extending import overload
from torch import Tensor

from njt_kernels import metadata
from njt_kernels.numba.emitter import LANES
from njt_kernels.numba.runtime import array

# Pieces hold at least PIECE elements, and grow so that there are about PIECES of them.
PIECE = 1 << 16
PIECES = 32
# Where float32 holds the sums, a piece has at most this many vectors of narrow rows, or else rows.
SHORT_PIECE = 512
# The bytes that a copy moves in the time of a mispredicted branch at the end of a segment.
SEGMENT_COST = 128
# Rows narrower than this are walked a column at a time, which keeps the running value in a register.
NARROW = 4
# Elements that a vectorised loop covers without a remainder.
BLOCK = 32

_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}


class Cuts(NamedTuple):
    """Long segments cut into pieces, so that threads can share them. Each other segment is one piece."""

    offsets: np.ndarray  # cut the rows into pieces
    firsts: np.ndarray  # cut the pieces into segments
    places: np.ndarray  # a whole piece's segment, or else ~ its slot: its number among the others
    long: np.ndarray  # the segments that are cut
    first_slots: np.ndarray  # cut the slots into those


NO_PLACES = np.zeros(0, np.int64)


def covers(values: Tensor) -> bool:
    return values.dtype in _DTYPES and values.numel() > 0


def cut(offsets: Tensor, rows: int, row_size: int, least: int = 1) -> Cuts | None:
    """None if no segment is long. The thread count plays no part, so results do not depend on it."""
    return _cuts(offsets, rows, max(PIECE // row_size, rows // PIECES, least, 1))


def cut_short(offsets: Tensor, rows: int, width: int) -> Cuts | None:
    """`cut`, into pieces so short that summing one in float32 loses little."""
    return _cuts(offsets, rows, SHORT_PIECE * (LANES // width if LANES % width == 0 else 1))


def _cuts(offsets: Tensor, rows: int, piece: int) -> Cuts | None:
    if rows < 2 * piece or (metadata.known_longest(offsets) or 0) < 2 * piece:
        return None
    return metadata.cached(offsets, ("cuts", piece), lambda: _cut(offsets.numpy(), piece))


def _cut(offsets: np.ndarray, piece: int) -> Cuts:
    counts = np.maximum(np.diff(offsets) // piece, 1)
    firsts = np.concatenate([[0], np.cumsum(counts)])
    starts = np.repeat(offsets[:-1] - firsts[:-1] * piece, counts) + np.arange(firsts[-1]) * piece
    long, is_cut = np.flatnonzero(counts > 1), np.repeat(counts > 1, counts)
    places = np.where(is_cut, -is_cut.cumsum(), np.repeat(np.arange(len(counts)), counts))
    return Cuts(np.append(starts, offsets[-1]), firsts, places, long, np.append(0, counts[long].cumsum()))


def rows_of(values: Tensor) -> np.ndarray:
    """`values` as a contiguous matrix whose elements `number` can read."""
    if values.dtype == torch.float16:
        values = values.float()
    elif values.dtype == torch.bfloat16:
        values = values.view(torch.uint16)
    return array(values.contiguous()).reshape(values.shape[0], -1)


def cost(values: np.ndarray | Tensor, offsets: np.ndarray) -> int:
    """The bytes that a copy moves in the time of one pass."""
    return values.nbytes + SEGMENT_COST * len(offsets)


def number(element: Any) -> Any:
    """In compiled code, the value of an element of `rows_of`: uint16 holds the bits of a bfloat16."""
    raise NotImplementedError


@overload(number)
def _number(element):  # type: ignore[no-untyped-def]  # Numba compares this signature with the lambdas'
    if element == numba.uint16:
        return lambda element: np.uint32(element << 16).view(np.float32)
    return lambda element: element


@numba.njit
def segments_from(offsets: np.ndarray, item: int) -> int:
    """The first segment b with `offsets[b] + b >= item`: a segment costs as much as one more row."""
    low, high = 0, len(offsets) - 1
    while low < high:
        middle = (low + high) // 2
        if offsets[middle] + middle < item:
            low = middle + 1
        else:
            high = middle
    return low


@numba.njit
def in_blocks(length: int, room: int) -> int:
    """`length` rounded up, if there is room: a loop that ends where a short segment does is mispredicted."""
    return min((length + BLOCK - 1) & -BLOCK, room)


@numba.njit
def rows_in(offsets: np.ndarray, segment: int) -> range:
    """Unsigned, which spares each access the test for a negative index."""
    return range(np.uint64(offsets[segment]), np.uint64(offsets[segment + 1]))
