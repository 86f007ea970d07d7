"""One row from each segment, and its adjoint."""

from typing import Any

import torch
from torch import Tensor

from njt_kernels import internals
from njt_kernels.checks import check_offsets, check_segments
from njt_kernels.library import gradient, primitive

REDUCTIONS = ("sum", "mean", "amax", "amin", "prod")


def _check_reduce(values: Tensor, offsets: Tensor, op: str) -> None:
    check_segments("segment_reduce", values, offsets)
    if op not in REDUCTIONS:
        raise ValueError(f"segment_reduce: op must be one of {', '.join(REDUCTIONS)}, got {op!r}")
    if values.is_floating_point():
        return
    if op in ("amax", "amin"):
        defined = not values.is_complex()
    else:
        defined = values.is_complex() or (op != "mean" and values.dtype != torch.bool)
    if not defined:
        raise TypeError(f"segment_reduce: {op} is not defined for {values.dtype}; convert the values first")


@primitive("(Tensor values, Tensor offsets, str op) -> Tensor", check=_check_reduce)
def segment_reduce(values: Tensor, offsets: Tensor, op: str) -> Tensor:
    """`values (N, ...)` to `(B, ...)` of the same dtype: row b is `torch.<op>` of segment b, over dim 0.

    `op` is "sum", "mean", "amax", "amin" or "prod". An empty segment gives its identity, or NaN for "mean".
    """
    return values.new_empty((offsets.shape[0] - 1, *values.shape[1:]))


def _check_repeat(dense: Tensor, offsets: Tensor, rows: int) -> None:
    if dense.dim() == 0:
        raise ValueError("segment_repeat: dense must have one row for each sequence, got a scalar")
    check_offsets("segment_repeat", offsets, rows, dense.device)
    message = "segment_repeat: dense must have one row for each sequence"
    internals.require(dense.shape[0] == offsets.shape[0] - 1, message)


@primitive("(Tensor dense, Tensor offsets, SymInt rows) -> Tensor", check=_check_repeat)
def segment_repeat(dense: Tensor, offsets: Tensor, rows: int) -> Tensor:
    """`dense (B, ...)` to `(rows, ...)`: every row of segment b is `dense[b]`."""
    return dense.new_empty((rows, *dense.shape[1:]))


def spread_sum(values: Tensor, offsets: Tensor) -> Tensor:
    """Each row replaced by the sum of its segment."""
    return segment_repeat(segment_reduce(values, offsets, "sum"), offsets, values.shape[0])


def _lengths_like(dense: Tensor, offsets: Tensor) -> Tensor:
    return (offsets[1:] - offsets[:-1])[(..., *[None] * (dense.dim() - 1))]


def _share(grad: Tensor, among: Tensor) -> Tensor:
    """`grad / among`, for counts that a 16-bit float cannot hold."""
    return (grad.to(torch.promote_types(grad.dtype, torch.float32)) / among).to(grad.dtype)


def _product_of_others(values: Tensor, offsets: Tensor) -> Tensor:
    """For each element, the product of the rest of its segment, with a first derivative right at zeros."""
    is_zero = values == 0
    nonzero = values.masked_fill(is_zero, 1)
    product = segment_repeat(segment_reduce(nonzero, offsets, "prod"), offsets, values.shape[0])
    other_zeros = spread_sum(is_zero.long(), offsets) - is_zero.long()
    # All zero, but they carry the derivative to a lone other zero.
    zeros = values.masked_fill(~is_zero, 0)
    lone_zero = (spread_sum(zeros, offsets) - zeros).masked_fill(other_zeros > 1, 0)
    return product / nonzero * lone_zero.masked_fill(other_zeros == 0, 1)


def _save_reduce(ctx: Any, inputs: tuple[Tensor, Tensor, str], output: Tensor) -> None:
    values, offsets, ctx.op = inputs
    ctx.rows = values.shape[0]
    needed = {"prod": [values], "amax": [values, output], "amin": [values, output]}
    ctx.save_for_backward(offsets, *needed.get(ctx.op, []))


def _reduce_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    offsets, *saved = ctx.saved_tensors
    weights = None
    if ctx.op == "mean":
        grad = _share(grad, _lengths_like(grad, offsets).clamp(min=1))
    elif ctx.op == "prod":
        weights = _product_of_others(saved[0], offsets).conj()
    elif ctx.op != "sum":
        values, output = saved
        weights = values == segment_repeat(output.detach(), offsets, ctx.rows)
        ties = segment_reduce(weights.int(), offsets, "sum")
        grad = _share(grad, ties + (_lengths_like(grad, offsets) == 0))
    repeated = segment_repeat(grad, offsets, ctx.rows)
    return repeated if weights is None else repeated * weights, None, None


def _save_repeat(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _repeat_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return segment_reduce(grad, *ctx.saved_tensors, "sum"), None, None


gradient(segment_reduce, _reduce_backward, save=_save_reduce)
gradient(segment_repeat, _repeat_backward, save=_save_repeat)
