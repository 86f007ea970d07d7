"""Ops on the real elements of the whole batch, in any order."""

from typing import Any

import torch
from torch import Tensor

from njt.boundary import like, unwrap
from njt.errors import Unsupported
from njt.internals import Op
from njt.operands import align, common_frame
from njt.routing import bind, rule
from njt.tensor import JaggedTensor


def _elements(x: JaggedTensor) -> Tensor:
    """The real elements, in the order in which they are stored."""
    values = unwrap(x)
    return values.flatten() if x._frame.columns is None else values.masked_select(x._frame.column_mask())


@rule("median.default nanmedian.default histc _is_all_true _is_any_true")
def over_elements(op: Op, x: JaggedTensor, *args: Any) -> Any:
    return op(_elements(x), *args)


@rule("_unique2")
def unique(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
    if x._frame.columns is not None:
        raise Unsupported("it has two ragged dims")
    found, inverse, counts = op(unwrap(x), *args, **kwargs)
    return found, like(x, inverse) if bind(op, (x, *args), kwargs)["return_inverse"] else inverse, counts


@rule("bincount")
def bincount(op: Op, x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    frame = common_frame([x, weights])
    weights = None if weights is None else align(weights, frame).flatten()
    return op(align(x, frame).flatten(), weights, minlength)


@rule("equal allclose")
def all_agree(op: Op, a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> bool:
    if op is not torch.ops.aten.equal.default:
        return bool(torch.isclose(a, b, *args, **kwargs).all())
    if isinstance(a, JaggedTensor) and isinstance(b, JaggedTensor):
        pairs = zip(a._frame[1:], b._frame[1:], strict=True)
        if not all(m is n or (m and n and torch.equal(m.offsets, n.offsets)) for m, n in pairs):
            return False
        a, b = a.trim(), b.trim()
    return a.shape == b.shape and bool((a == b).all())
