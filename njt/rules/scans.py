"""Softmax and cumulative sums, which have kernels for the ragged dim."""

import math
from typing import Any

import torch
from torch import Tensor

from njt import internals
from njt.boundary import like, rows_of, unwrap, wrap
from njt.cropping import fill_absent, zero_absent
from njt.internals import Op
from njt.routing import rule
from njt.rules.independent import along_dims
from njt.sizes import wrap_dim
from njt.tensor import JaggedTensor
from njt_kernels.ops.scan import segment_cumsum
from njt_kernels.ops.softmax import segment_softmax

aten = torch.ops.aten


class _SoftmaxOverColumns(torch.autograd.Function):
    """Keeps no masked copy of the scores for the backward pass."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, mask: Tensor, dim: int) -> Tensor:
        # On the CPU these two passes take less time than one of `where`.
        result = zero_absent(values, mask).add_(torch.where(mask, 0.0, -math.inf)).softmax(dim)
        ctx.save_for_backward(result, mask)
        ctx.dim = dim
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        result, mask = ctx.saved_tensors
        gradient = zero_absent(gradient, mask)
        return internals.softmax_backward(gradient, result, ctx.dim, result.dtype), None, None


@rule("softmax.int log_softmax.int")
def softmax(op: Op, x: Any, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    layout, rows, _ = frame = x._frame
    dim, log = wrap_dim(dim, layout.ndim), op is aten.log_softmax.int
    if layout.dims[dim] == "s" and not log:
        values = unwrap(x).to(dtype or x.dtype)
        return wrap(_SoftmaxOverColumns.apply(values, frame.column_mask(), layout.value_dim(dim)), frame)
    if layout.dims[dim] == "s":
        return like(x, op(fill_absent(unwrap(x), frame, -math.inf), layout.value_dim(dim), dtype))
    if layout.dims[dim] == "d":
        return like(x, op(rows_of(x), layout.value_dim(dim), dtype))
    x = x if dtype is None else x.to(dtype)
    if layout.dims[dim] == "t":
        return like(x, segment_softmax(rows_of(x), rows.offsets, log))
    shifted = x - x.detach().amax(dim, keepdim=True)
    logs = shifted - shifted.logsumexp(dim, keepdim=True)
    return logs if log else logs.exp()


@rule("_softmax _log_softmax")
def internal_softmax(op: Op, x: JaggedTensor, dim: int, half_to_float: bool) -> Tensor:
    public = getattr(aten, internals.op_names(op)[0].removeprefix("_")).int
    return softmax(public, x, dim, torch.float32 if half_to_float else None)


@rule("_safe_softmax")
def safe_softmax(op: Op, x: JaggedTensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    hidden = (x == -math.inf).all(dim, keepdim=True)
    return torch.where(hidden, 0, torch.where(hidden, 0, x).softmax(dim, dtype))


@rule("cumsum")
def cumsum(op: Op, x: JaggedTensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    layout, rows, _ = x._frame
    axes = layout.dims[wrap_dim(dim, layout.ndim)]
    if axes == "s":
        return like(x, op(rows_of(x), layout.value_dim(dim), dtype=dtype))
    if axes != "t":
        return along_dims(op, x, dim, dtype=dtype)
    dtype = dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)
    return like(x, segment_cumsum(rows_of(x).to(dtype), rows.offsets))
