"""Copies of ranges as a gather, and a scatter, of single rows."""

from torch import Tensor

from njt_kernels import entries, internals, metadata
from njt_kernels.elements import as_bits
from njt_kernels.ops.offsets import cached_row_index
from njt_kernels.reference.padding import sum_rows


def range_rows(starts: Tensor, offsets: Tensor, rows: int, limit: int) -> Tensor:
    return _range_rows("range_rows", starts, offsets, rows, limit)


def segment_copy(values: Tensor, starts: Tensor, offsets: Tensor, rows: int) -> Tensor:
    sources = _range_rows("segment_copy", starts, offsets, rows, values.shape[0])
    return as_bits(values).index_select(0, sources).contiguous().view(values.dtype)


def segment_scatter(values: Tensor, starts: Tensor, offsets: Tensor, rows: int) -> Tensor:
    return sum_rows(values, _range_rows("segment_scatter", starts, offsets, values.shape[0], rows), rows)


def _range_rows(op: str, starts: Tensor, offsets: Tensor, rows: int, limit: int) -> Tensor:
    """The rows of all the ranges in turn, checked to lie below `limit`."""
    sequence, position = cached_row_index(offsets, rows)
    found = starts.long().index_select(0, sequence).add_(position)
    if starts.is_cpu:
        entries.check_ranges(op, starts.numpy(), metadata.host_offsets(offsets), limit)
        return found
    internals.assert_on_device(((found >= 0) & (found < limit)).all(), f"{op}: a range is out of bounds")
    return found.clamp_(0, limit - 1)
