"""Matrix products in which each segment has its own matrix. Each op is part of the other's gradient."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from njt_kernels import internals
from njt_kernels.checks import check_offsets
from njt_kernels.flops import count_flops
from njt_kernels.library import gradient, primitive


def _check_operands(op: str, x: Tensor, offsets: Tensor, other: Tensor, rank: int, expected: str) -> None:
    if x.dim() != 3 or other.dim() != rank:
        raise ValueError(
            f"{op}: expected x (N, H, K) and {expected}, got {tuple(x.shape)} and {tuple(other.shape)}"
        )
    if x.dtype != other.dtype or x.dtype == torch.bool:
        raise TypeError(f"{op}: the operands must share a numeric dtype, got {x.dtype} and {other.dtype}")
    if x.device != other.device:
        raise ValueError(f"{op}: the operands must share a device, got {x.device} and {other.device}")
    check_offsets(op, offsets, x.shape[0], x.device)


def _check_matmul(x: Tensor, offsets: Tensor, matrices: Tensor) -> None:
    _check_operands("segment_matmul", x, offsets, matrices, 4, "matrices (B, H, K, M)")
    for size, expected in zip(matrices.shape[:3], (offsets.shape[0] - 1, *x.shape[1:]), strict=True):
        message = "segment_matmul: x (N, H, K) in B sequences needs matrices (B, H, K, M)"
        internals.require(size == expected, message)


@primitive("(Tensor x, Tensor offsets, Tensor matrices) -> Tensor", check=_check_matmul)
def segment_matmul(x: Tensor, offsets: Tensor, matrices: Tensor) -> Tensor:
    """`x (N, H, K)` and `matrices (B, H, K, M)` to `(N, H, M)`.

    For row n of segment b, `out[n, h] = x[n, h] @ matrices[b, h]`.
    """
    return x.new_empty((*x.shape[:2], matrices.shape[3]))


def _check_outer(x: Tensor, y: Tensor, offsets: Tensor) -> None:
    _check_operands("segment_outer", x, offsets, y, 3, "y (N, H, M)")
    for size, expected in zip(y.shape[:2], x.shape[:2], strict=True):
        internals.require(size == expected, "segment_outer: x (N, H, K) needs y (N, H, M)")


@primitive("(Tensor x, Tensor y, Tensor offsets) -> Tensor", check=_check_outer)
def segment_outer(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    """`x (N, H, K)` and `y (N, H, M)` to `(B, H, K, M)`.

    For the rows of segment b, `out[b, h] = x[rows, h].T @ y[rows, h]`: zeros if there are none.
    """
    return x.new_empty((offsets.shape[0] - 1, *x.shape[1:], y.shape[2]))


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
    x, offsets, matrices = ctx.saved_tensors
    grad_x = segment_matmul(grad, offsets, matrices.mH) if ctx.needs_input_grad[0] else None
    if not ctx.needs_input_grad[2]:
        return grad_x, None, None
    # Transposed matrices get a transposed gradient, so that whatever made them reads it along its rows.
    if (matrices.stride(2) == 1) is True:
        return grad_x, None, segment_outer(grad, x.conj(), offsets).mT
    return grad_x, None, segment_outer(x.conj(), grad, offsets)


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    x, y, offsets = ctx.saved_tensors
    grad_x = segment_matmul(y.conj(), offsets, grad.mT) if ctx.needs_input_grad[0] else None
    grad_y = segment_matmul(x.conj(), offsets, grad) if ctx.needs_input_grad[1] else None
    return grad_x, grad_y, None


gradient(segment_matmul, _matmul_backward, save=_save)
gradient(segment_outer, _outer_backward, save=_save)


def _flops(x_shape: Sequence[int], *_: Any, out_shape: Sequence[int], **__: Any) -> int:
    return 2 * math.prod(x_shape) * out_shape[-1]


count_flops([torch.ops.njt.segment_matmul, torch.ops.njt.segment_outer], _flops)
