"""Products over the pairs of rows that two batches' sequences make, as in attention written by hand.

Weights are `(N, H, S)`: for each query row, a place for each key of its sequence, and then places that may
hold anything. The three ops are one another's gradients.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from njt_kernels import checks
from njt_kernels.flops import count_flops
from njt_kernels.library import gradient, primitive

_SIGNATURE = "(Tensor a, Tensor b, Tensor q_offsets, Tensor k_offsets, SymInt size) -> Tensor"


def _check(op: str, a: Tensor, b: Tensor, q_offsets: Tensor, k_offsets: Tensor, size: int) -> None:
    if (a.dim(), b.dim()) != (3, 3):
        raise ValueError(f"{op}: the operands must be 3-D, got {tuple(a.shape)} and {tuple(b.shape)}")
    if a.dtype != b.dtype or a.dtype == torch.bool:
        raise TypeError(f"{op}: the operands must share a numeric dtype, got {a.dtype} and {b.dtype}")
    checks.check_size(op, "size", size)
    checks.check_equal(op, "heads", b.shape[1], a.shape[1])
    checks.check_equal(op, "offsets of keys", k_offsets.shape[0], q_offsets.shape[0])
    checks.check_offsets(op, q_offsets, a.shape[0], a.device)
    checks.check_offsets(op, k_offsets, size if op == "sum_over_queries" else b.shape[0], b.device)
    if a.device != b.device:
        raise ValueError(f"{op}: the operands must share a device, got {a.device} and {b.device}")
    if op == "pair_scores":
        checks.check_equal(op, "features", b.shape[2], a.shape[2])
    elif op == "sum_over_queries":
        checks.check_equal(op, "query rows", b.shape[0], a.shape[0])
    else:
        checks.check_equal(op, "query rows", size, a.shape[0])


@primitive(_SIGNATURE, check=functools.partial(_check, "pair_scores"))
def pair_scores(q: Tensor, k: Tensor, q_offsets: Tensor, k_offsets: Tensor, size: int) -> Tensor:
    """`q (N, H, D)` and `k (M, H, D)` to the weights `q @ k.mT`, of the first `size` keys of each."""
    return q.new_empty((*q.shape[:2], size))


@primitive(_SIGNATURE, check=functools.partial(_check, "sum_over_keys"))
def sum_over_keys(weights: Tensor, v: Tensor, q_offsets: Tensor, k_offsets: Tensor, size: int) -> Tensor:
    """Weights and `v (M, H, D)` to `weights @ v`, which has `size` = N rows."""
    return v.new_empty((size, *v.shape[1:]))


@primitive(_SIGNATURE, check=functools.partial(_check, "sum_over_queries"))
def sum_over_queries(weights: Tensor, x: Tensor, q_offsets: Tensor, k_offsets: Tensor, size: int) -> Tensor:
    """Weights and `x (N, H, D)` to `weights.mT @ x`, which has `size` = M rows."""
    return x.new_empty((size, *x.shape[1:]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])


def _scores_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (q, k, *offsets), (for_q, for_k, *_) = ctx.saved_tensors, ctx.needs_input_grad
    grad_q = sum_over_keys(grad, k.conj(), *offsets, q.shape[0]) if for_q else None
    grad_k = sum_over_queries(grad, q.conj(), *offsets, k.shape[0]) if for_k else None
    return grad_q, grad_k, None, None, None


def _over_keys_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (weights, v, *offsets), (for_weights, for_v, *_) = ctx.saved_tensors, ctx.needs_input_grad
    grad_weights = pair_scores(grad, v.conj(), *offsets, weights.shape[2]) if for_weights else None
    grad_v = sum_over_queries(weights.conj(), grad, *offsets, v.shape[0]) if for_v else None
    return grad_weights, grad_v, None, None, None


def _over_queries_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (weights, x, *offsets), (for_weights, for_x, *_) = ctx.saved_tensors, ctx.needs_input_grad
    grad_weights = pair_scores(x.conj(), grad, *offsets, weights.shape[2]) if for_weights else None
    grad_x = sum_over_keys(weights.conj(), grad, *offsets, x.shape[0]) if for_x else None
    return grad_weights, grad_x, None, None, None


def _flops(a: Sequence[int], b: Sequence[int], *_: Any, out_shape: Sequence[int], **__: Any) -> int:
    """A bound, which counts every place of the weights."""
    return 2 * a[0] * a[1] * a[2] * out_shape[2]


gradient(pair_scores, _scores_backward, save=_save)
gradient(sum_over_keys, _over_keys_backward, save=_save)
gradient(sum_over_queries, _over_queries_backward, save=_save)
count_flops([each.op.overloadpacket for each in (pair_scores, sum_over_keys, sum_over_queries)], _flops)
