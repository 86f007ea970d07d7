"""Unwrapping and wrapping: the only two steps by which a gradient enters or leaves a JaggedTensor.

Autograd cannot follow an in-place change across either step. It refuses such a change to a view that a
Function made, so a result that shares memory with its input is made `as_view`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt import internals, routing
from njt.aliases import Aliases
from njt.cropping import crop, crop_gradient, fill_absent, with_all_rows
from njt.layout import Layout
from njt.structure import Frame
from njt.tensor import JaggedTensor, make


class _Wrap(torch.autograd.Function):
    @staticmethod
    @internals.never_compiled
    def forward(ctx: Any, values: Tensor, frame: Frame, stride: Any, as_view: bool) -> JaggedTensor:
        ctx.frame = frame
        x = make(values.detach(), frame, stride)
        return routing.natively(torch.ops.aten.alias.default, x) if as_view else x

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        frame = ctx.frame
        if isinstance(gradient, JaggedTensor):
            if gradient._frame.layout is frame.layout:
                frame.rows.joined(gradient._frame.rows)
                return unwrap(gradient), None, None, None
            gradient = gradient.to_padded()
        return with_all_rows(crop(gradient, frame), frame), None, None, None


class _Unwrap(torch.autograd.Function):
    @staticmethod
    @internals.never_compiled
    def forward(ctx: Any, x: JaggedTensor, as_view: bool) -> Tensor:
        ctx.frame = x._frame
        return x._values.view_as(x._values) if as_view else x._values.detach()

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, gradient: Tensor) -> tuple[JaggedTensor, None]:
        return wrap(gradient, ctx.frame), None


_wrap, _unwrap = internals.applying(_Wrap), internals.applying(_Unwrap)


def unwrap(x: JaggedTensor) -> Tensor:
    """The values, for a rule that only reads them."""
    if x._aliases is not None:
        x._aliases.verify(x._values)
    if torch.is_grad_enabled() and internals.any_requires_grad(x):
        return _unwrap(x, False)
    return x._values


def expose(x: JaggedTensor) -> Tensor:
    """The values, for a result that is a view of them."""
    if x._aliases is not None:
        x._aliases.verify(x._values)
    return _unwrap(x, True)


def wrap(values: Tensor, frame: Frame, stride: Any = None) -> JaggedTensor:
    """Fresh values as a JaggedTensor."""
    if values.requires_grad and torch.is_grad_enabled():
        return _wrap(values, frame, stride, False)
    return make(values, frame, stride)


def wrap_view(x: JaggedTensor, values: Tensor, frame: Frame, stride: Any = None) -> JaggedTensor:
    """A view of x's values as a JaggedTensor.

    Under `routing.tracked_view` it acts as any view. Otherwise, like an output of `split`, it refuses
    in-place changes that need a gradient.
    """
    view = _wrap(values, frame, stride, True) if torch.is_grad_enabled() else make(values, frame, stride)
    view._aliases = aliases_of(x)
    return view


def wrap_shared(values: Tensor, frame: Frame) -> JaggedTensor:
    """The user's own values as a JaggedTensor."""
    x = wrap(values if values.requires_grad else values.detach(), frame)
    x._aliases = Aliases(values)
    return x


def aliases_of(x: JaggedTensor) -> Aliases:
    if x._aliases is None:
        x._aliases = Aliases()
    return x._aliases


def noted_as_copy(x: JaggedTensor, description: str, select: Callable[[], Any]) -> Any:
    """For what would be a view of a dense tensor. If it is changed in place, x's next use raises."""
    if torch.is_inference_mode_enabled():
        # Inference tensors do not count their changes.
        with torch.inference_mode(False), torch.no_grad():
            return noted_as_copy(x, description, select)
    result = select()
    copy = result._values if type(result) is JaggedTensor else result
    aliases_of(x).note_copy(description, copy, x._values)
    return result


def rows_of(x: JaggedTensor) -> Tensor:
    """The values, for a rule that mixes elements: those that a second ragged dim lacks are zero."""
    return fill_absent(unwrap(x), x._frame)


def like(x: JaggedTensor, values: Tensor, layout: Layout | None = None) -> JaggedTensor:
    """Values computed from `rows_of(x)`, as a JaggedTensor of the same sequences."""
    frame = x._frame if layout is None else x._frame.laid_out(layout)
    return wrap(crop_gradient(values, frame), frame)
