"""The three steps of hand-written attention, with gradients that keep no padded or masked copy."""

import math
from typing import Any

import torch
from torch import Tensor

from njt import internals
from njt.cropping import zero_absent
from njt.structure import Ragged
from njt_kernels.ops.matmul import segment_matmul, segment_outer
from njt_kernels.ops.padding import pad, unpad


class _Product(torch.autograd.Function):
    """Scores from queries and keys, or else values mixed by weights. Each is the other's adjoint."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, rows: Ragged, columns: Ragged, scoring: bool) -> Tensor:
        ctx.save_for_backward(x, y)
        ctx.rest = rows, columns, scoring
        return _product(x, y, rows, columns, scoring)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, y), (rows, columns, scoring) = ctx.saved_tensors, ctx.rest
        for_x = for_y = None
        if ctx.needs_input_grad[0]:
            for_x = _product(gradient, y.conj(), rows, columns, not scoring)
        if ctx.needs_input_grad[1]:
            # Absent elements reach only the padding of this, which unpad drops.
            sums = segment_outer(*((gradient, x.conj()) if scoring else (x.conj(), gradient)), rows.offsets)
            for_y = unpad(sums.transpose(1, 2), columns.offsets, columns.rows)
        return for_x, for_y, None, None, None


def _product(x: Tensor, y: Tensor, rows: Ragged, columns: Ragged, scoring: bool) -> Tensor:
    matrices = pad(y, columns.offsets, columns.max_length).transpose(1, 2)
    if scoring:
        return segment_matmul(x, rows.offsets, matrices.mT)
    return segment_matmul(zero_absent(x, rows.column_mask(columns)[:, None]), rows.offsets, matrices)


def scores(q: Tensor, k: Tensor, queries: Ragged, keys: Ragged) -> Tensor:
    """`q (N, H, D)` and `k (M, H, D)` to `(N, H, S)`."""
    return _Product.apply(q, k, queries, keys, True)


def mixed(weights: Tensor, v: Tensor, queries: Ragged, keys: Ragged) -> Tensor:
    """`weights (N, H, S)` and `v (M, H, D)` to `(N, H, D)`."""
    return _Product.apply(weights, v, queries, keys, False)


class _Softmax(torch.autograd.Function):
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


def softmax_over_columns(values: Tensor, mask: Tensor, dim: int) -> Tensor:
    return _Softmax.apply(values, mask, dim)
