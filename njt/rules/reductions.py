"""Reductions. Over the ragged dim they give a dense tensor, and they never count the padding."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt.boundary import like, rows_of, unwrap
from njt.cropping import arranged, fill_absent
from njt.errors import Unsupported
from njt.internals import Op
from njt.layout import layout
from njt.operands import align, common_frame, in_frame
from njt.routing import Rule, bind, map_tensors, rule
from njt.sizes import surely, wrap_dims
from njt.structure import Frame
from njt.tensor import JaggedTensor, make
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


def identity(kind: str, dtype: torch.dtype) -> Any:
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if dtype == torch.bool:
        return kind == "amin"
    if dtype.is_floating_point:
        return math.inf if kind == "amin" else -math.inf
    return torch.iinfo(dtype).max if kind == "amin" else torch.iinfo(dtype).min


def reduce(x: JaggedTensor, dims: list[int], kind: str) -> Tensor:
    """ "sum", "prod", "amax" or "amin", in x's dtype, with the reduced dims kept."""
    old, rows, columns = frame = x._frame
    if dims == [old.ragged] and old.dims[old.ragged] == "t" and columns is None:
        return arranged(segment_reduce(unwrap(x), rows.offsets, kind).unsqueeze(1), frame)
    axes, empty = "".join(old.dims[dim] for dim in dims), identity(kind, x.dtype)
    values, inner = fill_absent(unwrap(x), frame, empty), old.value_dims(dims)
    shape = [1 if dim in inner else size for dim, size in enumerate(values.shape)][1:]
    # The reduced dense dims become dim 1, so that one pass reduces them with the rows.
    width = math.prod(values.shape[dim] for dim in inner)
    values = values.movedim(inner, list(range(1, len(inner) + 1))).reshape(rows.rows, width, *shape)
    if "t" in axes and "b" in axes:
        result = _along(values.flatten(0, 1), 0, kind)[None, None]
    elif "t" in axes:
        result = segment_reduce(values.flatten(0, 1), rows.offsets * width if inner else rows.offsets, kind)[
            :, None
        ]
    elif "b" in axes:
        result = _over_batch(_along(values, 1, kind), frame, kind)[None]
    else:
        return like(
            x, _along(values, 1, kind), layout("d" if i in dims else dim for i, dim in enumerate(old.dims))
        )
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


def _cast(x: Any, dtype: torch.dtype | None) -> Any:
    """As `sum` does: integers widen."""
    own = x._values.dtype
    dtype = dtype or (own if own.is_floating_point or own.is_complex else torch.int64)
    return x if dtype == own else x.to(dtype)


def _widened(x: Any) -> Any:
    if not (x.is_floating_point() or x.is_complex()):
        raise RuntimeError(f"the reduction needs a floating or complex dtype, but got {x.dtype}")
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _root(total: Tensor, degree: float) -> Tensor:
    """With a gradient of 0 at 0, as torch's norms and deviations have."""
    zero = total == 0
    return torch.where(zero, 0 if degree > 0 else math.inf, torch.where(zero, 1, total) ** (1 / degree))


@reduction("sum")
def sum_(x: JaggedTensor, dims: list[int], dtype: torch.dtype | None = None) -> Tensor:
    return reduce(_cast(x, dtype), dims, "sum")


@reduction("nansum")
def nansum(x: Any, dims: list[int], dtype: torch.dtype | None = None) -> Tensor:
    return sum_(torch.where(x.isnan(), x.new_zeros(()), x), dims, dtype)


@reduction("prod")
def prod(x: JaggedTensor, dims: list[int], dtype: torch.dtype | None = None) -> Tensor:
    return reduce(_cast(x, dtype), dims, "prod")


@reduction("mean")
def mean(x: Any, dims: list[int], dtype: torch.dtype | None = None) -> Tensor:
    x = x if dtype is None else x.to(dtype)
    old, _, columns = x._frame
    if dims == [old.ragged] and old.dims[old.ragged] == "t" and columns is None and x.is_floating_point():
        return reduce(x, dims, "mean")
    return (reduce(_widened(x), dims, "sum") / count(x, dims)).to(x.dtype)


@reduction("nanmean")
def nanmean(x: Any, dims: list[int], dtype: torch.dtype | None = None) -> Tensor:
    return nansum(x, dims, dtype) / sum_(~x.isnan(), dims)


@reduction("all")
def all_(x: Any, dims: list[int]) -> Tensor:
    return reduce(x.bool(), dims, "amin").to(torch.uint8 if x.dtype == torch.uint8 else torch.bool)


@reduction("any")
def any_(x: Any, dims: list[int]) -> Tensor:
    return reduce(x.bool(), dims, "amax").to(torch.uint8 if x.dtype == torch.uint8 else torch.bool)


@reduction("count_nonzero")
def count_nonzero(x: Any, dims: list[int]) -> Tensor:
    return sum_(x != 0, dims)


@reduction("var_mean")
def var_mean(x: Any, dims: list[int], unbiased: bool = True, correction: Any = None) -> tuple[Tensor, Tensor]:
    wide = _widened(x)
    centre = mean(wide, dims)
    deviation = wide - centre
    squares = reduce((deviation.abs() if x.is_complex() else deviation).square(), dims, "sum")
    freedom = count(x, dims).to(squares.dtype) - (int(unbiased) if correction is None else correction)
    # With no degree of freedom left torch gives inf or NaN, but keeps the formula's gradient.
    variance = squares / freedom + torch.where(freedom < 0, squares.detach() / 0, 0)
    return variance.to(x.dtype.to_real()), centre.to(x.dtype)


@reduction("var")
def var(x: JaggedTensor, dims: list[int], **arguments: Any) -> Tensor:
    return var_mean(x, dims, **arguments)[0]


@reduction("std_mean")
def std_mean(x: JaggedTensor, dims: list[int], **arguments: Any) -> tuple[Tensor, Tensor]:
    variance, centre = var_mean(_widened(x), dims, **arguments)
    return _root(variance, 2).to(x.dtype.to_real()), centre.to(x.dtype)


@reduction("std")
def std(x: JaggedTensor, dims: list[int], **arguments: Any) -> Tensor:
    return std_mean(x, dims, **arguments)[0]


@reduction("logsumexp")
def logsumexp(x: Any, dims: list[int]) -> Tensor:
    x = x.to(torch.result_type(x, 1.0))
    peak = reduce(x.detach().real, dims, "amax").nan_to_num(0, 0, 0)
    return (reduce((_widened(x) - peak).exp(), dims, "sum").log() + peak).to(x.dtype)


@reduction("linalg_vector_norm")
def vector_norm(x: Any, dims: list[int], ord: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    x = x if dtype is None else x.to(dtype)
    sizes = _widened(x).abs()
    if ord == 0:
        norm = reduce(sizes.nan_to_num(1).sign(), dims, "sum")
    elif math.isinf(ord):
        norm = reduce(sizes, dims, "amax" if ord > 0 else "amin").clamp(min=0)
    else:
        norm = _root(reduce(sizes**ord, dims, "sum"), ord)
    return norm.to(x.dtype.to_real())


@rule("norm")
def norm(op: Op, *args: Any, **kwargs: Any) -> Tensor:
    given = bind(op, args, kwargs)
    order = 2 if given["p"] is None else given["p"]
    return torch.linalg.vector_norm(
        given["self"], order, given.get("dim") or None, given.get("keepdim", False), dtype=given.get("dtype")
    )


@rule("linalg_norm")
def linalg_norm(op: Op, *args: Any, **kwargs: Any) -> Tensor:
    x, order, dims, keepdim, dtype = bind(op, args, kwargs).values()
    if order is None or order == "fro" or (x.dim() if dims is None else len(dims)) == 1:
        return torch.linalg.vector_norm(x, 2 if order in (None, "fro") else order, dims, keepdim, dtype=dtype)
    return torch.linalg.matrix_norm(x, order, dims or (0, 1), keepdim, dtype=dtype)


@rule("dist")
def dist(op: Op, a: Tensor, b: Tensor, p: float = 2) -> Tensor:
    return torch.linalg.vector_norm(a - b, p)


def elements(x: JaggedTensor) -> Tensor:
    """The real elements, in the order in which they are stored."""
    values = unwrap(x)
    return values.flatten() if x._frame.columns is None else values.masked_select(x._frame.column_mask())


@rule("median.default nanmedian.default histc _is_all_true _is_any_true")
def over_elements(op: Op, x: JaggedTensor, *args: Any) -> Any:
    return op(elements(x), *args)


@rule("_unique2")
def unique(op: Op, x: JaggedTensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
    if x._frame.columns is not None:
        raise Unsupported("it has two ragged dims")
    found, inverse, counts = op(unwrap(x), *args, **kwargs)
    return found, like(x, inverse) if bind(op, (x, *args), kwargs)["return_inverse"] else inverse, counts


@rule("bincount")
def bincount(op: Op, x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    frame = common_frame([x, weights])
    return op(
        align(x, frame).flatten(), weights if weights is None else align(weights, frame).flatten(), minlength
    )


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
