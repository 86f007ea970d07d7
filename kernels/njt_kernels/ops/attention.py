"""Attention within each sequence, and its gradient."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from njt_kernels import checks, internals, metadata
from njt_kernels.attention_terms import Terms, new_outputs
from njt_kernels.flops import count_flops
from njt_kernels.library import gradient, primitive

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_TERMS = (
    "Tensor q_offsets, Tensor k_offsets, SymInt max_q, SymInt max_k, Tensor? bias, str bias_layout, "
    "Tensor? seed, float scale, float dropout, int? left, int? right, bool align_end"
)
_BIAS_SHAPES = {
    "dense": "(B or 1, H or 1, at least max_q or 1, at least max_k or 1)",
    "query": "(query rows, H or 1, at least max_k or 1)",
    "key": "(key rows, H or 1, at least max_q or 1)",
}


def _require(holds: bool | torch.SymBool, rule: str, *tensors: Tensor) -> None:
    if holds is not True:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
        internals.require(holds, f"attention: {rule}, got {shapes}")


def _check(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> None:
    terms = Terms(*rest)
    _check_operands(q, k, v)
    _check_side("max_q", terms.q_offsets, terms.max_q, q)
    _check_side("max_k", terms.k_offsets, terms.max_k, k)
    same_batch = terms.q_offsets.shape[0] == terms.k_offsets.shape[0]
    _require(same_batch, "q and k need equally many offsets", terms.q_offsets, terms.k_offsets)
    if terms.bias is not None:
        _check_bias(terms.bias, q, k, terms)
    if not 0 <= terms.dropout <= 1:
        raise ValueError(f"attention: dropout must be between 0 and 1, got {terms.dropout}")
    seed = terms.seed
    has_seed = seed is not None and (seed.dim(), seed.dtype, seed.device) == (0, torch.int64, q.device)
    if terms.dropout and not has_seed:
        raise ValueError(f"attention: dropout needs a seed, a 0-d int64 tensor on {q.device}")


def _check_operands(q: Tensor, k: Tensor, v: Tensor) -> None:
    _require(q.dim() == k.dim() == v.dim() == 3, "q, k and v must be (rows, heads, width)", q, k, v)
    if not (q.dtype == k.dtype == v.dtype and q.dtype in _DTYPES):
        raise ValueError(
            f"attention: q, k and v must share a floating dtype, got {q.dtype}, {k.dtype} and {v.dtype}"
        )
    if not q.device == k.device == v.device:
        raise ValueError(f"attention: q, k and v are on {q.device}, {k.device} and {v.device}")
    (_, heads, width), (k_rows, k_heads, k_width), (v_rows, v_heads, _) = q.shape, k.shape, v.shape
    _require(width == k_width, "q and k must be equally wide", q, k)
    _require((k_rows == v_rows) & (k_heads == v_heads), "k and v need the same rows and heads", k, v)
    _require(k_heads > 0, "k needs at least one head", k)
    _require(heads % k_heads == 0, "the heads of q must be a multiple of those of k", q, k)


def _check_side(name: str, offsets: Tensor, bound: int, values: Tensor) -> None:
    checks.check_offsets("attention", offsets, values.shape[0], values.device)
    if checks.has_data(offsets):
        metadata.cached(offsets, ("no longer than", bound), lambda: _check_bound(name, offsets, bound))


def _check_bound(name: str, offsets: Tensor, bound: int) -> None:
    longest = metadata.known_longest(offsets)
    if longest is None:
        fits = (offsets.diff() <= bound).all()
        internals.assert_on_device(fits, f"attention: a sequence is longer than {name}")
    elif longest > bound:
        raise ValueError(f"attention: {name} is {bound}, but the longest sequence has {longest} rows")


def _check_bias(bias: Tensor, q: Tensor, k: Tensor, terms: Terms) -> None:
    layout = terms.bias_layout
    if layout not in _BIAS_SHAPES:
        raise ValueError(f"attention: bias_layout must be 'dense', 'query' or 'key', got {layout!r}")
    if bias.dtype != torch.bool and bias.dtype not in _DTYPES:
        raise ValueError(f"attention: the bias must be boolean or floating, got {bias.dtype}")
    if bias.device != q.device:
        raise ValueError(f"attention: the bias is on {bias.device} but q is on {q.device}")
    rule = f"a {layout} bias must be {_BIAS_SHAPES[layout]}"
    _require(bias.dim() == (4 if layout == "dense" else 3), rule, bias)
    first, heads, *lengths = bias.shape
    if layout == "dense":
        fits, bounds = (first == 1) | (first == terms.q_offsets.shape[0] - 1), [terms.max_q, terms.max_k]
    elif layout == "query":
        fits, bounds = first == q.shape[0], [terms.max_k]
    else:
        fits, bounds = first == k.shape[0], [terms.max_q]
    for length, bound in zip(lengths, bounds, strict=True):
        fits &= (length == 1) | (length >= bound)
    _require(fits & ((heads == 1) | (heads == q.shape[1])), rule, bias)


@primitive(f"(Tensor q, Tensor k, Tensor v, {_TERMS}) -> (Tensor, Tensor)", check=_check)
def attention(q: Tensor, k: Tensor, v: Tensor, *terms: Any) -> tuple[Tensor, Tensor]:
    """`softmax(scale * q @ k.T + bias) @ v` for each sequence and head, and the scores' logsumexp.

    q is `(Nq, H, D)`, k `(Nk, Hk, D)` and v `(Nk, Hk, Dv)`; each head of k serves `H / Hk` neighbouring
    heads of q. The result is `(Nq, H, Dv)`. The logsumexp is `(H, Nq)`, in float32 or float64, and has no
    gradient. Both are zero for a query that sees no key. No sequence may be longer than `max_q` or `max_k`.

    Query i sees key j when `-left <= j - (i + shift) <= right`, where None is no bound, and the shift is
    0 or, with `align_end`, the sequence's number of keys less its number of queries.

    A boolean bias shows the keys where it is True. Entries beyond a sequence's lengths have no effect.
    By `bias_layout`, it is one of these, where any dim but the rows may also be 1:

    - "dense": `(B, H, max_q or more, max_k or more)`
    - "query": `(Nq, H, max_k or more)`
    - "key": `(Nk, H, max_q or more)`

    Dropout is a function of `seed`, a 0-d int64 tensor, and is the same on every backend.
    """
    return new_outputs(q, v)


def _check_backward(
    grad: Tensor, out: Tensor, logsumexp: Tensor, bias_grad: bool, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> None:
    _check(q, k, v, *rest)
    rows, heads, _ = q.shape
    wide = torch.promote_types(q.dtype, torch.float32)
    result = (rows, heads, v.shape[2])
    for tensor, shape, dtype in (
        (grad, result, q.dtype),
        (out, result, q.dtype),
        (logsumexp, (heads, rows), wide),
    ):
        if (tensor.dim(), tensor.dtype, tensor.device) != (len(shape), dtype, q.device):
            raise ValueError(
                "attention: grad, out and logsumexp must be like the results of the forward pass"
            )
        for size, expected in zip(tensor.shape, shape, strict=True):
            _require(size == expected, "grad, out and logsumexp must have the results' shapes", tensor)
    bias = Terms(*rest).bias
    if bias_grad and (bias is None or bias.dtype == torch.bool):
        raise ValueError("attention: only a floating bias has a gradient")


@primitive(
    f"(Tensor grad, Tensor out, Tensor logsumexp, bool bias_grad, Tensor q, Tensor k, Tensor v, {_TERMS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    check=_check_backward,
)
def attention_backward(
    grad: Tensor, out: Tensor, logsumexp: Tensor, bias_grad: bool, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    """The gradients of q, k, v and the bias. The last is empty unless `bias_grad` asks for it."""
    bias = Terms(*rest).bias
    d_bias = bias.new_empty(bias.shape) if bias_grad and bias is not None else q.new_empty(0)
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), d_bias


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    terms = Terms(*inputs[3:])
    ctx.save_for_backward(*output, *inputs[:3], terms.q_offsets, terms.k_offsets, terms.bias, terms.seed)
    ctx.numbers = tuple(None if isinstance(term, Tensor) else term for term in terms)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    out, logsumexp, q, k, v, q_offsets, k_offsets, bias, seed = ctx.saved_tensors
    terms = Terms(*ctx.numbers)._replace(q_offsets=q_offsets, k_offsets=k_offsets, bias=bias, seed=seed)
    bias_grad = ctx.needs_input_grad[3 + Terms._fields.index("bias")]
    dq, dk, dv, d_bias = attention_backward(grad, out, logsumexp, bias_grad, q, k, v, *terms)
    return dq, dk, dv, *(d_bias if bias_grad and name == "bias" else None for name in Terms._fields)


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError(
        "attention has no second derivative: write it as softmax(q @ k.mT * scale) @ v to get one"
    )


def _scores(q: Tensor, terms: Terms) -> int:
    """Like torch's own count, this ignores the window. It is a bound where the host lacks the lengths."""
    sides = terms.q_offsets, terms.k_offsets
    queries, keys = (metadata.known_host_offsets(side) if checks.has_data(side) else None for side in sides)
    if queries is None or keys is None:
        return q.shape[0] * terms.max_k * q.shape[1]
    pairs = int(np.diff(queries) @ np.diff(keys))
    return pairs * q.shape[1]


def _flops(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **_: Any) -> int:
    return 2 * _scores(q, Terms(*rest)) * (q.shape[2] + v.shape[2])


def _backward_flops(*arguments: Any, **_: Any) -> int:
    q, _k, v, *rest = arguments[4:]
    return 2 * _scores(q, Terms(*rest)) * (3 * q.shape[2] + 2 * v.shape[2])


count_flops([torch.ops.njt.attention], _flops, get_raw=True)
count_flops([torch.ops.njt.attention_backward], _backward_flops, get_raw=True)
gradient(attention, _backward, save=_save)
gradient(attention_backward, _refuse_second_derivative, save=lambda ctx, inputs, output: None)
