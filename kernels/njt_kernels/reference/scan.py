"""Running sums in a logarithmic number of passes."""

import torch
from torch import Tensor

from njt_kernels import metadata
from njt_kernels.ops.offsets import cached_row_index


def segment_cumsum(values: Tensor, offsets: Tensor, reverse: bool) -> Tensor:
    """Doubles the reach of every sum at each step. One scan of all rows would mix the segments' errors."""
    rows = values.shape[0]
    sequence, room = cached_row_index(offsets, rows)
    if reverse:
        room = offsets.diff()[sequence] - 1 - room
    room = room.view(rows, *[1] * (values.dim() - 1))
    wide = torch.promote_types(values.dtype, torch.float32) if values.is_floating_point() else values.dtype
    sums = values.to(wide, copy=True, memory_format=torch.contiguous_format)
    longest = metadata.known_longest(offsets)
    for step in range(max((rows if longest is None else longest) - 1, 0).bit_length()):
        reach = 1 << step
        early, late = slice(None, -reach), slice(reach, None)
        source, target = (late, early) if reverse else (early, late)
        sums[target] += sums[source].masked_fill(room[target] < reach, 0)
    return sums.to(values.dtype)
