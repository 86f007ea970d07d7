"""Sums, softmax and matrix products down each segment.

Rows from position `max_L` on count for nothing, whatever they hold, and are zero in a jagged result.
"""

import math

import torch
from torch import Tensor

from njt_kernels import checks, elements
from njt_kernels.entries import INT64_MAX
from njt_kernels.fbgemm.composite import check_dims, composite
from njt_kernels.fbgemm.windows import Window, keep_rows, window
from njt_kernels.ops.integers import checked_entries
from njt_kernels.ops.matmul import segment_matmul, segment_outer
from njt_kernels.ops.padding import unpad
from njt_kernels.ops.reduce import segment_reduce
from njt_kernels.ops.softmax import segment_softmax

_NARROW = 4


def _first_rows(op: str, values: Tensor, offsets: Tensor, max_L: int) -> tuple[Window, Tensor | None]:
    checks.check_size(op, "max_L", max_L)
    rows = window(op, offsets, values.shape[0], values.device)
    return rows, rows.within(max_L)


@composite("(SymInt batch_size, Tensor csr_seg, Tensor values) -> Tensor")
def segment_sum_csr(batch_size: int, csr_seg: Tensor, values: Tensor) -> Tensor:
    """The sums of the flattened values between the boundaries `csr_seg * batch_size`."""
    op, values = "segment_sum_csr", values.flatten()
    checks.check_size(op, "batch_size", batch_size)
    if batch_size != 1:
        last = values.shape[0] // batch_size if batch_size else INT64_MAX
        csr_seg = checked_entries(csr_seg, 0, last, True, op, "csr_seg") * batch_size
    rows = window(op, csr_seg, values.shape[0], values.device)
    if not elements.is_integer(values.dtype) or values.itemsize == 8:
        return segment_reduce(rows.enter(values), rows.offsets, "sum")
    sums, limits = segment_reduce(rows.enter(values).long(), rows.offsets, "sum"), torch.iinfo(values.dtype)
    checked = checked_entries(sums, limits.min, limits.max, False, op, f"the {values.dtype} sum")
    return checked.to(values.dtype)


@composite("(Tensor values, Tensor x_offsets, SymInt max_L) -> (Tensor, Tensor)")
def jagged_softmax(values: Tensor, x_offsets: Tensor, max_L: int) -> tuple[Tensor, Tensor]:
    """The softmax down each segment, column by column, and the offsets."""
    op = "jagged_softmax"
    checks.check_rank(op, "values", values, 1)
    if not values.is_floating_point():
        raise TypeError(f"{op}: the values must be real floating point, got {values.dtype}")
    rows, used = _first_rows(op, values, x_offsets, max_L)
    weights = segment_softmax(keep_rows(rows.enter(values), used, -math.inf), rows.offsets)
    return rows.leave(keep_rows(weights, used)), x_offsets


@composite("(Tensor x_values, Tensor x_offsets, Tensor y, SymInt max_L) -> (Tensor, Tensor)")
def jagged_dense_bmm(x_values: Tensor, x_offsets: Tensor, y: Tensor, max_L: int) -> tuple[Tensor, Tensor]:
    """`x (N, K)` times its segment's matrix in `y (B, K, M)`, and the offsets."""
    op = "jagged_dense_bmm"
    check_dims(op, "x_values", x_values, 2)
    check_dims(op, "y", y, 3)
    rows, used = _first_rows(op, x_values, x_offsets, max_L)
    checks.check_equal(op, "matrices in y, one for each sequence", y.shape[0], x_offsets.shape[0] - 1)
    checks.check_equal(op, "rows in each matrix of y", y.shape[1], x_values.shape[1])
    x = keep_rows(rows.enter(x_values), used)
    product = segment_matmul(x.unsqueeze(1), rows.offsets, y.unsqueeze(1)).squeeze(1)
    return rows.leave(keep_rows(product, used)), x_offsets


@composite("(Tensor x_values, Tensor y_values, Tensor x_offsets, SymInt max_L) -> Tensor")
def jagged_jagged_bmm(x_values: Tensor, y_values: Tensor, x_offsets: Tensor, max_L: int) -> Tensor:
    """`x.T @ y` for each segment of `x (N, K)` and `y (N, M)`, as `(B, K, M)`."""
    op = "jagged_jagged_bmm"
    check_dims(op, "x_values", x_values, 2)
    check_dims(op, "y_values", y_values, 2)
    checks.check_equal(op, "rows in y_values", y_values.shape[0], x_values.shape[0])
    rows, used = _first_rows(op, x_values, x_offsets, max_L)
    x, y = (keep_rows(rows.enter(each), used).unsqueeze(1) for each in (x_values, y_values))
    return segment_outer(x, y, rows.offsets).squeeze(1)


def _weighted_sums(weights: Tensor, values: Tensor, offsets: Tensor) -> Tensor:
    """For `weights (N, H, 1)` and `values (N, H, D)`. Narrow rows would leave a product's tiles empty."""
    dtype = values.dtype
    if (values.shape[2] < _NARROW) is True and dtype.is_floating_point and weights.dtype == dtype:
        return segment_reduce(weights.to(elements.accumulator(dtype)) * values, offsets, "sum").to(dtype)
    return segment_outer(weights, values, offsets)


@composite("(Tensor v, Tensor a_values, Tensor a_offsets) -> Tensor")
def batched_dense_vec_jagged_2d_mul(v: Tensor, a_values: Tensor, a_offsets: Tensor) -> Tensor:
    """`(B * H, D)`: each segment's rows of `a (N, H * D)`, summed with the weights `v (B * H, L)`."""
    op = "batched_dense_vec_jagged_2d_mul"
    check_dims(op, "v", v, 2)
    check_dims(op, "a_values", a_values, 2)
    rows, used = _first_rows(op, a_values, a_offsets, v.shape[1])
    batch = a_offsets.shape[0] - 1
    heads = torch.sym_max(v.shape[0] // torch.sym_max(batch, 1), 1)
    width = a_values.shape[1] // heads
    checks.check_equal(op, "rows in v, as many for each sequence", v.shape[0], batch * heads)
    checks.check_equal(op, "columns in a_values, as many for each head", a_values.shape[1], heads * width)
    weights = unpad(v.reshape(batch, heads, v.shape[1]).mT.contiguous(), rows.offsets, rows.rows)
    a = keep_rows(rows.enter(a_values), used).reshape(rows.rows, heads, width)
    return _weighted_sums(keep_rows(weights, used).unsqueeze(2), a, rows.offsets).view(batch * heads, width)
