"""Copies of ranges of rows, and their sums."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from njt_kernels import elements, entries, metadata
from njt_kernels.elements import as_bits
from njt_kernels.triton import chunks
from njt_kernels.triton.chunks import addresses, column, locate

_ATOMIC = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64}


@triton.jit(do_not_specialize=["row_stride", "rows", "count", "limit"])
def _move(
    out: tl.tensor,
    values: tl.tensor,
    row_stride: tl.int64,
    step: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    rows: tl.int64,
    count: tl.tensor,
    limit: tl.int64,
    per_row: tl.tensor,
    SCATTER: tl.constexpr,
    VECTOR: tl.constexpr,
    PROBES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Pairs each of `rows` packed rows with its row in a range, among `limit`."""
    row, chunk, segment, ranged = locate(offsets, count, per_row, PROBES, BLOCK)
    if starts is not None:
        ranged += tl.load(starts + segment)
    live = (row < rows) & (ranged >= 0) & (ranged < limit)
    source, target = (row, ranged) if SCATTER else (ranged, row)
    found = tl.load(addresses(values, source * row_stride, chunk, step, VECTOR), mask=column(live, VECTOR))
    targets = addresses(out, target * per_row, chunk, None, VECTOR)
    if SCATTER:
        tl.atomic_add(targets, found.to(out.dtype.element_ty), mask=column(live, VECTOR), sem="relaxed")
    else:
        tl.store(targets, found, mask=column(live, VECTOR))
    if starts is not None:
        tl.device_assert(live | (row >= rows), "a segment's range of rows is out of bounds")


@triton.jit(do_not_specialize=["rows", "count", "limit"])
def _range_rows(
    out: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    rows: tl.int64,
    count: tl.tensor,
    limit: tl.int64,
    PROBES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, _, segment, position = locate(offsets, count, 1, PROBES, BLOCK)
    ranged = tl.load(starts + segment) + position
    inside = (ranged >= 0) & (ranged < limit)
    tl.store(out + row, tl.where(inside, ranged, 0), mask=row < rows)
    tl.device_assert(inside | (row >= rows), "a segment's range of rows is out of bounds")


def range_rows(starts: Tensor, offsets: Tensor, rows: int, limit: int) -> Tensor:
    out, count = offsets.new_empty(rows), offsets.shape[0] - 1
    arguments = out, _dense_starts("range_rows", starts, offsets, limit), offsets, rows, count, limit
    chunks.launch_over(_range_rows, rows if count else 0, *arguments, chunks.PROBES)
    return out


def segment_copy(values: Tensor, starts: Tensor, offsets: Tensor, rows: int) -> Tensor:
    if values.itemsize > 8 or values.shape[1:].numel() > chunks.LONGEST:
        return NotImplemented
    out = values.new_empty((rows, *values.shape[1:]))
    _launch(as_bits(out), as_bits(values), starts, offsets, scatter=False)
    return out


def segment_scatter(values: Tensor, starts: Tensor, offsets: Tensor, rows: int) -> Tensor:
    return add_segments(values, starts, offsets, rows)


def add_segments(values: Tensor, starts: Tensor | None, offsets: Tensor, rows: int) -> Tensor:
    """`segment_scatter`. With no `starts`, every segment starts at row 0 and is cut off at `rows`."""
    if values.dtype not in _ATOMIC or values.shape[1:].numel() > chunks.LONGEST:
        return NotImplemented
    # Ranges may overlap in any way, and only the reference's index_add_ sorts them into a fixed order.
    if torch.are_deterministic_algorithms_enabled():
        return NotImplemented
    sums = values.new_zeros((rows, *values.shape[1:]), dtype=elements.accumulator(values.dtype))
    _launch(sums, values, starts, offsets, scatter=True)
    return sums.to(values.dtype)


def _launch(out: Tensor, values: Tensor, starts: Tensor | None, offsets: Tensor, scatter: bool) -> None:
    packed, ranged = (values, out) if scatter else (out, values)
    count, limit = offsets.shape[0] - 1, ranged.shape[0]
    if starts is not None:
        starts = _dense_starts("segment_scatter" if scatter else "segment_copy", starts, offsets, limit)
    values, width, step = chunks.as_rows(values)
    vector = chunks.vector_length(width, out.itemsize)
    source = values, *chunks.strides(vector, step, values.stride(0))
    sizes = packed.shape[0], count, limit, width // vector
    arguments = out, *source, starts, offsets, *sizes, scatter, vector, chunks.PROBES
    chunks.launch_over(_move, packed.numel() // vector if count else 0, *arguments)


def _dense_starts(op: str, starts: Tensor, offsets: Tensor, limit: int) -> Tensor:
    if starts.is_cpu:  # The interpreter skips device-side assertions.
        entries.check_ranges(op, starts.numpy(), metadata.host_offsets(offsets), limit)
    return starts.long().contiguous()
