"""Growing sequences, and attending from their ends."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.internals import Op
from njt.operands import autocast
from njt.routing import function_rule, rule
from njt.rules.attention import attend
from njt.rules.joining import cat_rows
from njt.tensor import JaggedTensor, above_autograd
from njt_kernels.library import LIBRARY

_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")

LIBRARY.define("append(Tensor x, Tensor rows) -> Tensor")
LIBRARY.define(
    "attend(Tensor q, Tensor k, Tensor v, Tensor? bias, float? scale, float dropout, int? left, int? right)"
    " -> Tensor"
)


def append(x: JaggedTensor, rows: Tensor) -> JaggedTensor:
    """Put `rows`, dense or jagged and laid out like `x`, after each sequence's own end."""
    if not isinstance(x, JaggedTensor):
        raise TypeError(f"njt.append needs a JaggedTensor to append to, got {type(x).__name__}")
    return torch.ops.njt.append(x, rows)


@rule("njt::append")
def _append(op: Op, x: JaggedTensor, rows: Tensor) -> JaggedTensor:
    if rows.dim() != x.dim():
        raise ValueError(
            f"njt.append: rows of shape {tuple(rows.shape)} do not fit a batch of shape {tuple(x.shape)}"
        )
    return cat_rows([x, rows])


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | tuple[int | None, int | None] | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Like SDPA on `(B, H, T, D)`, but each sequence's last query lines up with its last key.

    Any operand may be dense, and k and v may have fewer heads than q. The result is dense if q is.

    Args:
        causal: A query sees no key after its own position.
        window: A query sees the keys less than this far from its own position. A pair gives how many keys
            it sees before and after its own, with None for no limit.
        bias: Boolean (True shows a key) or added to the scores, as SDPA's `attn_mask`.
    """
    if isinstance(window, int) and window < 1:
        raise ValueError(f"njt.attention: the window must hold at least one key, got {window}")
    left, right = (window - 1, window - 1) if isinstance(window, int) else window or (None, None)
    if min(left or 0, right or 0) < 0:
        raise ValueError(f"njt.attention: the sides of the window must be None or at least 0, got {window}")
    return torch.ops.njt.attend(q, k, v, bias, scale, dropout, left, 0 if causal else right)


@function_rule(F.scaled_dot_product_attention)
def with_causal_bias(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    """The masks of `torch.nn.attention.bias` hold no data, only the corner that their triangle starts in."""
    given = dict(zip(_SDPA_ARGUMENTS, args, strict=False), **kwargs)
    corner = getattr(given.get("attn_mask"), "variant", None)
    if corner is None:
        return above_autograd(function, *args, **kwargs)
    if corner.name == "UPPER_LEFT":
        return function(**{**given, "attn_mask": None, "is_causal": True})
    operands = (given[name] for name in _SDPA_ARGUMENTS[:3])
    return attention(*operands, causal=True, scale=given.get("scale"), dropout=given.get("dropout_p", 0.0))


def _attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: Any, dropout: float, left: Any, right: Any
) -> Tensor:
    q, k, v = autocast(q, k, v)
    return attend(q, k, v, bias, scale, dropout, left, right, align_end=True, grouped=True)


LIBRARY.impl("attend", _attend, "CompositeImplicitAutograd")
rule("njt::attend")(lambda op, *args: _attend(*args))
