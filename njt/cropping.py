"""Between a frame's values and dense tensors of its padded shape."""

from typing import Any

import torch
from torch import Tensor

from njt.errors import Unsupported
from njt.sizes import holds, is_one
from njt.structure import Frame, Size
from njt_kernels.checks import has_data
from njt_kernels.ops.padding import pad, unpad
from njt_kernels.ops.reduce import segment_repeat


def padded(values: Tensor, frame: Frame, value: Any = 0) -> Tensor:
    """The dense tensor that the frame stands for."""
    if frame.columns is not None:
        values = values.masked_fill(~frame.column_mask(), value)
    return arranged(pad(values, frame.rows.offsets, frame.rows.max_length, value), frame)


def arranged(dense: Tensor, frame: Frame) -> Tensor:
    """`(B, T, *values.shape[1:])` in the frame's layout."""
    layout = frame.layout
    ordered = dense if layout.axes.startswith("bt") else dense.permute(layout.order)
    return ordered.reshape(layout.shape(dense.shape)) if layout.merged else ordered


def batch_first(dense: Tensor, frame: Frame) -> Tensor:
    """The inverse of `arranged`, for any tensor that broadcasts against the padded shape."""
    layout = frame.layout
    if dense.dim() < layout.ndim:
        dense = dense[(None,) * (layout.ndim - dense.dim())]
    dims = zip(dense.shape, layout.dims, strict=False)
    sizes = [each for size, axes in dims for each in _axis_sizes(size, axes, frame)]
    if layout.merged:
        dense = dense.reshape(sizes)
    if layout.axes.startswith("bt"):
        return dense
    return dense.movedim((layout.axes.index("b"), layout.axes.index("t")), (0, 1))


def _axis_sizes(size: Size, axes: str, frame: Frame) -> list[Size]:
    if is_one(size) or axes in ("d", "s"):
        return [size] * len(axes)
    sizes = {"b": frame.rows.batch, "t": frame.rows.max_length}
    known: Size = 1
    for axis in axes.replace("d", ""):
        known *= sizes[axis]
    if axes.count("d") > 1:
        raise Unsupported("a dense operand spans a dim that merges several dense dims with jagged ones")
    sizes["d"] = size // torch.sym_max(known, 1) if "d" in axes else 1
    if not holds(size == known * sizes["d"]):
        raise Unsupported(f"a dense operand has size {size} where the padded batch has {known}")
    return [sizes[axis] for axis in axes]


def crop(dense: Tensor, frame: Frame) -> Tensor:
    """A dense operand, cropped to each sequence, so that it broadcasts against the frame's values."""
    if dense.dim() <= frame.layout.trailing:
        return dense
    dense, rows = batch_first(dense, frame), frame.rows
    shared, constant = is_one(dense.shape[0]), is_one(dense.shape[1])
    if shared and constant:
        return dense[0]
    if shared:
        return dense[0].index_select(0, rows.row_index()[1])
    if constant:
        return segment_repeat(dense[:, 0], rows.offsets, rows.rows)
    return unpad(dense, rows.offsets, rows.rows)


def with_all_rows(values: Tensor, frame: Frame) -> Tensor:
    """Something that broadcasts against the frame's values, with their rank and their rows."""
    values = values[(None,) * (len(frame.layout.axes) - 1 - values.dim())]
    return values.expand(frame.rows.rows, *values.shape[1:])


def after_rows(values: Tensor, dims: list[int]) -> Tensor:
    """With these dims next to the rows, in this order."""
    return values.movedim(dims, list(range(1, len(dims) + 1)))


def zero_absent(values: Tensor, mask: Tensor) -> Tensor:
    """`where(mask, values, 0)`. On the CPU, masking the bits is four times as fast."""
    recorded = values.requires_grad and torch.is_grad_enabled()
    if recorded or not (values.dtype == torch.float32 and has_data(values) and values.is_cpu):
        return torch.where(mask, values, 0)
    return (values.view(torch.int32) & -mask.int()).view(torch.float32)


class _CropGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, mask: Tensor) -> Tensor:
        ctx.save_for_backward(mask)
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return zero_absent(gradient, *ctx.saved_tensors), None


def crop_gradient(values: Tensor, frame: Frame) -> Tensor:
    """Absent elements of an s axis hold anything, NaN included, and so may their gradients. Stop those."""
    if frame.columns is None or not values.requires_grad:
        return values
    return _CropGradient.apply(values, frame.column_mask())


def fill_absent(values: Tensor, frame: Frame, value: Any = 0) -> Tensor:
    """Give the absent elements of an s axis a known value."""
    return values if frame.columns is None else values.masked_fill(~frame.column_mask(), value)
