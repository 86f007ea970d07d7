"""Attention in float32 on the CPU, with no call into torch for each sequence."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from njt_kernels import metadata
from njt_kernels.attention_terms import BiasSteps, Terms, bias_steps, unit_stride
from njt_kernels.numba import attention_loops as loops
from njt_kernels.numba.emitter import LANES
from njt_kernels.numba.routines import address_of, have_addresses
from njt_kernels.numba.runtime import empty
from njt_kernels.reference.attention import is_precise

KEYS_IN_TILE = 8 * LANES
# What starting a task and moving a row cost, counted in scores.
_TASK_COST = 200
_ROW_COST = 16
_BIAS_KINDS = {None: loops.NO_BIAS, torch.bool: loops.BOOLEAN_BIAS, torch.float32: loops.FLOAT_BIAS}


def attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    terms, dtype = Terms(*rest), q.dtype
    if not _covers(q, k, v, terms):
        return NotImplemented
    rows, heads, width = q.shape
    q, k, v = (unit_stride(x.float()) for x in (q, k, v))
    out, logsumexp = empty((rows, heads, v.shape[2]), torch.float32), q.new_empty(heads, rows)
    plan = terms.cached(("forward plan", heads), lambda: _plan(terms, heads, split_queries=True))
    cost = int(plan[2, -1])
    loops.forward(cost, cost * width // 4, plan, _job(q, k, v, out, logsumexp, terms))
    return out.to(dtype), logsumexp


def attention_backward(
    grad: Tensor, out: Tensor, logsumexp: Tensor, bias_grad: bool, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    terms, dtype = Terms(*rest), q.dtype
    covered = _covers(q, k, v, terms) and have_addresses(grad, out, logsumexp)
    if not (covered and is_precise(logsumexp, terms)):
        return NotImplemented
    grad, out, q, k, v = (unit_stride(x.float()) for x in (grad, out, q, k, v))
    logsumexp = logsumexp.contiguous()
    grads = [empty(x.shape, torch.float32) for x in (q, k, v)]
    _, k_heads, width = k.shape
    plan = terms.cached(("backward plan", k_heads), lambda: _plan(terms, k_heads, split_queries=False))
    cost, longest = int(plan[2, -1]), int(np.diff(plan[1]).max(initial=0))
    job = _job(q, k, v, out, logsumexp, terms)
    count, work, d_bias = cost, cost * width * job.group, q.new_empty(0, dtype=dtype)
    if bias_grad and terms.bias is not None:
        d_bias = q.new_zeros(terms.bias.shape)
        job = job._replace(d_bias=address_of(d_bias), d_bias_steps=bias_steps(d_bias, terms.bias_layout))
        # Where the heads share the bias too, one thread must do them all.
        count, work = k_heads, work if job.d_bias_steps.head else 0
    loops.backward(count, work, plan, job, longest, *map(_operand, (grad, *grads)))
    return *(x.to(dtype) for x in grads), d_bias


def _covers(q: Tensor, k: Tensor, v: Tensor, terms: Terms) -> bool:
    known_bias = terms.bias is None or terms.bias.dtype in _BIAS_KINDS
    has_work = q.numel() > 0 and v.numel() > 0
    return known_bias and has_work and q.dtype != torch.float64 and have_addresses(q, k, v, terms.bias)


def _plan(terms: Terms, heads: int, split_queries: bool) -> np.ndarray:
    """Three rows: both offsets, and the cost of the sequences so far, each a whole number of equal tasks."""
    plan = np.zeros((3, terms.q_offsets.shape[0]), np.int64)
    plan[0], plan[1] = metadata.host_offsets(terms.q_offsets), metadata.host_offsets(terms.k_offsets)
    queries, keys = np.diff(plan[:2])
    parts = -(-queries // loops.QUERIES) if split_queries else 1
    queries = queries // np.maximum(parts, 1)
    seen = np.minimum(keys, max(sum(terms.window), 0) + loops.QUERIES)
    each = queries * seen + _ROW_COST * (queries + keys) + _TASK_COST
    np.cumsum(each * parts * heads, out=plan[2, 1:])
    return plan


def _job(q: Tensor, k: Tensor, v: Tensor, out: Tensor, logsumexp: Tensor, terms: Terms) -> loops.Job:
    (rows, heads, width), (_, k_heads, v_width), bias = q.shape, v.shape, terms.bias
    left, right = terms.window
    return loops.Job(
        heads=heads,
        group=heads // k_heads,
        width=width,
        v_width=v_width,
        q_rows=rows,
        keys_in_tile=KEYS_IN_TILE,
        scale=terms.scale,
        left=left,
        right=right,
        align_end=terms.align_end,
        bias_kind=_BIAS_KINDS[None if bias is None else bias.dtype],
        bias=0 if bias is None else address_of(bias),
        bias_steps=bias_steps(bias, terms.bias_layout),
        d_bias=0,
        d_bias_steps=BiasSteps(),
        seed=int(terms.seed) if terms.dropout and terms.seed is not None else 0,
        threshold=terms.threshold,
        boost=terms.boost,
        logsumexp=address_of(logsumexp),
        q=_operand(q),
        k=_operand(k),
        v=_operand(v),
        out=_operand(out),
    )


def _operand(values: Tensor) -> loops.Operand:
    row_stride, head_stride, _ = values.stride()
    return address_of(values), row_stride, head_stride
