"""Copies of ranges of rows, and their sums."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from njt_kernels import elements, entries, metadata
from njt_kernels.elements import as_bits
from njt_kernels.triton import chunks
from njt_kernels.triton.chunks import addresses, locate

_ATOMIC = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64}


@triton.jit(do_not_specialize=["row_stride", "rows", "count", "limit"])
def _move(
    out: tl.tensor,
    values: tl.tensor,
    row_stride: tl.int64,
    step: Any,
    starts: Any,
    offsets: tl.tensor,
    rows: tl.int64,
    count: tl.tensor,
    limit: tl.int64,
    per_row: Any,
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
    found = tl.load(addresses(values, source * row_stride, chunk, step, VECTOR), mask=live[:, None])
    targets = addresses(out, target * per_row, chunk, None, VECTOR)
    if SCATTER:
        tl.atomic_add(targets, found.to(out.dtype.element_ty), mask=live[:, None], sem="relaxed")
    else:
        tl.store(targets, found, mask=live[:, None])
    if starts is not None:
        tl.device_assert(live | (row >= rows), "a segment's range of rows is out of bounds")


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
        if starts.is_cpu:  # The interpreter skips device-side assertions.
            op = "segment_scatter" if scatter else "segment_copy"
            entries.check_ranges(op, starts.numpy(), metadata.host_offsets(offsets), limit)
        starts = starts.long().contiguous()
    values, width, step = chunks.as_rows(values)
    vector = chunks.vector_length(width, out.itemsize)
    source = values, *chunks.strides(vector, step, values.stride(0))
    sizes = packed.shape[0], count, limit, width // vector
    arguments = out, *source, starts, offsets, *sizes, scatter, vector, chunks.PROBES
    chunks.launch_over(_move, packed.numel() // vector if count else 0, *arguments)
