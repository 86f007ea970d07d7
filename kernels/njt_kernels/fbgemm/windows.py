"""A caller's offsets, which may start after the first row and end before the last, fitted to the primitives.

Where the host knows the offsets, their rows are a view. Elsewhere they are moved, to avoid a device read.
"""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from njt_kernels import checks, metadata
from njt_kernels.elements import Scalar
from njt_kernels.fbgemm.composite import is_running, known_entries
from njt_kernels.ops.integers import checked_entries
from njt_kernels.ops.offsets import check_level, copy_offsets, row_index
from njt_kernels.reference.padding import over_rows


@dataclasses.dataclass(slots=True)
class Window:
    """The `rows` rows from `start` on, among `total`, and int64 offsets that cut just those."""

    offsets: Tensor
    rows: int
    total: int
    start: int | Tensor = 0

    @property
    def is_whole(self) -> bool:
        return (self.rows == self.total) is True

    def enter(self, values: Tensor, fill: Scalar = 0) -> Tensor:
        """The `rows` rows that `offsets` cut. Any that no sequence of the caller's has are `fill`."""
        return values if self.is_whole else values.narrow(0, self.start, self.rows)

    def leave(self, values: Tensor) -> Tensor:
        """The inverse of `enter`: `total` rows, zero where no sequence has them."""
        if self.is_whole:
            return values
        out = values.new_zeros((self.total, *values.shape[1:]))
        self.enter(out).copy_(values)
        return out

    def fits(self, length: int) -> bool:
        """Whether the host knows that no sequence is longer than `length`."""
        longest = metadata.known_longest(self.offsets) if is_running(self.offsets) else None
        return longest is not None and longest <= length

    def within(self, length: int) -> Tensor | None:
        """Which entered rows are among their sequence's first `length`, or None for all."""
        return None if self.fits(length) else row_index(self.offsets, self.rows)[1] < length


@dataclasses.dataclass(slots=True)
class UnreadWindow(Window):
    """Only the device knows `start` and `count`, so the last sequence takes the rows that are left over."""

    count: int | Tensor = 0

    @property
    def is_whole(self) -> bool:
        return False

    def enter(self, values: Tensor, fill: Scalar = 0) -> Tensor:
        row = torch.arange(self.total, device=values.device)
        return self._gather(values, row + self.start, row < self.count, fill)

    def leave(self, values: Tensor) -> Tensor:
        row = torch.arange(self.total, device=values.device) - self.start
        return self._gather(values, row, (row >= 0) & (row < self.count), 0)

    def fits(self, length: int) -> bool:
        return False

    def within(self, length: int) -> Tensor:
        row = torch.arange(self.total, device=self.offsets.device)
        return (row_index(self.offsets, self.rows)[1] < length) & (row < self.count)

    def _gather(self, values: Tensor, rows: Tensor, present: Tensor, fill: Scalar) -> Tensor:
        return keep_rows(values.index_select(0, rows.clamp(0, self.total - 1)), present, fill)


def keep_rows(values: Tensor, kept: Tensor | None, fill: Scalar = 0) -> Tensor:
    """`values` with `fill` in the rows that are not `kept`."""
    if kept is None:
        return values
    return torch.where(over_rows(kept, values.dim()), values, values.new_full((), fill))


def window(op: str, offsets: Tensor, total: int, device: torch.device, movable: bool = True) -> Window:
    """Check that `offsets` rise within `total` rows on `device`, or leave that to the primitives.

    Unless the rows are `movable`, offsets that the host does not know must run from 0 to `total`.
    """
    check_level(op, offsets)
    host = known_entries(offsets)
    is_whole = not movable if host is None else host.item(0) == 0 and host.item(-1) == total
    if is_whole:
        return Window(plain_offsets(offsets, device), total, total)
    checked = checked_entries(offsets, 0, total, True, op, "offsets")
    shifted = checked - checked[0]
    if host is not None:
        return Window(copy_offsets(shifted, device), int(host[-1] - host[0]), total, int(host[0]))
    if (offsets.shape[0] == 1) is True:
        return Window(copy_offsets(shifted, device), 0, total)
    stretched = copy_offsets(torch.cat([shifted[:-1], shifted.new_full((1,), total)]), device, total)
    return UnreadWindow(stretched, total, total, checked[0], shifted[-1])


def windows(
    op: str, levels: Sequence[Tensor], total: int, device: torch.device, movable: bool = True
) -> list[Window]:
    """A window for each level of offsets, outermost first. A level's rows are the next one's sequences."""
    found: list[Window] = []
    for offsets in reversed(levels):
        found.insert(0, window(op, offsets, total, device, movable))
        total = offsets.shape[0] - 1
    return found


def plain_offsets(offsets: Tensor, device: torch.device) -> Tensor:
    """Offsets as the primitives take them. They check them, once if they own them."""
    if offsets.is_cpu and device.type == "cpu":
        return (offsets if offsets.dtype == torch.int64 else offsets.long()).contiguous()
    return copy_offsets(offsets, device)


def check_levels(op: str, levels: Sequence[Tensor]) -> None:
    if not levels:
        raise ValueError(f"{op}: expected a list of at least one tensor of offsets, got none")


def check_padded(op: str, name: str, dense: Tensor, levels: Sequence[Tensor]) -> None:
    """Require `dense (B, L1, ..., Lk, ...)` for k levels of offsets."""
    check_levels(op, levels)
    check_level(op, levels[0])
    checks.check_rank(op, name, dense, len(levels) + 1)
    checks.check_equal(op, f"sequences in {name}", dense.shape[0], levels[0].shape[0] - 1)
