"""Running sums, and each element's position in its segment. A result that its dtype cannot hold raises."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from njt_kernels import checks
from njt_kernels.fbgemm.composite import composite, last_entry
from njt_kernels.ops.integers import checked_cumsum
from njt_kernels.ops.offsets import check_integers, copy_offsets, lengths_to_offsets, row_index


@composite("(Tensor t_in) -> Tensor")
def asynchronous_complete_cumsum(t_in: Tensor) -> Tensor:
    """0, then the running sums along the last dim."""
    checks.check_rank("asynchronous_complete_cumsum", "t_in", t_in, 1)
    if t_in.is_floating_point() or t_in.is_complex():
        return F.pad(t_in.cumsum(-1, dtype=t_in.dtype), (1, 0))
    return checked_cumsum(t_in)


@composite("(Tensor t_in) -> Tensor")
def asynchronous_inclusive_cumsum(t_in: Tensor) -> Tensor:
    """For each element of the flattened input, the sum up to and with it."""
    return asynchronous_complete_cumsum(t_in.flatten())[1:].view(t_in.shape)


@composite("(Tensor t_in) -> Tensor")
def asynchronous_exclusive_cumsum(t_in: Tensor) -> Tensor:
    """For each element of the flattened input, the sum of those before it."""
    # The sum of all is no part of the result, so it may overflow.
    return asynchronous_complete_cumsum(t_in.flatten()[:-1])[: t_in.numel()].view(t_in.shape)


@composite("(Tensor offsets, SymInt range_size) -> Tensor")
def offsets_range(offsets: Tensor, range_size: int) -> Tensor:
    """Each element's position in its segment. `offsets` holds the starts, and `range_size` the last end."""
    check_integers("offsets_range", "offsets", offsets)
    checks.check_size("offsets_range", "range_size", range_size)
    ends = torch.cat([offsets.long(), offsets.new_full((1,), range_size, dtype=torch.int64)])
    longest = torch.iinfo(offsets.dtype).max + 1 if offsets.itemsize < 8 else None
    return row_index(copy_offsets(ends, None, range_size, longest), range_size)[1].to(offsets.dtype)


@composite("(Tensor t_in, SymInt[]? shape=None) -> Tensor")
def lengths_range(t_in: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """`range(length)` for each length in turn. The product of `shape` is their sum, and spares a read."""
    for size in shape or ():
        checks.check_size("lengths_range", "shape", size)
    total = None if shape is None else math.prod(shape)
    offsets = lengths_to_offsets(t_in, total)
    return row_index(offsets, last_entry(offsets) if total is None else total)[1].to(t_in.dtype)
