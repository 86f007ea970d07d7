"""Launches attention: tiles of packed rows, so that short sequences share a tile."""

from typing import Any

import torch
from torch import Tensor

from njt_kernels.attention_terms import Terms, bias_steps, new_outputs, unit_stride
from njt_kernels.triton import attention_configs as configs
from njt_kernels.triton import attention_kernels as kernels
from njt_kernels.triton import attention_routes as routes
from njt_kernels.triton.attention_spans import key_spans, query_spans
from njt_kernels.triton.launch import launch

_MAX_ROWS = 2**31 - 1024


def attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    if not _covers(q, v):
        return NotImplemented
    terms = Terms(*rest)
    q, k, v = _addressable(q), _addressable(k), _addressable(v)
    if not q.shape[0] or not k.shape[0]:
        return tuple(result.zero_() for result in new_outputs(q, v))
    if routes.suits_flash(terms, q, k, v):
        return routes.flash(q, k, v, terms)
    out, logsumexp = new_outputs(q, v)
    _launch(kernels.forward, q, k, v, terms, (out, logsumexp))
    return out, logsumexp


def attention_backward(
    grad: Tensor, out: Tensor, logsumexp: Tensor, bias_grad: bool, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    terms = Terms(*rest)
    # Atomic adds, in no fixed order, gather the gradient of a bias, and flash's of the queries.
    deterministic = torch.are_deterministic_algorithms_enabled()
    if not _covers(q, v) or (bias_grad and deterministic):
        return NotImplemented
    grad, out, q, k, v = map(_addressable, (grad, out, q, k, v))
    logsumexp = logsumexp.contiguous()
    learned = terms.bias if bias_grad else None
    d_bias = None if learned is None else learned.new_zeros(learned.shape, dtype=torch.float32)
    if not q.shape[0] or not k.shape[0]:
        grads = tuple(x.new_zeros(x.shape) for x in (q, k, v))
    elif not deterministic and routes.suits_flash(terms, q, k, v, grad, out):
        grads = routes.flash_backward(grad, out, logsumexp, q, k, v, terms)
    else:
        grads = _backward(grad, out, logsumexp, d_bias, q, k, v, terms)
    return *grads, q.new_empty(0) if learned is None or d_bias is None else d_bias.to(learned.dtype)


def _backward(
    grad: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    d_bias: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    terms: Terms,
) -> tuple[Tensor, ...]:
    dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    deltas = torch.empty_like(logsumexp)
    mends = deltas if terms.bias is None else torch.empty_like(deltas)
    shared = _operand(grad), logsumexp, deltas, mends
    buffers = *shared, _operand(out), dq, _bias(d_bias, terms.bias_layout, False)
    _launch(kernels.backward_queries, q, k, v, terms, buffers, d_bias is not None)
    _launch(kernels.backward_keys, q, k, v, terms, (*shared, dk, dv))
    return dq, dk, dv


def _covers(q: Tensor, v: Tensor) -> bool:
    (q_rows, heads, width), (k_rows, _, v_width) = q.shape, v.shape
    fits = 0 < width <= configs.MAX_WIDTH and 0 < v_width <= configs.MAX_WIDTH and heads > 0
    return fits and q.dtype != torch.float64 and max(q_rows, k_rows) < _MAX_ROWS


def _launch(
    run: Any, q: Tensor, k: Tensor, v: Tensor, terms: Terms, buffers: tuple[Any, ...], bias_grad: bool = False
) -> None:
    (q_rows, heads, width), (k_rows, k_heads, v_width) = q.shape, v.shape
    owns_keys = run is kernels.backward_keys
    rows, other_rows = (k_rows, q_rows) if owns_keys else (q_rows, k_rows)
    bias, batch = terms.bias, terms.q_offsets.shape[0] - 1
    variant = configs.Variant(
        own_heads=k_heads if owns_keys else heads,
        group=heads // k_heads,
        width=width,
        v_width=v_width,
        owns_keys=owns_keys,
        bias=bias is not None,
        float_bias=bias is not None and bias.dtype != torch.bool,
        bias_per_key=bias is not None and terms.bias_layout == "key" and bias_steps(bias, "key").query == 0,
        bias_grad=bias_grad,
        dropout=terms.dropout > 0,
        precision=configs.precision(q.dtype, q.device),
    )
    tiling = configs.tiling(run.__name__, variant, q.itemsize, q.device)
    # In decoding, a full tile of queries would leave one program to walk the keys of many sequences.
    step = min(max(tiling.own * 4 * rows // other_rows, rows // batch, 1), tiling.own)
    spans = (key_spans if owns_keys else query_spans)(terms, q_rows, k_rows)
    dropout = (terms.seed, _disguised(terms.threshold), terms.boost) if terms.dropout else ()
    inputs = (
        _operand(q),
        _operand(k),
        _operand(v),
        terms.scale,
        _bias(bias, terms.bias_layout, owns_keys),
        dropout,
    )
    launch(
        kernels.attention_kernel,
        -(-rows // step) * variant.own_heads,
        spans,
        rows,
        step,
        q_rows,
        inputs,
        buffers,
        run,
        *configs.constants(variant, tiling),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


def _addressable(values: Tensor) -> Tensor:
    """Offsets within a tile have 32 bits."""
    return (
        unit_stride(values)
        if values.stride(0) < 2**23
        else values.clone(memory_format=torch.contiguous_format)
    )


def _operand(values: Tensor) -> tuple[Tensor, int, int]:
    row_stride, head_stride, _ = values.stride()
    return values, row_stride, head_stride


def _bias(bias: Tensor | None, layout: str, owns_keys: bool) -> tuple[Any, ...]:
    if bias is None:
        return ()
    sequence, own_start, other_start, head, own, other = map(_disguised, bias_steps(bias, layout))
    if owns_keys:
        own_start, other_start, own, other = other_start, own_start, other, own
    return bias, sequence, own_start, other_start, head, own, other


def _disguised(number: int) -> int:
    """Never 1 or a multiple of 16. Triton recompiles for those, and `do_not_specialize` skips tuples."""
    return 2 * number + 3
