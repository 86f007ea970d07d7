"""Padding and unpadding as gathers."""

import torch
from torch import Tensor

from njt_kernels import elements
from njt_kernels.elements import Scalar, as_bits, scalar_bits
from njt_kernels.ops.offsets import cached_row_index


def pad(values: Tensor, offsets: Tensor, max_length: int, value: Scalar, left: bool) -> Tensor:
    bits, row_shape = as_bits(values), values.shape[1:]
    source, real = padded_sources(offsets, max_length, left)
    table = torch.cat([bits, bits.new_full((1, *row_shape), scalar_bits(value, values.dtype))]).contiguous()
    rows = table.index_select(0, torch.where(real, source, values.shape[0]).flatten())
    return rows.view(*real.shape, *row_shape).view(values.dtype)


def unpad(dense: Tensor, offsets: Tensor, rows: int, fill: Scalar, left: bool) -> Tensor:
    bits, length, filler = as_bits(dense), dense.shape[1], scalar_bits(fill, dense.dtype)
    if length == 0:
        return bits.new_full((rows, *dense.shape[2:]), filler).view(dense.dtype)
    sequence, position = cached_row_index(offsets, rows)
    slot = padded_slots(offsets, sequence, position, length, left)
    if bits.is_contiguous():
        result = bits.flatten(0, 1).index_select(0, sequence * length + slot)
    else:
        result = bits[sequence, slot].contiguous()
    beyond = position >= length
    if not dense.is_cpu or beyond.any():
        result.masked_fill_(over_rows(beyond, result.dim()), filler)
    return result.view(dense.dtype)


def combine(values: Tensor, offsets: Tensor, dense: Tensor, op: str) -> Tensor:
    rows = unpad(dense.expand(offsets.shape[0] - 1, *dense.shape[1:]), offsets, values.shape[0], 0, False)
    return rows.add_(values) if op == "add" else rows.mul_(values)


def position_sum(values: Tensor, offsets: Tensor, length: int) -> Tensor:
    position = cached_row_index(offsets, values.shape[0])[1]
    return sum_rows(values, position.clamp(max=length), length + 1)[:length].clone()


def sum_rows(values: Tensor, targets: Tensor, rows: int) -> Tensor:
    """`(rows, ...)` zeros, plus each row of `values` at its target."""
    sums = values.new_zeros((rows, *values.shape[1:]), dtype=elements.accumulator(values.dtype))
    return sums.index_add_(0, targets, values.to(sums.dtype)).to(values.dtype)


def padded_sources(offsets: Tensor, length: int, left: bool) -> tuple[Tensor, Tensor]:
    """For each slot of a `(B, length)` batch: the row that it holds, and whether it holds one."""
    lengths = (offsets[1:] - offsets[:-1]).unsqueeze(1)
    position = torch.arange(length, device=offsets.device)
    if left:
        position = position - (length - lengths).clamp(min=0)
    return offsets[:-1].unsqueeze(1) + position, (position >= 0) & (position < lengths)


def padded_slots(offsets: Tensor, sequence: Tensor, position: Tensor, length: int, left: bool) -> Tensor:
    """Each row's slot among its sequence's `length`; the last one for a row that has none."""
    if left:
        position = position + (length - (offsets[1:] - offsets[:-1])).clamp(min=0)[sequence]
    return position.clamp(0, length - 1)


def over_rows(mask: Tensor, dims: int) -> Tensor:
    """`mask`, shaped to broadcast over the trailing dims of a tensor of `dims` dims."""
    return mask.view(*mask.shape, *[1] * (dims - mask.dim()))
