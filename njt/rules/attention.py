"""Scaled dot-product attention within each sequence."""

import math
from typing import Any

import torch
from torch import Tensor

from njt.boundary import unwrap, wrap
from njt.cropping import arranged, batch_first
from njt.errors import Unsupported
from njt.internals import Op
from njt.layout import Layout
from njt.layout import layout as spelled
from njt.masks import check_key_mask
from njt.operands import align, common_frame, in_frame, in_rows, joined_frame, widened
from njt.routing import rule
from njt.sizes import holds, is_one
from njt.structure import Frame, Ragged
from njt.tensor import JaggedTensor
from njt_kernels.ops.attention import attention


@rule("scaled_dot_product_attention")
def scaled_dot_product_attention(
    op: Op,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    frame = next(each._frame for each in (q, k, v, mask) if isinstance(each, JaggedTensor))
    if frame.layout.trailing >= 2 and frame.columns is None:
        # The attention is within each row.
        frame = common_frame([q, k, v, mask])
        rows = [in_rows(each, frame) for each in (q, k, v)]
        out = op(*rows, align(mask, frame), dropout, is_causal, scale=scale, enable_gqa=enable_gqa)
        return wrap(out, frame)
    return attend(q, k, v, mask, scale, dropout, None, 0 if is_causal else None, False, enable_gqa)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    dropout: float,
    left: int | None,
    right: int | None,
    align_end: bool,
    grouped: bool,
) -> Tensor:
    """Any of q, k and v may be dense. The result is dense if q is. See the primitive for the window."""
    layout = _sequence_layout(q, k, v, mask)
    queries = _operand(q, layout, _ragged_at(mask, -2), (k, v, mask))
    keys = _operand(k, layout, _ragged_at(v, -2) or _ragged_at(mask, -1), (q, v, mask))
    values = _operand(v, layout, keys._frame.rows, ())
    q_rows, k_rows = queries._frame.rows, keys._frame.rows.joined(values._frame.rows)
    if not holds(q_rows.batch == k_rows.batch):
        raise Unsupported("the queries and the keys have different batch sizes")
    heads, *operands = _with_one_head_dim(unwrap(queries), unwrap(keys), unwrap(values), grouped)
    frame = Frame(layout.replace(layout.ndim - 1, "s"), q_rows, k_rows)
    out, _ = attention(
        *operands,
        q_rows.offsets,
        k_rows.offsets,
        q_rows.max_length,
        k_rows.max_length,
        *_bias(mask, frame, heads),
        torch.randint(2**62, (), device=q.device) if dropout > 0 else None,
        1 / math.sqrt(q.shape[-1]) if scale is None else scale,
        dropout,
        left,
        right,
        align_end,
    )
    out, frame = out.view(out.shape[0], *heads, out.shape[2]), Frame(layout, q_rows)
    if isinstance(q, JaggedTensor) or _ragged_at(mask, -2):
        return wrap(out, frame)
    return arranged(out.unflatten(0, (q_rows.batch, q_rows.max_length)), frame)


def _ragged_at(x: Tensor | None, dim: int) -> Ragged | None:
    if not isinstance(x, JaggedTensor) or x.dim() < -dim:
        return None
    return {"t": x._frame.rows, "s": x._frame.columns}.get(x._frame.layout.dims[dim])


def _sequence_layout(*operands: Tensor | None) -> Layout:
    """`(..., T, D)`, with the batch where the jagged operands have it."""
    ndim = max(each.dim() for each in operands if each is not None)
    layouts = (each._frame.layout for each in operands if isinstance(each, JaggedTensor))
    model = next((each.with_rank(ndim) for each in layouts), None)
    leading = model.dims[:-2] if model else ("b",) + ("d",) * (ndim - 3)
    if "".join(leading).replace("d", "") != "b":
        raise Unsupported(
            "attention needs the batch dim before the last two, and the ragged dim second to last"
        )
    return spelled((*leading, "t", "d"))


def _operand(x: Tensor, layout: Layout, ragged: Ragged | None, others: Any) -> JaggedTensor:
    """A dense operand takes the lengths of `ragged`, or else has no padding."""
    if x.dim() < layout.ndim:
        x = x[(None,) * (layout.ndim - x.dim())]
    if isinstance(x, JaggedTensor):
        if x._frame.layout is not layout:
            raise Unsupported("q, k and v need the same batch dim, and the ragged dim second to last")
        return x
    if ragged is None:
        batches = (each._frame.rows.batch for each in others if isinstance(each, JaggedTensor))
        ragged = Ragged.uniform(next(batches, x.shape[0]), x.shape[-2], x.device)
    return in_frame(x, Frame(layout, ragged))


def _with_one_head_dim(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[Any, Tensor, Tensor, Tensor]:
    """The head dims of the result, and the rows as `(N, H, D)`."""
    heads = q.shape[1:-1]
    if not (heads == k.shape[1:-1] == v.shape[1:-1] or _are_groups(q, k, v, grouped)):
        if grouped and q.dim() > 2:
            k, v = (each.repeat_interleave(q.shape[-2] // each.shape[-2], -2) for each in (k, v))
        heads = torch.broadcast_shapes(heads, k.shape[1:-1], v.shape[1:-1])
        q, k, v = (each.expand(each.shape[0], *heads, -1) for each in (q, k, v))
    q, k, v = (each.reshape(each.shape[0], math.prod(each.shape[1:-1]), each.shape[-1]) for each in (q, k, v))
    return heads, q, k, v


def _are_groups(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> bool:
    alike = k.shape[1:-1] == v.shape[1:-1] and q.shape[1:-2] == k.shape[1:-2]
    return alike and (grouped or is_one(k.shape[-2]))


def _bias(mask: Tensor | None, scores: Frame, heads: Any) -> tuple[Tensor | None, str]:
    """The mask as the primitive takes it, and the name of its layout. It is never made larger."""
    if mask is None:
        return None, "dense"
    layout, queries, keys = scores
    assert keys is not None
    if not isinstance(mask, JaggedTensor):
        if not (mask.dim() == 0 or is_one(mask.shape[-1]) or holds(mask.shape[-1] == keys.max_length)):
            raise Unsupported(
                f"the mask has {mask.shape[-1]} keys where the padded batch has {keys.max_length}"
            )
        if layout.dims[layout.batch][0] == "b":
            check_key_mask(mask, keys, layout.batch - layout.ndim, -1)
        return _over_heads(batch_first(mask, scores).movedim(1, -2), heads), "dense"
    mask = mask[(None,) * (layout.ndim - mask.dim())]
    assert isinstance(mask, JaggedTensor)
    own = mask._frame.layout
    if own.dims[:-2] != layout.dims[:-2] or " ".join(own.dims[-2:]) not in ("t d", "t s", "d t", "s t"):
        joined_frame(scores, mask._frame)
        return _bias(mask.to_padded(), scores, heads)
    for dim, ragged in ((-2, queries), (-1, keys)):
        if (found := _ragged_at(mask, dim)) is not None:
            ragged.joined(found)
    values = unwrap(mask)
    by_query = own.dims[-2] == "t"
    if own.column is not None:
        values = widened(values, values.dim() - 1, (keys if by_query else queries).max_length)
    return _over_heads(values[..., None, :], heads).squeeze(2), "query" if by_query else "key"


def _over_heads(bias: Tensor, heads: Any) -> Tensor:
    """`(X, *head dims, Y, Z)` with one head dim, of size 1 if the bias is the same for all heads."""
    if not all(is_one(size) for size in bias.shape[1:-2]):
        bias = bias.expand(-1, *heads, -1, -1)
    return bias.reshape(bias.shape[0], math.prod(bias.shape[1:-2]), *bias.shape[-2:])
