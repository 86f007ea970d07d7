"""Short cuts from the commonest torch functions to their rules, which skip the trip through ATen."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt import internals
from njt.boundary import unwrap
from njt.errors import Unsupported
from njt.routing import FUNCTIONS, Rule, natively
from njt.rules import accessors, layers, pointwise
from njt.tensor import JaggedTensor, above_autograd
from njt_kernels.ops.reduce import segment_reduce

_POINTWISE = "sub div neg pow rsqrt sqrt exp tanh sigmoid relu sin cos abs eq ne lt le gt ge"
_OPERATORS = "__sub__ __truediv__ __neg__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __invert__ __and__ __or__"
_VIEWS = "view transpose permute unsqueeze unflatten"


def _shortcut(rule: Rule, *functions: Callable[..., Any]) -> None:
    @functools.wraps(rule)
    def run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (kwargs or torch.compiler.is_exporting() or internals.in_transform()):
            try:
                return rule(function, *args)
            except Unsupported:
                pass
        return above_autograd(function, *args, **kwargs)

    FUNCTIONS.update(dict.fromkeys(functions, run))


def _spellings(names: str) -> list[Callable[..., Any]]:
    return [getattr(owner, name) for name in names.split() for owner in (torch, Tensor)]


def _view(function: Callable[..., Any], x: JaggedTensor, *args: Any) -> Any:
    return natively(function, x, *args)


def _reduce_rows(kind: str, function: Callable[..., Any], x: JaggedTensor, *args: Any) -> Tensor:
    """`x.sum(1)`, and the like. Autocast would widen some."""
    layout, rows, columns = x._frame
    plain = layout.is_standard and columns is None and x._values.is_floating_point()
    if not plain or len(args) != 1 or type(args[0]) is not int or args[0] != 1 or internals.any_autocast():
        return above_autograd(function, x, *args)
    return segment_reduce(unwrap(x), rows.offsets, kind)


for _kind in ("sum", "mean", "amax", "amin"):
    _shortcut(functools.partial(_reduce_rows, _kind), *_spellings(_kind))
_shortcut(pointwise.pointwise, *_spellings(_POINTWISE))
_shortcut(pointwise.pointwise, *(getattr(Tensor, each) for each in _OPERATORS.split()))
_shortcut(pointwise.pointwise, F.gelu, torch.dropout)
_shortcut(pointwise.add, *_spellings("add"), Tensor.__add__, Tensor.__radd__)
_shortcut(pointwise.mul, *_spellings("mul"), Tensor.__mul__, Tensor.__rmul__)
_shortcut(layers.linear, F.linear)
_shortcut(layers.layer_norm, torch.layer_norm, torch.rms_norm)
_shortcut(_view, *(getattr(Tensor, name) for name in _VIEWS.split()))
for _name in ("values", "offsets", "to_padded", "with_values"):
    _shortcut(getattr(accessors, _name), getattr(torch.ops.njt, _name).default)


def _run_body(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """These only pass their arguments on to a function that has a short cut."""
    return _BODIES[function](*args, **kwargs)


_BODIES = {each: internals.ignoring_overrides(each) for each in (F.layer_norm, F.dropout, F.relu)}
FUNCTIONS.update(dict.fromkeys(_BODIES, _run_body))
