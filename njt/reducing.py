"""Reduces any dims of a JaggedTensor. Over the ragged dim the result is dense, and no padding counts."""

import functools
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from njt.boundary import like, rows_of, unwrap
from njt.cropping import after_rows, arranged, fill_absent
from njt.internals import Op
from njt.layout import layout
from njt.operands import in_frame
from njt.routing import Rule, bind, map_tensors, rule
from njt.sizes import surely, wrap_dims
from njt.structure import Frame
from njt.tensor import JaggedTensor, make
from njt_kernels.elements import identity
from njt_kernels.ops.padding import position_sum
from njt_kernels.ops.reduce import segment_reduce


def reduction(names: str, *, indexed: bool = False) -> Callable[[Rule], Rule]:
    """Register `compose(x, dims, **arguments)`, which keeps the reduced dims, for ops with a `dim`.

    It is needed only where sequences matter. Otherwise the op itself runs on the values. Ops that return
    indices are `indexed`: the values would not give them padded coordinates.
    """

    def register(compose: Rule) -> Rule:
        @functools.wraps(compose)
        def run(op: Op, *args: Any, **kwargs: Any) -> Any:
            given = bind(op, args, kwargs)
            x, keepdim = given.pop("self"), given.get("keepdim", False)
            old, _, columns = x._frame
            dims = wrap_dims(given.get("dim"), old.ndim)
            axes = {axis for dim in dims for axis in old.dims[dim]} - {"d"}
            if not axes:
                result = op(rows_of(x), **_with_dims(given, old.value_dims(dims)))
                return map_tensors(lambda each: like(x, each, old if keepdim else old.without(dims)), result)
            if axes == {"b", "t"} and columns is None and not indexed and not surely(x._values.shape[0] == 0):
                result = op(unwrap(x), **_with_dims(given, [0, *old.value_dims(dims)]))
                shape = [
                    1 if dim in dims else size
                    for dim, size in enumerate(x.shape)
                    if keepdim or dim not in dims
                ]
                return map_tensors(lambda each: each.reshape(shape), result)
            arguments = {name: value for name, value in given.items() if name not in ("dim", "keepdim")}
            result = compose(x, dims, **arguments)
            return result if keepdim else map_tensors(lambda each: _squeezed(each, dims), result)

        rule(names)(run)
        return compose

    return register


def _with_dims(given: dict[str, Any], dims: list[int]) -> dict[str, Any]:
    if given.get("dim") is None:
        return given
    return {**given, "dim": dims[0] if isinstance(given["dim"], int) else dims}


def _squeezed(result: Tensor, dims: list[int]) -> Tensor:
    if not isinstance(result, JaggedTensor):
        return result.squeeze(dims)
    old = result._frame.layout
    return like(result, unwrap(result).squeeze(old.value_dims(dims)), old.without(dims))


def reduce(x: JaggedTensor, dims: list[int], kind: str) -> Tensor:
    """The "sum", "prod", "amax" or "amin", in x's dtype, with the reduced dims kept."""
    old, rows, columns = frame = x._frame
    if dims == [old.ragged] and old.dims[old.ragged] == "t" and columns is None:
        return arranged(segment_reduce(unwrap(x), rows.offsets, kind).unsqueeze(1), frame)
    axes, empty = "".join(old.dims[dim] for dim in dims), identity(kind, x.dtype)
    values, inner = fill_absent(unwrap(x), frame, empty), old.value_dims(dims)
    shape = [1 if dim in inner else size for dim, size in enumerate(values.shape)][1:]
    # The reduced dense dims become dim 1, so that one pass reduces them with the rows.
    width = math.prod(values.shape[dim] for dim in inner)
    values = after_rows(values, inner).reshape(rows.rows, width, *shape)
    if "t" in axes and "b" in axes:
        result = _along(values.flatten(0, 1), 0, kind)[None, None]
    elif "t" in axes:
        offsets = rows.offsets * width if inner else rows.offsets
        result = segment_reduce(values.flatten(0, 1), offsets, kind)[:, None]
    elif "b" in axes:
        result = _over_batch(_along(values, 1, kind), frame, kind)[None]
    else:
        kept = layout("d" if i in dims else dim for i, dim in enumerate(old.dims))
        return like(x, _along(values, 1, kind), kept)
    dense = arranged(result, frame)
    if columns is None or "s" in axes or "b" in axes:
        return dense
    kept = layout("d" if i in dims else dim.replace("s", "t") for i, dim in enumerate(old.dims))
    return in_frame(dense, Frame(kept, columns))


def _along(values: Tensor, dim: int, kind: str) -> Tensor:
    if kind in ("sum", "prod"):
        return getattr(values, kind)(dim, dtype=values.dtype)
    if surely(values.shape[dim] == 0):
        return values.sum(dim, dtype=values.dtype).fill_(identity(kind, values.dtype))
    return getattr(values, kind)(dim)


def _over_batch(values: Tensor, frame: Frame, kind: str) -> Tensor:
    rows = frame.rows
    if kind == "sum":
        return position_sum(values, rows.offsets, rows.max_length)
    positions = rows.row_index()[1].view(-1, *[1] * (values.dim() - 1)).expand_as(values)
    result = values.new_full((rows.max_length, *values.shape[1:]), identity(kind, values.dtype))
    return result.scatter_reduce(0, positions, values, kind)


def count(x: JaggedTensor, dims: list[int]) -> Tensor:
    """How many real elements each result of a reduction has. Broadcasts against it."""
    old, sizes = x._frame.layout, x._values.shape
    shape, factor = [sizes[0]] + [1] * (len(sizes) - 1), 1
    for dim, axes in enumerate(old.dims):
        for stored in old.value_dims([dim]):
            if axes == "s" or (axes != "d" and dim not in dims):
                shape[stored] = sizes[stored]
            elif dim in dims:
                factor *= sizes[stored]
    return reduce(make(x._frame.rows.offsets.new_ones(shape), x._frame), dims, "sum") * factor
