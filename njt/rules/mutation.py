"""In-place ops, and `out=`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt import internals
from njt.aliases import refuse_change_to_graph_input, require_known_views
from njt.boundary import unwrap, wrap
from njt.errors import Unsupported
from njt.formatting import describe
from njt.internals import Op
from njt.operands import align_elementwise, common_frame, raggeds_by_dim, with_single_rows_dense
from njt.routing import Rule, family, natively, rule
from njt.structure import Frame
from njt.tensor import JaggedTensor
from njt_kernels.checks import has_data

aten = torch.ops.aten


def refuse_dense_target(target: Tensor) -> None:
    if type(target) is not JaggedTensor:
        raise RuntimeError(
            f"cannot write a JaggedTensor into a {describe(target)} tensor, whose padding would be left as "
            "it is. Write x.to_padded() instead, or use the out-of-place op, which gives a JaggedTensor."
        )


def change_values(x: JaggedTensor, change: Callable[[Tensor], Any], operands: Any) -> JaggedTensor:
    """Apply an in-place `change` to x's values, so that autograd sees it in x and in every view of x."""
    if torch.is_grad_enabled() and internals.any_requires_grad(x, *operands):
        _record_change(x, change)
    else:
        change(unwrap(x))
    if x._aliases is not None:
        x._aliases.note_change(x._values)
    return x


def _record_change(x: JaggedTensor, change: Callable[[Tensor], Any]) -> None:
    if not has_data(x._values):
        refuse_change_to_graph_input(x._values)
    require_known_views(x, x._values)
    source = None if x._aliases is None else x._aliases.source
    if source is not None and source.requires_grad and source.is_leaf and internals.view_base(source) is None:
        raise RuntimeError(
            "a view of a leaf Variable that requires grad is being used in an in-place operation."
        )
    values = unwrap(x).clone()
    change(values)
    natively(aten.copy_.default, x, wrap(values, x._frame))
    if source is not None and x._aliases is not None:
        # The data is in place already. This gives the user's tensor the history that goes with it.
        base: Any = internals.view_base(x)
        source.copy_(unwrap(x if base is None else base))
        x._aliases.history = source.grad_fn


def pointwise_in_place(op: Callable[..., Any], x: JaggedTensor, *args: Any, **kwargs: Any) -> JaggedTensor:
    refuse_dense_target(x)
    _, *given = with_single_rows_dense([x, *args])
    operands = [*given, *kwargs.values()]
    joined = common_frame([x, *operands])
    if joined.layout is not x._frame.layout:
        x._frame = _with_second_ragged_dim(x, joined)
    aligned, named = align_elementwise(given, kwargs, x._frame)
    return change_values(x, lambda values: op(values, *aligned, **named), operands)


def _with_second_ragged_dim(x: JaggedTensor, joined: Frame) -> Frame:
    """An operand crops one of x's dense dims. x can follow if nothing else views its values."""
    own, rows, columns = x._frame
    alone = x._aliases is None and internals.view_base(x) is None and has_data(x._values)
    if alone and columns is None and joined.layout.ndim == own.ndim and joined.columns is not None:
        (dim, ragged), *_ = (each for each in raggeds_by_dim(joined).items() if each[0] != own.ragged)
        if x.shape[dim] == ragged.max_length:
            return Frame(own.replace(dim, "s"), rows, ragged)
    raise Unsupported("the result would not have the layout of the tensor that it is written to")


@rule("copy_")
def copy_(op: Op, x: JaggedTensor, source: Tensor, non_blocking: bool = False) -> JaggedTensor:
    if source.device != x.device:
        source = source.to(x.device, non_blocking=non_blocking)
    return pointwise_in_place(op, x, source, non_blocking)


rule(
    "fill_ zero_ bernoulli_ uniform_ normal_ exponential_ geometric_ cauchy_ log_normal_ random_ dropout_ "
    "alpha_dropout_"
)(pointwise_in_place)


@family
def out_variants(op: Op) -> Rule | None:
    names = [argument.name for argument in internals.schema(op).arguments if argument.is_out]

    def write_out(op: Op, *args: Any, **kwargs: Any) -> Any:
        outs = [kwargs.pop(name) for name in names]
        results = op.overloadpacket(*args, **kwargs)
        for out, result in zip(outs, results if len(outs) > 1 else [results], strict=True):
            if type(out) is not JaggedTensor and type(result) is not JaggedTensor:
                out.resize_(result.shape)
            out.copy_(result)
        return tuple(outs) if len(outs) > 1 else outs[0]

    return write_out if names else None


@family
def in_place_variants(op: Op) -> Rule | None:
    name = internals.op_names(op)[0]
    if not name.endswith("_") or name.endswith("__") or torch.Tag.inplace_view in op.tags:
        return None
    if torch.Tag.pointwise in op.tags:
        return pointwise_in_place
    functional = getattr(aten, name[:-1], None)

    def write_back(op: Op, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # The op may save its input for the backward pass.
        saved = x.clone() if torch.is_grad_enabled() and internals.any_requires_grad(x, *args) else x
        return x.copy_(functional(saved, *args, **kwargs))  # type: ignore[misc]

    return functional and write_back
