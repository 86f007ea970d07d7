"""Jagged values plus or times padded tensors. Dtypes promote, and the dims of a row broadcast."""

from collections.abc import Sequence

import torch
from torch import Tensor

from njt_kernels import checks
from njt_kernels.fbgemm.composite import check_dims, composite
from njt_kernels.fbgemm.padding import jagged_to_padded_dense, unpad_levels
from njt_kernels.fbgemm.windows import Window, check_padded, keep_rows, windows
from njt_kernels.ops.padding import combine

_JAGGED_OUTPUT = "(Tensor x_values, Tensor[] x_offsets, Tensor y) -> (Tensor, Tensor[])"


def _check_operands(op: str, x: Tensor, offsets: Sequence[Tensor], *padded: Tensor) -> None:
    checks.check_rank(op, "x_values", x, 1)
    for y in padded:
        check_padded(op, "y", y, offsets)
        check_dims(op, "y", y, x.dim() + len(offsets))


def _levels(op: str, x: Tensor, offsets: Sequence[Tensor]) -> list[Window]:
    """FBGEMM takes no spare rows here either, and moving the rows would triple the work."""
    return windows(op, offsets, x.shape[0], x.device, movable=False)


def _combine(x: Tensor, levels: Sequence[Window], y: Tensor, how: str) -> Tensor:
    *outer, last = levels
    y = unpad_levels(y, outer)
    if last.is_whole and x.dtype == y.dtype and x.shape[1:] == y.shape[2:]:
        return combine(x, last.offsets, y, how)
    rows = unpad_levels(y, [last])
    return x + rows if how == "add" else x * rows


def _has_slot(levels: Sequence[Window], y: Tensor) -> Tensor | None:
    """Which rows meet a row of `y`, or None for all."""
    slots = y.shape[: len(levels) + 1]
    if all(level.is_whole and level.fits(length) for level, length in zip(levels, slots[1:], strict=True)):
        return None
    return unpad_levels(y.new_ones((), dtype=torch.bool).expand(slots), levels)


@composite(_JAGGED_OUTPUT)
def jagged_dense_elementwise_add_jagged_output(
    x_values: Tensor, x_offsets: list[Tensor], y: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The values of `x + y`, and the offsets. Rows that `y` is too short for stay as they are."""
    op = "jagged_dense_elementwise_add_jagged_output"
    _check_operands(op, x_values, x_offsets, y)
    return _combine(x_values, _levels(op, x_values, x_offsets), y, "add"), x_offsets


@composite("(Tensor x_values, Tensor[] x_offsets, Tensor y_0, Tensor y_1) -> (Tensor, Tensor[])")
def jagged_dense_dense_elementwise_add_jagged_output(
    x_values: Tensor, x_offsets: list[Tensor], y_0: Tensor, y_1: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The values of `(x + y_0) + y_1`, and the offsets."""
    op = "jagged_dense_dense_elementwise_add_jagged_output"
    _check_operands(op, x_values, x_offsets, y_0, y_1)
    levels = _levels(op, x_values, x_offsets)
    return _combine(_combine(x_values, levels, y_0, "add"), levels, y_1, "add"), x_offsets


@composite("(Tensor x_values, Tensor[] x_offsets, Tensor y) -> Tensor")
def jagged_dense_elementwise_add(x_values: Tensor, x_offsets: list[Tensor], y: Tensor) -> Tensor:
    """`x`, padded with zeros or cut to the shape of `y`, plus `y`."""
    _check_operands("jagged_dense_elementwise_add", x_values, x_offsets, y)
    padded = jagged_to_padded_dense(x_values, x_offsets, y.shape[1 : len(x_offsets) + 1])
    return padded.add_(y) if (padded.dtype, padded.shape) == (y.dtype, y.shape) else padded + y


@composite(_JAGGED_OUTPUT)
def jagged_dense_elementwise_mul(
    x_values: Tensor, x_offsets: list[Tensor], y: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The values of `x * y`, and the offsets. Rows that `y` is too short for are zero, even infinite ones."""
    op = "jagged_dense_elementwise_mul"
    _check_operands(op, x_values, x_offsets, y)
    levels = _levels(op, x_values, x_offsets)
    return _combine(keep_rows(x_values, _has_slot(levels, y)), levels, y, "mul"), x_offsets
