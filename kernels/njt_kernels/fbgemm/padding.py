"""Jagged values to padded tensors and back, one level of offsets at a time."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from njt_kernels import checks, elements
from njt_kernels.elements import Scalar
from njt_kernels.fbgemm.composite import composite, is_running, known_entries, last_entry
from njt_kernels.fbgemm.windows import Window, check_levels, check_padded, window, windows
from njt_kernels.ops.integers import checked_entries
from njt_kernels.ops.offsets import check_level, copy_offsets
from njt_kernels.ops.padding import pad, unpad


def _pad_level(op: str, values: Tensor, offsets: Tensor, length: int, fill: Scalar) -> Tensor:
    total = values.shape[0]
    if values.requires_grad or known_entries(offsets) is not None:
        rows = window(op, offsets, total, values.device)
        return pad(rows.enter(values, fill), rows.offsets, length, fill)
    # Two more sequences take any spare rows. That moves none, but its gradient would copy the padded tensor.
    check_level(op, offsets)
    checked = checked_entries(offsets, 0, total, True, op, "offsets")
    extended = torch.cat([checked.new_zeros(1), checked, checked.new_full((1,), total)])
    return pad(values, copy_offsets(extended, values.device, total), length, fill)[1:-1]


@composite(
    "(Tensor values, Tensor[] offsets, SymInt[] max_lengths, Scalar padding_value=0) -> Tensor",
    also="jagged_to_padded_dense_forward",
)
def jagged_to_padded_dense(
    values: Tensor, offsets: Sequence[Tensor], max_lengths: Sequence[int], padding_value: Scalar = 0
) -> Tensor:
    """`(N, ...)` to `(B, *max_lengths, ...)`. Longer sequences keep their first rows."""
    op = "jagged_to_padded_dense"
    checks.check_rank(op, "values", values, 1)
    check_levels(op, offsets)
    checks.check_equal(op, "max_lengths, one for each level of offsets", len(max_lengths), len(offsets))
    if (
        isinstance(padding_value, float)
        and elements.is_integer(values.dtype)
        and math.isfinite(padding_value)
    ):
        padding_value = int(padding_value)
    elements.check_scalar(op, padding_value, values.dtype)
    for level, length in zip(reversed(offsets), reversed(max_lengths), strict=True):
        values = _pad_level(op, values, level, length, padding_value)
    return values


@composite("(Tensor values, Tensor offsets, SymInt max_sequence_length, Scalar padding_value) -> Tensor")
def jagged_1d_to_dense(
    values: Tensor, offsets: Tensor, max_sequence_length: int, padding_value: Scalar
) -> Tensor:
    """`(N,)` to `(B, max_sequence_length)`."""
    return jagged_to_padded_dense(values, [offsets], [max_sequence_length], padding_value)


@composite("(Tensor values, Tensor offsets, SymInt max_sequence_length) -> Tensor")
def jagged_2d_to_dense(values: Tensor, offsets: Tensor, max_sequence_length: int) -> Tensor:
    """`(N, D)` to `(B, max_sequence_length, D)`, padded with zeros."""
    return jagged_to_padded_dense(values, [offsets], [max_sequence_length])


def unpad_levels(dense: Tensor, levels: Sequence[Window]) -> Tensor:
    """Replace the first two dims of `dense` by rows, once for each level. Rows with no slot are zero."""
    for level in levels:
        dense = level.leave(unpad(dense, level.offsets, level.rows))
    return dense


@composite("(Tensor dense, Tensor[] x_offsets, SymInt? total_L=None) -> Tensor")
def dense_to_jagged_forward(dense: Tensor, x_offsets: Sequence[Tensor], total_L: int | None = None) -> Tensor:
    """`(B, L1, ..., Lk, ...)` to `(total_L, ...)`. Without `total_L`, the last offset is read."""
    op = "dense_to_jagged"
    check_padded(op, "dense", dense, x_offsets)
    if total_L is None:
        check_level(op, x_offsets[-1])
        if is_running(x_offsets[-1]) and known_entries(x_offsets[-1]) is None:
            x_offsets = [*x_offsets[:-1], x_offsets[-1].cpu()]
        total_L = last_entry(x_offsets[-1])
    checks.check_size(op, "total_L, by default the last offset,", total_L)
    return unpad_levels(dense, windows(op, x_offsets, total_L, dense.device))


@composite("(Tensor dense, Tensor[] x_offsets, SymInt? total_L=None) -> (Tensor, Tensor[])")
def dense_to_jagged(
    dense: Tensor, x_offsets: list[Tensor], total_L: int | None = None
) -> tuple[Tensor, list[Tensor]]:
    """The values of `dense_to_jagged_forward`, and the offsets."""
    return dense_to_jagged_forward(dense, x_offsets, total_L), x_offsets


@composite("(Tensor grad_output, Tensor[] offsets, SymInt total_L) -> Tensor")
def jagged_to_padded_dense_backward(grad_output: Tensor, offsets: Sequence[Tensor], total_L: int) -> Tensor:
    """The gradient of the values of `jagged_to_padded_dense`."""
    return dense_to_jagged_forward(grad_output, offsets, total_L)
