"""Padding and unpadding, each in one pass over the output."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from njt_kernels import elements
from njt_kernels.elements import Scalar, as_bits, scalar_bits
from njt_kernels.triton import chunks, copy
from njt_kernels.triton.chunks import addresses, column, divide, locate

_ARITHMETIC = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64}


@triton.jit(do_not_specialize=["row_stride", "rows", "count", "length", "fill"])
def _pad(
    out: tl.tensor,
    values: tl.tensor,
    row_stride: tl.int64,
    step: tl.tensor,
    offsets: tl.tensor,
    rows: tl.int64,
    count: tl.int64,
    length: tl.int32,
    fill: tl.int64,
    per_row: tl.tensor,
    LEFT: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, lane = tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
    first_slot, slots_ahead, chunk = divide(first, lane, per_row)
    first_sequence, ahead, slot = divide(first_slot, slots_ahead, length)
    sequence = first_sequence + ahead
    live = sequence < count
    start = tl.load(offsets + sequence, mask=live, other=0)
    end = tl.load(offsets + sequence + 1, mask=live, other=0)
    row = start + slot
    if LEFT:
        row -= tl.maximum(length - (end - start), 0)
    real = (row >= tl.maximum(start, 0)) & (row < tl.minimum(end, rows))
    sources = addresses(values, row * row_stride, chunk, step, VECTOR)
    found = tl.load(sources, mask=column(real, VECTOR), other=fill.to(out.dtype.element_ty))
    tl.store(addresses(out, first + lane, lane * 0, None, VECTOR), found, mask=column(live, VECTOR))


@triton.jit(
    do_not_specialize=[
        "batch_stride",
        "slot_stride",
        "run_stride",
        "row_stride",
        "rows",
        "count",
        "length",
        "fill",
    ]
)
def _unpad(
    out: tl.tensor,
    dense: tl.tensor,
    batch_stride: tl.int64,
    slot_stride: tl.int64,
    run_stride: tl.int64,
    dense_step: tl.tensor,
    values: tl.tensor,
    row_stride: tl.int64,
    step: tl.tensor,
    offsets: tl.tensor,
    rows: tl.int64,
    count: tl.tensor,
    length: tl.int64,
    fill: tl.int64,
    per_row: tl.tensor,
    per_run: tl.tensor,
    OP: tl.constexpr,
    LEFT: tl.constexpr,
    VECTOR: tl.constexpr,
    PROBES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, chunk, sequence, position = locate(offsets, count, per_row, PROBES, BLOCK)
    live = row < rows
    slot = position
    if LEFT:
        slot += tl.maximum(length - (tl.load(offsets + sequence + 1) - (row - position)), 0)
    start, within = sequence * batch_stride + slot * slot_stride, chunk
    if per_run is not None:
        start += (chunk // per_run).to(tl.int64) * run_stride
        within = chunk % per_run
    present = live & (slot >= 0) & (slot < length)
    sources = addresses(dense, start, within, dense_step, VECTOR)
    if values is None:
        result = tl.load(sources, mask=column(present, VECTOR), other=fill.to(out.dtype.element_ty))
    else:
        found = tl.load(sources, mask=column(present, VECTOR), other=0)
        own = tl.load(addresses(values, row * row_stride, chunk, step, VECTOR), mask=column(live, VECTOR))
        result = own + found if OP == "add" else own * found
    tl.store(addresses(out, row * per_row, chunk, None, VECTOR), result, mask=column(live, VECTOR))


def pad(values: Tensor, offsets: Tensor, max_length: int, value: Scalar, left: bool) -> Tensor:
    values, width, step = chunks.as_rows(values)
    if values.itemsize > 8 or max(width, max_length) > chunks.LONGEST:
        return NotImplemented
    count, vector = offsets.shape[0] - 1, chunks.vector_length(width, values.itemsize)
    out = values.new_empty((count, max_length, *values.shape[1:]))
    source = as_bits(values), *chunks.strides(vector, step, values.stride(0))
    sizes = values.shape[0], count, max_length, scalar_bits(value, values.dtype), width // vector
    chunks.launch_over(_pad, out.numel() // vector, as_bits(out), *source, offsets, *sizes, left, vector)
    return out


def unpad(dense: Tensor, offsets: Tensor, rows: int, fill: Scalar, left: bool) -> Tensor:
    if dense.itemsize > 8:
        return NotImplemented
    out = _gather(as_bits(dense), offsets, rows, scalar_bits(fill, dense.dtype), left)
    return out if out is NotImplemented else out.view(dense.dtype)


def combine(values: Tensor, offsets: Tensor, dense: Tensor, op: str) -> Tensor:
    if values.dtype not in _ARITHMETIC:
        return NotImplemented
    return _gather(dense, offsets, values.shape[0], 0, False, values, op)


def position_sum(values: Tensor, offsets: Tensor, length: int) -> Tensor:
    return copy.add_segments(values, None, offsets, length)


def _gather(
    dense: Tensor,
    offsets: Tensor,
    rows: int,
    fill: Scalar,
    left: bool,
    values: Tensor | None = None,
    op: str | None = None,
) -> Tensor:
    layout, count = elements.row_layout(dense, 2), offsets.shape[0] - 1
    if layout is None or layout.runs * layout.run_length > chunks.LONGEST:
        return NotImplemented
    out = dense.new_empty((rows, *dense.shape[2:]))
    vector = chunks.vector_length(layout.run_length, dense.itemsize)
    batch_stride = dense.stride(0) if dense.shape[0] > 1 else 0
    padded = chunks.strides(vector, layout.element_stride, batch_stride, dense.stride(1), layout.run_stride)
    packed: tuple[Any, ...] = None, 0, None
    if values is not None:
        values, _, step = chunks.as_rows(values)
        packed = values, *chunks.strides(vector, step, values.stride(0))
    per_run = layout.run_length // vector
    sizes = rows, count, dense.shape[1], fill, layout.runs * per_run, per_run if layout.runs > 1 else None
    arguments = out, dense, *padded, *packed, offsets, *sizes, op, left, vector, chunks.PROBES
    chunks.launch_over(_unpad, out.numel() // vector if count else 0, *arguments)
    return out
