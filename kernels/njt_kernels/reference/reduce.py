"""Reductions as scatters."""

import torch
from torch import Tensor

from njt_kernels.elements import identity
from njt_kernels.ops.offsets import cached_row_index


def _accumulator(values: Tensor, op: str) -> torch.dtype:
    """Scatters take one row after another, so only doubles keep a long sum as accurate as torch's."""
    if op in ("amax", "amin") or not (values.is_floating_point() or values.is_complex()):
        return values.dtype
    return torch.promote_types(values.dtype, torch.float32 if values.is_mps else torch.float64)


def segment_reduce(values: Tensor, offsets: Tensor, op: str) -> Tensor:
    if values.dtype == torch.bool:
        return segment_reduce(values.byte(), offsets, op) != 0
    if op == "prod" and values.is_complex() and not values.is_cpu:
        # GPUs have no scatter that multiplies complex numbers.
        return segment_reduce(values.cpu(), offsets.cpu(), op).to(values.device)
    source = values.to(_accumulator(values, op))
    out = source.new_full((offsets.shape[0] - 1, *values.shape[1:]), identity(op, source.dtype))
    column = (-1, *[1] * (values.dim() - 1))
    index = cached_row_index(offsets, values.shape[0])[0].long().view(column).expand(values.shape)
    out.scatter_reduce_(0, index, source, "sum" if op == "mean" else op)
    if op == "mean":
        out /= offsets.diff().view(column)
    return out.to(values.dtype)


def segment_repeat(dense: Tensor, offsets: Tensor, rows: int) -> Tensor:
    return dense.index_select(0, cached_row_index(offsets, rows)[0]).contiguous()
