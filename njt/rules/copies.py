"""Copies, conversions, and new tensors made after a JaggedTensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from njt.boundary import unwrap, wrap
from njt.internals import Op
from njt.reshaping import contiguous_strides
from njt.routing import rule
from njt.sizes import surely
from njt.structure import Size
from njt.tensor import JaggedTensor


@rule(
    "clone _to_copy _pin_memory empty_like zeros_like ones_like full_like rand_like randn_like randint_like"
)
def copy_like(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> JaggedTensor:
    """Any format but contiguous keeps the order of the dims, which does not change what they hold."""
    contiguous = kwargs.pop("memory_format", None) == torch.contiguous_format
    if contiguous:
        kwargs["memory_format"] = torch.contiguous_format
    values = op(unwrap(x), *args, **kwargs)
    stride = x._stride if x._values.is_contiguous() else None
    if contiguous and x._frame.layout.axes[:2] != "bt":
        stride = contiguous_strides(x.shape)
    return wrap(values, x._frame.to(values.device), stride)


@rule("is_pinned")
def is_pinned(op: Op, x: JaggedTensor, *args: Any) -> bool:
    return op(x._values, *args)


@rule("new_empty new_zeros new_ones new_full new_empty_strided")
def new(op: Op, x: JaggedTensor, shape: Sequence[Size], *args: Any, **kwargs: Any) -> Tensor:
    """Jagged if the shape is exactly x's own, as in `ids.new_zeros(ids.shape)`."""
    values = x._values
    if len(shape) != x.dim() or not all(surely(m == n) for m, n in zip(shape, x.shape, strict=True)):
        return op(values, shape, *args, **kwargs)
    if op is torch.ops.aten.new_empty_strided.default:
        made, stride = torch.empty_like(values, **kwargs), args[0]
    else:
        made, stride = op(values, values.shape, *args, **kwargs), contiguous_strides(shape)
    return wrap(made, x._frame.to(made.device), stride)
