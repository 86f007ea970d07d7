"""Copying ranges of rows: selections, slices and permutations of sequences."""

import functools
from typing import Any

import torch
from torch import Tensor

from njt_kernels import checks, metadata
from njt_kernels.library import Primitive, gradient, primitive
from njt_kernels.ops.offsets import check_integers, select_offsets

_SIGNATURE = "(Tensor values, Tensor starts, Tensor offsets, SymInt rows) -> Tensor"


def _check_ranges(op: str, starts: Tensor, offsets: Tensor, rows: int, limit: int) -> None:
    checks.check_size(op, "rows", rows)
    checks.check_size(op, "rows", limit)
    checks.check_offsets(op, offsets, rows, starts.device)
    check_integers(op, "starts", starts)
    checks.check_equal(op, "starts, one for each segment", starts.shape[0], offsets.shape[0] - 1)


def _check(op: str, values: Tensor, starts: Tensor, offsets: Tensor, rows: int) -> None:
    checks.check_rank(op, "values", values, 1)
    if starts.device != values.device:
        raise ValueError(f"{op}: starts are on {starts.device} but the values are on {values.device}")
    packed, limit = (rows, values.shape[0]) if op == "segment_copy" else (values.shape[0], rows)
    _check_ranges(op, starts, offsets, packed, limit)


@primitive(
    "(Tensor starts, Tensor offsets, SymInt rows, SymInt limit) -> Tensor",
    check=functools.partial(_check_ranges, "range_rows"),
)
def range_rows(starts: Tensor, offsets: Tensor, rows: int, limit: int) -> Tensor:
    """`(rows,)` int64: the rows that `segment_copy` reads, which must lie below `limit`."""
    return offsets.new_empty(rows)


@primitive(_SIGNATURE, check=functools.partial(_check, "segment_copy"))
def segment_copy(values: Tensor, starts: Tensor, offsets: Tensor, rows: int) -> Tensor:
    """`(rows, ...)`, cut by `offsets`: segment i is `values[starts[i] : starts[i] + length_i]`.

    The ranges may repeat or overlap. Each must lie within `values`, unless it is empty.
    """
    return values.new_empty((rows, *values.shape[1:]))


@primitive(_SIGNATURE, check=functools.partial(_check, "segment_scatter"))
def segment_scatter(values: Tensor, starts: Tensor, offsets: Tensor, rows: int) -> Tensor:
    """`(rows, ...)` zeros, plus segment i of `values` at row `starts[i]`: the adjoint of `segment_copy`.

    On a GPU overlaps sum in an order that varies, unless `torch.use_deterministic_algorithms` is on.
    """
    return values.new_empty((rows, *values.shape[1:]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, starts, offsets, _ = inputs
    ctx.rows = values.shape[0]
    ctx.save_for_backward(starts, offsets)


def _backward(adjoint: Primitive, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return adjoint(grad, *ctx.saved_tensors, ctx.rows), None, None, None


gradient(segment_copy, functools.partial(_backward, segment_scatter), save=_save)
gradient(segment_scatter, functools.partial(_backward, segment_copy), save=_save)


def select_segments(
    values: Tensor, offsets: Tensor, index: Tensor, rows: int | None = None, max_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """The values and owned offsets of the sequences `index`, which may repeat and may be on the CPU.

    `rows` and `max_length` are checked. The device is read only to learn `rows`: when it is not given, and
    the offsets or the index are not known on the host.
    """
    starts, selected = select_offsets(offsets, index, values.shape[0], rows, max_length)
    return segment_copy(values, starts, selected, _row_count(selected) if rows is None else rows), selected


def _row_count(offsets: Tensor) -> Any:
    if torch.compiler.is_compiling() or not checks.has_data(offsets):
        return offsets[-1].item()
    return int(metadata.host_offsets(offsets)[-1])
