"""The structure of a batch: how its rows are cut into sequences."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from njt import internals
from njt.layout import Layout
from njt.sizes import holds, is_one
from njt_kernels import metadata, owned
from njt_kernels.checks import has_data
from njt_kernels.internals import assert_on_device
from njt_kernels.ops import offsets as primitives

Size = Any  # An int, or a torch.SymInt while tracing.


class Ragged:
    """One ragged dim: `batch` sequences of at most `max_length` rows each, and `rows` in all."""

    __slots__ = ("batch", "extent", "max_length", "offsets", "rows")

    def __init__(self, offsets: Tensor, extent: Tensor) -> None:
        self.offsets = offsets
        # An empty tensor whose shape gives each size a symbol of its own under torch.compile.
        self.extent = extent
        _, self.batch, self.max_length, self.rows = extent.shape

    @classmethod
    def of(cls, offsets: Tensor, max_length: Size, rows: Size) -> "Ragged":
        """From offsets that the library made, and sizes that are known to fit them."""
        shape = (0, offsets.shape[0] - 1, max_length, rows)
        return cls(offsets, offsets.new_empty_strided(shape, (0,) * len(shape)))

    @classmethod
    def from_lengths(
        cls, lengths: Tensor, device: torch.device, *, rows: Size = None, max_length: Size = None
    ) -> "Ragged":
        """Checks the sizes that are given, and reads the others from `lengths`."""
        if (rows is None or max_length is None) and has_data(lengths):
            lengths = lengths.cpu()
        offsets = primitives.lengths_to_offsets(lengths, rows, max_length)
        return cls._placed(offsets, device, rows, max_length)

    @classmethod
    def from_offsets(cls, offsets: Tensor, device: torch.device, *, rows: Size, max_length: Size) -> "Ragged":
        if max_length is None and has_data(offsets):
            offsets = offsets.cpu()
        return cls._placed(primitives.copy_offsets(offsets, None, rows, max_length), device, rows, max_length)

    @classmethod
    def uniform(cls, batch: Size, length: Size, device: torch.device) -> "Ragged":
        """The structure of a dense tensor."""
        lengths = torch.full((batch,), length, dtype=torch.int64, device="cpu")
        return cls.from_lengths(lengths, device, rows=batch * length, max_length=length)

    @classmethod
    def _placed(cls, offsets: Tensor, device: torch.device, rows: Size, max_length: Size) -> "Ragged":
        if rows is None:
            rows = read_size(offsets[-1])
        if max_length is None:
            max_length = longest(offsets)
        if offsets.device != device:
            offsets = primitives.copy_offsets(offsets, device)
        return cls.of(offsets, max_length, rows)

    @property
    def device(self) -> torch.device:
        return self.offsets.device

    def to(self, device: torch.device) -> "Ragged":
        return self._placed(self.offsets, device, self.rows, self.max_length)

    def with_max_length(self, max_length: Size) -> "Ragged":
        return self if max_length is self.max_length else self.of(self.offsets, max_length, self.rows)

    def resized(self, lengths: Tensor, max_length: Size, rows: Size = None) -> "Ragged":
        """Other sequences on the same device."""
        return self.from_lengths(lengths, self.device, rows=rows, max_length=max_length)

    def is_full(self) -> bool:
        """Whether the padded batch would have no padding."""
        return holds(self.rows == self.batch * self.max_length)

    def lengths(self) -> Tensor:
        return self.offsets[1:] - self.offsets[:-1]

    def nearest_offsets(self) -> Tensor:
        """The offsets on the CPU if they are known there, so that planning with them stalls no device."""
        host = metadata.known_host_offsets(self.offsets) if has_data(self.offsets) else None
        return self.offsets if host is None or self.offsets.is_cpu else torch.from_numpy(host)

    def nearest_lengths(self) -> Tensor:
        return self.nearest_offsets().diff()

    def host_offsets(self) -> np.ndarray:
        return metadata.host_offsets(self.offsets)

    def row_index(self) -> tuple[Tensor, Tensor]:
        """Each row's sequence, and its position there. Not to be modified."""
        build = primitives.cached_row_index if has_data(self.offsets) else primitives.row_index
        index = build(self.offsets, self.rows)
        return index[0], index[1]

    def mask(self) -> Tensor:
        """`(B, T)`: True where a row exists."""
        return torch.arange(self.max_length, device=self.device) < self.lengths()[:, None]

    def column_mask(self, columns: "Ragged") -> Tensor:
        """`(N, S)`: for each row, where its sequence has a row in `columns`."""
        return columns.mask().index_select(0, self.row_index()[0])

    def shares_offsets(self, other: "Ragged") -> bool:
        return self.offsets is other.offsets or internals.same_traced_tensor(self.offsets, other.offsets)

    def joined(self, other: "Ragged") -> "Ragged":
        """The structure of a result of both. Raises unless their lengths are equal."""
        if other is self:
            return self
        if not self.shares_offsets(other):
            self._require_same_lengths(other)
        return self if holds(self.max_length >= other.max_length) else self._at_least(other.max_length)

    def _at_least(self, max_length: Size) -> "Ragged":
        return self.with_max_length(torch.sym_max(self.max_length, max_length))

    def _require_same_lengths(self, other: "Ragged") -> None:
        if has_data(self.offsets):
            primitives.same_offsets(self.offsets, other.offsets)
            return
        message = "JaggedTensors combine only if their sequences have the same lengths"
        internals.check(self.batch == other.batch, lambda: message)
        internals.check(self.rows == other.rows, lambda: message)
        # A traced gradient has stand-in offsets of its own, whatever the real one will have.
        if not internals.in_backward():
            # Without the assertion the compiler would drop the op as dead code.
            assert_on_device(primitives.same_offsets(self.offsets, other.offsets), message)


class Frame(NamedTuple):
    """All of a JaggedTensor but its values. `columns` is the structure of the layout's s axis."""

    layout: Layout
    rows: Ragged
    columns: Ragged | None = None

    def laid_out(self, layout: Layout) -> "Frame":
        return Frame(layout, self.rows, None if layout.column is None else self.columns)

    def to(self, device: torch.device) -> "Frame":
        if self.rows.device == device:
            return self
        rows = self.rows.to(device)
        columns = rows if self.columns is self.rows else self.columns and self.columns.to(device)
        return Frame(self.layout, rows, columns)

    def is_degenerate(self) -> bool:
        """Whether B or T is 1, so that sizes cannot tell it from any other dim of size 1."""
        raggeds = filter(None, (self.rows, self.columns))
        return is_one(self.rows.batch) or any(is_one(each.max_length) for each in raggeds)

    def is_full(self) -> bool:
        return self.rows.is_full() and (self.columns is None or self.columns.is_full())

    def axis_sizes(self, values: Tensor) -> tuple[Size, ...]:
        """`(B, T, *values.shape[1:])`, which the layout's slots index."""
        return (self.rows.batch, self.rows.max_length, *values.shape[1:])

    def geometry(self, values: Tensor) -> tuple[Sequence[Size], Sequence[Size]]:
        """The sizes and strides of the padded tensor."""
        row_stride = values.stride()
        strides = (self.rows.max_length * row_stride[0], *row_stride)
        if self.layout.is_standard:
            return self.axis_sizes(values), strides
        return self.layout.shape(self.axis_sizes(values)), [strides[each[-1]] for each in self.layout.slots]

    def relate_sizes(self, values: Tensor) -> None:
        """Tell the compiler which sizes of the inner tensors are one and the same."""
        internals.check(self.rows.rows == values.shape[0])
        internals.check(self.rows.offsets.shape[0] == self.rows.batch + 1)
        if self.columns is not None:
            internals.check(self.columns.batch == self.rows.batch)
            internals.check(self.columns.offsets.shape[0] == self.rows.batch + 1)
            internals.check(self.columns.max_length == values.shape[self.layout.stored_column])

    def column_mask(self) -> Tensor:
        """True where the s axis holds a real element. Broadcasts against the values."""
        assert self.columns is not None
        mask = self.rows.column_mask(self.columns)
        shape: list[Size] = [self.rows.rows] + [1] * (len(self.layout.axes) - 2)
        shape[self.layout.stored_column] = self.columns.max_length
        return mask.view(shape)


def read_size(size: Tensor) -> Size:
    """A size that is held as data. While tracing, it is a new symbol."""
    value = size.item()
    internals.check(value >= 0)
    return value


def longest(offsets: Tensor) -> Size:
    if has_data(offsets):
        return int(np.diff(metadata.host_offsets(offsets)).max(initial=0))
    return read_size(torch.nn.functional.pad(offsets.diff(), (1, 0)).max())


def on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Moves a small tensor that was planned on the host, without waiting for the device."""
    return owned.send(tensor, device) if has_data(tensor) and not tensor.requires_grad else tensor.to(device)
