"""Attention on small dense blocks: by torch's fused CPU kernel where it applies, or else spelled out."""

import math
from typing import Any

import torch
from torch import Tensor

from njt_kernels import internals
from njt_kernels.attention_terms import MIX, PRECISE_LOGSUMEXP, Terms, new_outputs, unit_stride
from njt_kernels.elements import accumulator
from njt_kernels.reference.attention_blocks import Block, blocks


def attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    terms = Terms(*rest)
    out, logsumexp = (tensor.zero_() for tensor in new_outputs(q, v))
    if logsumexp.numel() == 0:
        return out, logsumexp
    fused = _can_fuse(q, v, terms)
    forward = _fused_forward if fused else _plain_forward
    q, k, v = map(unit_stride, (q, k, v))
    with torch.autocast(q.device.type, enabled=False):
        for block in blocks(terms, q.shape[1], not fused or terms.bias is not None):
            queries, keys = block.queries, block.keys
            result, totals = forward(queries.take(q), keys.take(k), keys.take(v), block, terms)
            queries.add(out, result)
            queries.add(logsumexp.T[..., None], totals[..., None])
    return out, logsumexp


def attention_backward(
    grad: Tensor, out: Tensor, logsumexp: Tensor, bias_grad: bool, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    terms = Terms(*rest)
    learned = terms.bias if bias_grad and terms.bias is not None else q.new_empty(0)
    inputs = q, k, v, learned
    dq, dk, dv, d_bias = grads = [x.new_zeros(x.shape, dtype=accumulator(q.dtype)) for x in inputs]
    fused = _can_fuse(q, v, terms) and not bias_grad and is_precise(logsumexp, terms)
    grad, out, q, k, v = map(unit_stride, (grad, out, q, k, v))
    with torch.autocast(q.device.type, enabled=False):
        for block in blocks(terms, q.shape[1], not fused or terms.bias is not None) if out.numel() else ():
            queries, keys = block.queries, block.keys
            operands = queries.take(grad, 0), queries.take(q), keys.take(k), keys.take(v)
            if fused:
                totals = queries.take(logsumexp.T[..., None], math.inf)[..., 0]
                mask = _mask(block, terms, logsumexp.dtype)
                parts = internals.cpu_attention_backward(
                    *operands, queries.take(out), totals, 0.0, block.causal, attn_mask=mask, scale=terms.scale
                )
            else:
                parts = _plain_backward(*operands, block, terms)
            queries.add(dq, parts[0])
            keys.add(dk, parts[1])
            keys.add(dv, parts[2])
            if bias_grad:
                _add_bias(d_bias, parts[3], block, terms.bias_layout)
    return tuple(total.to(x.dtype) for total, x in zip(grads, inputs, strict=True))


def is_precise(logsumexp: Tensor, terms: Terms) -> bool:
    """Whether the weights can be recovered from the logsumexp."""
    return terms.bias is None or not (logsumexp.abs() > PRECISE_LOGSUMEXP).any()


def _can_fuse(q: Tensor, v: Tensor, terms: Terms) -> bool:
    # The kernel scales its own causal mask, which a scale of zero or less turns into NaN.
    return q.is_cpu and q.shape[2] == v.shape[2] > 0 and not terms.dropout and terms.scale > 0


def _fused_forward(q: Tensor, k: Tensor, v: Tensor, block: Block, terms: Terms) -> tuple[Tensor, Tensor]:
    mask = _mask(block, terms, accumulator(q.dtype))
    return internals.cpu_attention(q, k, v, 0.0, block.causal, attn_mask=mask, scale=terms.scale)


def _plain_forward(q: Tensor, k: Tensor, v: Tensor, block: Block, terms: Terms) -> tuple[Tensor, Tensor]:
    q, k, v = (_widen(x, q.shape[1]) for x in (q, k, v))
    weights, logsumexp = _softmax(q, k, block, terms)
    if terms.dropout:
        weights *= _dropout(block, terms, q)
    return weights @ v, logsumexp


def _plain_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, block: Block, terms: Terms
) -> tuple[Tensor, ...]:
    k_heads = k.shape[1]
    grad, q, k, v = (_widen(x, q.shape[1]) for x in (grad, q, k, v))
    weights, _ = _softmax(q, k, block, terms)
    kept = weights * _dropout(block, terms, q) if terms.dropout else weights
    d_scores = (grad @ v.mT).mul_(kept)
    d_scores.addcmul_(weights, d_scores.sum(-1, keepdim=True), value=-1)
    dk, dv = (x.unflatten(1, (k_heads, -1)).sum(2) for x in (d_scores.mT @ q, kept.mT @ grad))
    return (d_scores @ k).mul_(terms.scale), dk.mul_(terms.scale), dv, d_scores


def _widen(values: Tensor, heads: int) -> Tensor:
    values = values.to(accumulator(values.dtype))
    return values if values.shape[1] == heads else values.repeat_interleave(heads // values.shape[1], 1)


def _softmax(q: Tensor, k: Tensor, block: Block, terms: Terms) -> tuple[Tensor, Tensor]:
    scores = (q @ k.mT).mul_(terms.scale)
    mask = _mask(block, terms, scores.dtype)
    if mask is not None:
        scores += mask
    peak = scores.amax(-1, keepdim=True)
    blind = peak == -math.inf
    weights = scores.softmax(-1).masked_fill_(blind, 0)
    return weights, (peak - weights.amax(-1, keepdim=True).log()).masked_fill_(blind, 0)[..., 0]


def _mask(block: Block, terms: Terms, dtype: torch.dtype) -> Tensor | None:
    """What to add to the block's scores for the bias, the window and the padding."""
    queries, keys = block.queries, block.keys
    device = block.shifts.device
    mask = None
    shown = [] if keys.real is None else [keys.real[:, None, None, :]]
    if block.windowed:
        left, right = terms.window
        i, j = (torch.arange(x.positions.start, x.positions.stop, device=device) for x in (queries, keys))
        centre = i[:, None] + block.shifts[:, None, None, None]
        shown.append((j >= centre - left) & (j <= centre + right))
    if terms.bias is not None:
        bias = _take_bias(terms.bias, block, terms.bias_layout)
        if bias.dtype == torch.bool:
            shown.append(bias)
        else:
            mask = bias.to(dtype)
            shown += [] if queries.real is None else [queries.real[:, None, :, None]]
    for condition in shown:
        added = torch.zeros((), dtype=dtype, device=device) if mask is None else mask
        mask = torch.where(condition, added, -math.inf)
    return mask


def _crop(bias: Tensor, block: Block, layout: str) -> Tensor:
    """A view of the block's positions, in the dims that the bias indexes by position."""
    spans = {"dense": [block.queries, block.keys], "query": [block.keys], "key": [block.queries]}[layout]
    cuts = [slice(None) if size == 1 else x.positions for size, x in zip(bias.shape[2:], spans, strict=True)]
    return bias[:, :, *cuts]


def _take_bias(bias: Tensor, block: Block, layout: str) -> Tensor:
    bias = _crop(bias, block, layout)
    if layout == "dense":
        return bias if len(bias) == 1 else bias.index_select(0, block.sequences)
    return block.queries.take(bias) if layout == "query" else block.keys.take(bias).mT


def _add_bias(d_bias: Tensor, d_scores: Tensor, block: Block, layout: str) -> None:
    """The adjoint of `_take_bias`."""
    for span, dim in (block.queries, 3), (block.keys, 2):
        if span.real is not None:
            d_scores.masked_fill_(~span.real[:, None].unsqueeze(dim), 0)
    d_bias = _crop(d_bias, block, layout)
    if layout != "dense":
        span, d_scores = (block.queries, d_scores) if layout == "query" else (block.keys, d_scores.mT)
        shape = len(d_scores), d_bias.shape[1], d_scores.shape[2], d_bias.shape[2]
        span.add(d_bias, d_scores.sum_to_size(shape))
    elif len(d_bias) == 1:
        d_bias += d_scores.sum_to_size(d_bias.shape)
    else:
        d_bias.index_add_(0, block.sequences, d_scores.sum_to_size(len(d_scores), *d_bias.shape[1:]))


def _dropout(block: Block, terms: Terms, q: Tensor) -> Tensor:
    """What dropout multiplies each of the block's weights by."""
    assert terms.seed is not None
    heads = torch.arange(q.shape[1], dtype=torch.int32, device=q.device)
    rows = _mix(_mix((block.queries.rows ^ terms.seed).int())[:, None] + heads[:, None])
    columns = _mix((block.keys.rows + (terms.seed >> 32)).int())
    draws = _shift(_mix(rows[..., None] ^ columns[:, None, None]), 8)
    return (draws >= terms.threshold).to(q.dtype).mul_(terms.boost)


def _mix(x: Tensor) -> Tensor:
    for bits, factor in zip((16, 13), MIX, strict=True):
        x = _shift(x, bits).bitwise_xor_(x).mul_(factor - 2**32)
    return _shift(x, 16).bitwise_xor_(x)


def _shift(x: Tensor, bits: int) -> Tensor:
    """An unsigned right shift of int32, since torch has none for uint32."""
    return (x >> bits).bitwise_and_(2 ** (32 - bits) - 1)
