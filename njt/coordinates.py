"""Indices into a JaggedTensor are those of the padded tensor. This maps them to and from the values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from njt.assertions import require
from njt.structure import Ragged
from njt.tensor import JaggedTensor, make

_NO_SUCH_ROW = (
    "an index along the ragged dim is out of range for sequence {at}. Slices clamp to each sequence, and a "
    "loop over all T positions can run on x.to_padded() with x.mask()."
)


def coordinates(x: JaggedTensor, dims: Sequence[int]) -> JaggedTensor:
    """Each element's index into `dims`, flattened together."""
    frame, shape = x._frame, x._values.shape
    sizes, rows = frame.axis_sizes(x._values), frame.rows.row_index()
    index = rows[0].new_zeros(())
    for slot in (slot for dim in dims for slot in frame.layout.slots[dim]):
        along = rows[slot] if slot < 2 else torch.arange(sizes[slot], device=x.device)
        index = index * sizes[slot] + along.view(-1, *[1] * (len(shape) - max(slot, 1)))
    return make(index.expand(shape), frame)


def in_range(index: Tensor, size: int, what: str) -> Tensor:
    """With negative entries counted from the end. Safe to use even before a device reports a bad one."""
    require((index >= -size) & (index < size), IndexError, f"an index is out of range for {what}")
    return torch.where(index < 0, index + size, index).clamp(0, torch.sym_max(size - 1, 0))


def row_numbers(ragged: Ragged, sequence: Tensor, position: Tensor) -> Tensor:
    """The rows at these positions of these sequences. Negative positions count from each sequence's end."""
    start, end = ragged.offsets[sequence], ragged.offsets[sequence + 1]
    rows = torch.where(position < 0, end, start) + position
    exists = (rows >= start) & (rows < end)
    require(exists, IndexError, _NO_SUCH_ROW, sequence)
    return rows.clamp(0, torch.sym_max(ragged.rows - 1, 0))
