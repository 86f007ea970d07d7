"""Views that keep the sequences: they change the layout, and view the values' dense dims."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from njt.boundary import like, unwrap, wrap, wrap_view
from njt.errors import Unsupported
from njt.internals import Op
from njt.layout import Layout
from njt.reshaping import can_view, is_contiguous, padded_strides, viewed
from njt.routing import function_rule, rule, tracked_view
from njt.sizes import holds, is_one, surely, wrap_dim, wrap_dims
from njt.structure import Size
from njt.tensor import JaggedTensor, make

aten = torch.ops.aten


def view_of(x: JaggedTensor, values: Tensor, new: Layout, stride: Any = None) -> JaggedTensor:
    return wrap_view(x, values, x._frame.laid_out(new), stride)


def _claims_contiguity(x: JaggedTensor) -> bool:
    """(B, H, T, D) cannot be stored contiguously. After `contiguous()` it says that it is."""
    return x._stride is not None and is_contiguous(x.shape, x._stride)


def _reshaped(x: JaggedTensor, values: Tensor, new: Layout) -> JaggedTensor:
    # The padded tensor could merge its axes in another order than the stored one only if it were contiguous.
    reordered = new.merged and not new.axes.startswith("bt")
    claims = _claims_contiguity(x) or (reordered and is_contiguous(values.shape[1:], values.stride()[1:]))
    frame = x._frame.laid_out(new)
    return wrap_view(x, values, frame, padded_strides(frame, values) if claims else None)


@rule("detach")
@tracked_view
def detach(op: Op, x: JaggedTensor) -> JaggedTensor:
    return make(unwrap(x).detach(), x._frame, x._stride)


@rule("alias")
@tracked_view
def alias(op: Op, x: JaggedTensor) -> JaggedTensor:
    return view_of(x, op(unwrap(x)), x._frame.layout, x._stride)


@rule("view _unsafe_view _reshape_alias")
@tracked_view
def view(op: Op, x: JaggedTensor, shape: Sequence[Size], stride: Any = None) -> JaggedTensor:
    values = unwrap(x)
    new, sizes = viewed(x._frame.layout, x._frame.axis_sizes(values), shape)
    return _reshaped(x, values.view(values.shape[0], *sizes), new)


@rule("reshape")
def reshape(op: Op, x: JaggedTensor, shape: Sequence[Size]) -> Tensor:
    """A view exactly where the padded tensor would give one, since in-place ops can tell."""
    if can_view(x.shape, x.stride(), shape):
        return x.view(shape)
    values = unwrap(x).clone(memory_format=torch.contiguous_format)
    new, sizes = viewed(x._frame.layout, x._frame.axis_sizes(values), shape)
    values, frame = values.view(values.shape[0], *sizes), x._frame.laid_out(new)
    return wrap(values, frame, padded_strides(frame, values))


@rule("flatten.using_ints")
def flatten(op: Op, x: JaggedTensor, start: int = 0, end: int = -1) -> Tensor:
    old, shape = x._frame.layout, x.shape
    start, end = wrap_dim(start, old.ndim), wrap_dim(end, old.ndim)
    if start > end:
        raise RuntimeError("flatten() has invalid args: start_dim cannot come after end_dim")
    if start == end:
        return x

    def flattened(sizes: Sequence[Size]) -> list[Size]:
        return [*sizes[:start], math.prod(sizes[start : end + 1]), *sizes[end + 1 :]]

    if not x._frame.is_degenerate() or x._frame.is_full():
        return x.reshape(flattened(shape))
    # The shape would not show where a batch or ragged dim of size 1 goes, but the dims that are named do.
    values = unwrap(x)
    sizes = (2, 3, *values.shape[1:])
    new, stored = viewed(old, sizes, flattened(old.shape(sizes)))
    return view_of(x, values.reshape(values.shape[0], *stored), new)


@rule("contiguous")
def contiguous(op: Op, x: JaggedTensor, *, memory_format: Any = torch.contiguous_format) -> Tensor:
    ready = memory_format == torch.contiguous_format and is_contiguous(x.shape, x.stride())
    return x if ready else x.clone(memory_format=memory_format)


@function_rule(Tensor.contiguous)
def contiguous_method(function: Any, x: JaggedTensor, **kwargs: Any) -> Tensor:
    """torch's own test of the strides would add guards on B and T."""
    return aten.contiguous.default(x, **kwargs)


@rule("view.dtype")
@tracked_view
def view_dtype(op: Op, x: JaggedTensor, dtype: torch.dtype) -> JaggedTensor:
    old = x._frame.layout
    if dtype.itemsize != x.dtype.itemsize and not old.is_dense(-1):
        raise Unsupported("a dtype of another size changes the last dim, which is not dense")
    return _reshaped(x, op(unwrap(x), dtype), old)


@rule("permute")
@tracked_view
def permute(op: Op, x: JaggedTensor, dims: Sequence[int]) -> JaggedTensor:
    order = wrap_dims(dims, x._frame.layout.ndim)
    if len(order) != x._frame.layout.ndim:
        raise RuntimeError(f"permute: {len(order)} dims were given for a tensor of {x.dim()}")
    return _permuted(x, order)


def _permuted(x: JaggedTensor, order: list[int]) -> JaggedTensor:
    new, stored = x._frame.layout.permuted(tuple(order))
    return view_of(x, unwrap(x).permute(*stored), new, x._stride and [x._stride[dim] for dim in order])


@rule("transpose.int t")
@tracked_view
def transpose(op: Op, x: JaggedTensor, first: int = 0, second: int = -1) -> JaggedTensor:
    order = list(range(x._frame.layout.ndim))
    if op is aten.t.default and len(order) > 2:
        raise RuntimeError(f"t() expects a tensor with <= 2 dimensions, but self is {len(order)}D")
    first, second = wrap_dim(first, len(order)), wrap_dim(second, len(order))
    order[first], order[second] = second, first
    return _permuted(x, order)


@rule("unsqueeze")
@tracked_view
def unsqueeze(op: Op, x: JaggedTensor, dim: int) -> JaggedTensor:
    dim = wrap_dim(dim, x._frame.layout.ndim + 1)
    new = x._frame.layout.insert(dim)
    return _reshaped(x, unwrap(x).unsqueeze(new.value_dim(dim)), new)


@rule("squeeze")
@tracked_view
def squeeze(op: Op, x: JaggedTensor, dims: Any = None) -> JaggedTensor:
    old, shape = x._frame.layout, x.shape
    gone = [dim for dim in wrap_dims(dims, old.ndim) if is_one(shape[dim])] if dims != [] else []
    if all(old.is_dense(dim) for dim in gone):
        return _reshaped(x, unwrap(x).squeeze(old.value_dims(gone)), old.without(gone))
    if x._frame.is_full():
        raise Unsupported("it removes the batch or the ragged dim")
    return view(op, x, [size for dim, size in enumerate(shape) if dim not in gone])


@rule("expand")
@tracked_view
def expand(op: Op, x: JaggedTensor, shape: Sequence[Size], *, implicit: bool = False) -> JaggedTensor:
    added = len(shape) - x._frame.layout.ndim
    if added < 0:
        raise RuntimeError(f"expand: {len(shape)} sizes were given for a tensor of {x.dim()} dims")
    new, values = x._frame.layout.with_rank(len(shape)), unwrap(x)[(slice(None),) + (None,) * added]
    sizes = list(values.shape)
    for dim, (size, current) in enumerate(zip(shape, (1,) * added + tuple(x.shape), strict=True)):
        if new.is_dense(dim):
            sizes[new.value_dim(dim)] = size
        elif not (surely(size == -1) or holds(size == current)):
            raise Unsupported(f"the batch and ragged dims cannot be expanded to {tuple(shape)}")
    return view_of(x, values.expand(sizes), new)


@rule("view_as_real view_as_complex _conj _neg_view")
@tracked_view
def view_elements(op: Op, x: JaggedTensor) -> JaggedTensor:
    if op is aten.view_as_complex.default and not x._frame.layout.is_dense(-1):
        raise Unsupported("the last dim is not dense")
    values = op(unwrap(x))
    return view_of(x, values, x._frame.layout.with_value_rank(values.dim()))


@rule("real imag")
def part(op: Op, x: JaggedTensor) -> JaggedTensor:
    """The wrapper does not show whether its values are lazily conjugated, so torch's own way would fail."""
    if not x.is_complex() or x._values.is_conj():
        return wrap_view(x, op(unwrap(x)), x._frame)
    return torch.view_as_real(x).select(-1, int(op is aten.imag.default))  # type: ignore[return-value]


@tracked_view
def view_dense_dim(op: Op, x: JaggedTensor, dim: int, *rest: Any) -> JaggedTensor:
    """`slice` or `select` along a dense dim."""
    old, values = x._frame.layout, unwrap(x)
    result = op(values, old.value_dim(dim), *rest)
    stride = x._stride and list(x._stride)
    if result.dim() < values.dim():
        return view_of(x, result, old.without([dim]), stride and stride[:dim] + stride[dim + 1 :])
    if stride:
        stride[dim] *= rest[2]
    return view_of(x, result, old, stride)


@rule("slice_backward select_backward")
def dense_view_backward(
    op: Op, gradient: JaggedTensor, shape: Sequence[Size], dim: int, *rest: Any
) -> Tensor:
    """Autograd's own formulas for the tracked views."""
    old, dim = gradient._frame.layout, wrap_dim(dim, len(shape))
    new = old if old.ndim == len(shape) else old.insert(dim)
    if not new.is_dense(dim):
        raise Unsupported("the dim is not dense")
    values = unwrap(gradient)
    sizes = list(values.shape) if new is old else list(values.unsqueeze(new.value_dim(dim)).shape)
    sizes[new.value_dim(dim)] = shape[dim]
    return like(gradient, op(values, sizes, new.value_dim(dim), *rest), new)
