"""Writing through an index. The matching read, on each element's address, says where to write."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from njt.boundary import aliases_of, unwrap, wrap
from njt.errors import Unsupported
from njt.internals import Op
from njt.layout import layout
from njt.operands import align, common_frame, in_rows
from njt.routing import function_rule, located, rule
from njt.rules.mutation import change_values, refuse_dense_target
from njt.rules.slicing import along
from njt.sizes import is_one, wrap_dim
from njt.tensor import JaggedTensor, above_autograd, make
from njt_kernels.internals import require

aten = torch.ops.aten
Read = Callable[[Any], Tensor]


def _targets(x: Tensor, read: Read, source: Any) -> tuple[Tensor, Any]:
    """The flat addresses in x's values that `read` reaches, and the element of `source` for each."""
    values = x._values if isinstance(x, JaggedTensor) else x
    addresses = torch.arange(values.numel(), device=x.device).view(values.shape)
    where = read(make(addresses, x._frame) if isinstance(x, JaggedTensor) else addresses)
    if isinstance(source, Tensor) and source.dim() > where.dim():
        source = source[(0,) * (source.dim() - where.dim())]
    if not isinstance(where, JaggedTensor):
        if isinstance(source, JaggedTensor):
            raise Unsupported("it would write a JaggedTensor to a selection that is dense")
        if isinstance(source, Tensor) and source.dim() == where.dim() > 0:
            message = (
                f"the index selects {where.shape[0]} real rows, but {source.shape[0]} were given. "
                "If a dense mask chose them, it must leave out the padding, as mask & x.mask() does."
            )
            require(is_one(source.shape[0]) or source.shape[0] == where.shape[0], message)
        return where.flatten(), source.expand(where.shape).flatten() if isinstance(source, Tensor) else source
    frame = common_frame([where, source])
    places = align(where, frame)

    def real(values: Tensor) -> Tensor:
        return values.flatten() if frame.columns is None else values.masked_select(frame.column_mask())

    if isinstance(source, Tensor):
        source = real(align(source, frame).expand(places.shape))
    return real(places), source


def _written(x: Tensor, read: Read, source: Any, write: Callable[[Tensor, Tensor, Any], Tensor]) -> Tensor:
    """`write(flat, addresses, elements)` gives the new flat values."""
    values = unwrap(x) if isinstance(x, JaggedTensor) else x
    result = write(values.flatten(), *_targets(x, read, source)).view(values.shape)
    return wrap(result, x._frame) if isinstance(x, JaggedTensor) else result


def _as_tensor(value: Any, x: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(x.device, x.dtype)
    return torch.as_tensor(value, dtype=x.dtype, device=x.device)


@function_rule(Tensor.__setitem__)
def setitem(function: Any, x: Tensor, index: Any, value: Any) -> None:
    if isinstance(value, JaggedTensor):
        refuse_dense_target(x)
    if not isinstance(x, JaggedTensor):
        above_autograd(function, x, index, value)
        return
    aliases_of(x).forget_changed_copies()
    value = _as_tensor(value, x)
    if _is_view(x, index):
        x[index].copy_(value)
        return
    with located("assignment", x, index, value):
        addresses, elements = _targets(x, lambda each: each[index], value)
    change_values(x, lambda values: values.put_(addresses, elements.clone()), [value])


def _is_view(x: JaggedTensor, index: Any) -> bool:
    """Whether the index leaves the batch and ragged dims whole, and has only ints and slices elsewhere."""
    parts = [each for each in (index if isinstance(index, tuple) else (index,)) if each is not None]
    if not all(isinstance(each, slice) or each is ... or type(each) is int for each in parts):
        return False
    if ... in parts:
        at = parts.index(...)
        parts[at : at + 1] = [slice(None)] * (x.dim() + 1 - len(parts))
    indexed = zip(x._frame.layout.dims, parts, strict=False)
    return all(axes == "d" or each == slice(None) for axes, each in indexed)


@rule("index_put")
def index_put(
    op: Op, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    if isinstance(values, JaggedTensor) and not accumulate:
        refuse_dense_target(x)

    def write(flat: Tensor, addresses: Tensor, elements: Tensor) -> Tensor:
        return flat.index_put((addresses,), elements, accumulate)

    return _written(x, lambda each: aten.index.Tensor(each, indices), values.to(x.device), write)


@rule("scatter scatter_add scatter_reduce")
def scatter(op: Op, x: Tensor, dim: int, index: Tensor, source: Any, *args: Any, **kwargs: Any) -> Tensor:
    if isinstance(source, Tensor) and source.dim() == index.dim():
        source = source[tuple(slice(size) for size in index.shape)]
        if isinstance(source, JaggedTensor) and not isinstance(index, JaggedTensor):
            index = index.view_as(source)
    if isinstance(x, JaggedTensor) and isinstance(index, JaggedTensor) and x._frame.layout.is_dense(dim):
        frame = common_frame([x, index, source])
        if frame.columns is None and frame.layout is x._frame.layout:
            rows = [in_rows(each, frame) if isinstance(each, Tensor) else each for each in (x, index, source)]
            return wrap(op(rows[0], frame.layout.value_dim(dim), *rows[1:], *args, **kwargs), frame)

    def write(flat: Tensor, addresses: Tensor, elements: Any) -> Tensor:
        return op(flat, 0, addresses, elements, *args, **kwargs)

    return _written(x, lambda each: each.gather(dim, index), source, write)


@rule("index_add index_copy index_fill index_reduce")
def write_along(op: Op, x: Tensor, dim: int, index: Tensor, source: Any, *args: Any, **kwargs: Any) -> Tensor:
    dim, filling = wrap_dim(dim, x.dim()), op.overloadpacket is aten.index_fill
    only_x_is_jagged = not any(isinstance(each, JaggedTensor) for each in (index, source))
    if isinstance(x, JaggedTensor) and only_x_is_jagged and (dim, *x._frame.layout.dims) == (0, "bt", "d"):
        # Experts add their tokens back like this, so it must not cost an address for each element.
        rows = make(torch.arange(x._values.shape[0], device=x.device), x._frame.laid_out(layout(["bt"])))
        return wrap(op(unwrap(x), 0, rows[index], source, *args, **kwargs), x._frame)

    def write(flat: Tensor, addresses: Tensor, elements: Any) -> Tensor:
        return op(flat, 0, addresses, source if filling else elements, *args, **kwargs)

    index = torch.atleast_1d(index)
    return _written(x, lambda each: along(each, dim, index), None if filling else source, write)


@rule("masked_scatter")
def masked_scatter(op: Op, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    if isinstance(source, JaggedTensor):
        raise Unsupported("the source must be dense")
    frame = common_frame([x, mask])
    if not frame.layout.axes.startswith("bt") or frame.columns is not None:
        raise Unsupported("the batch and ragged dims must come first")
    return wrap(op(in_rows(x, frame), align(mask, frame), source), frame)


@rule("select_scatter slice_scatter")
def scatter_view(op: Op, x: Tensor, source: Tensor, dim: int = 0, *where: Any) -> Tensor:
    refuse_dense_target(x)
    result = x.clone()
    start, end, step = (*where, None, None, None)[:3]
    place = start if op is aten.select_scatter.default else slice(start, end, step)
    result[(slice(None),) * wrap_dim(dim, x.dim()) + (place,)] = source
    return result
