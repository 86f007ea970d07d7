"""Slices, selections and splits along any dim."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from njt.boundary import expose, like, noted_as_copy, unwrap, wrap, wrap_view
from njt.coordinates import row_numbers
from njt.cropping import arranged
from njt.errors import Unsupported
from njt.internals import Op
from njt.layout import layout
from njt.operands import in_frame, with_rows_along
from njt.routing import rule
from njt.rules.views import view_dense_dim
from njt.sizes import holds, surely, wrap_dim
from njt.structure import Frame, Ragged, Size, on_device, read_size
from njt.tensor import JaggedTensor
from njt_kernels.checks import has_data
from njt_kernels.ops.copy import segment_copy, select_segments

aten = torch.ops.aten


def along(x: JaggedTensor, dim: int, index: Any) -> Tensor:
    return x[(slice(None),) * dim + (index,)]


@rule("slice.Tensor")
def slice_(
    op: Op, x: JaggedTensor, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1
) -> Tensor:
    dim = wrap_dim(dim, x._frame.layout.ndim)
    axes, size = x._frame.layout.dims[dim], x.shape[dim]
    if axes == "d":
        return view_dense_dim(op, x, dim, start, end, step)
    if step <= 0:
        raise ValueError("slice step must be positive")
    start = 0 if start is None or holds(start <= -size) else start
    end = None if end is None or surely(end >= 2**62) or holds(end >= size) else end
    if surely(start == 0) and end is None and step == 1:
        return aten.alias(x)
    if axes == "b":
        return _slice_batch(x, start, end, step)
    if axes not in ("t", "s"):
        raise Unsupported("a slice of a merged dim would cut through sequences")
    description = f"the slice {start}:{end}"
    return noted_as_copy(x, description, lambda: _slice_rows(with_rows_along(x, dim), start, end, step))


def _slice_batch(x: JaggedTensor, start: Size, end: Size, step: Size) -> Tensor:
    own, rows, columns = x._frame
    if step != 1 or columns is not None or not has_data(rows.offsets):
        index = torch.arange(rows.batch, device="cpu")[start:end:step]
        return noted_as_copy(x, "a strided slice of the batch", lambda: select_sequences(x, index))
    first, last, _ = slice(start, end).indices(rows.batch)
    offsets = rows.host_offsets()[first : max(first, last) + 1]
    part = rows.resized(torch.from_numpy(offsets[1:] - offsets[:-1]), rows.max_length)
    return wrap_view(x, unwrap(x)[offsets[0] : offsets[-1]], Frame(own, part))


def _clamped(position: Size, lengths: Tensor) -> Tensor:
    return (lengths + position).clamp(min=0) if position < 0 else lengths.clamp(max=position)


def _slice_rows(x: JaggedTensor, start: Size, end: Size, step: Size) -> JaggedTensor:
    own, rows, columns = x._frame
    lengths = rows.nearest_lengths()
    first = _clamped(start, lengths)
    counts = ((lengths if end is None else _clamped(end, lengths)) - first + step - 1).clamp(min=0) // step
    width = rows.extent[:, :, start:end:step].shape[2]
    if start < 0 and end is not None and end >= 0:
        # Here a short sequence keeps more than a long one.
        width = torch.sym_max(width, (torch.sym_min(-start, end) + step - 1) // step)
    part, starts = rows.resized(counts, width), rows.offsets[:-1] + on_device(first, rows.device)
    if step == 1:
        return wrap(segment_copy(unwrap(x), starts, part.offsets, part.rows), Frame(own, part, columns))
    sequence, position = part.row_index()
    return wrap(unwrap(x).index_select(0, starts[sequence] + position * step), Frame(own, part, columns))


def select_sequences(x: JaggedTensor, index: Tensor) -> JaggedTensor:
    """`index_select` on the batch dim. T stays as it is."""
    own, rows, columns = x._frame
    values, offsets = select_segments(unwrap(x), rows.offsets, index)
    if columns is not None:
        lengths = columns.nearest_lengths()
        columns = columns.resized(lengths[index.to(lengths.device)], columns.max_length)
    return wrap(values, Frame(own, Ragged.of(offsets, rows.max_length, values.shape[0]), columns))


@rule("select.int")
def select(op: Op, x: JaggedTensor, dim: int, index: Size) -> Tensor:
    dim = wrap_dim(dim, x._frame.layout.ndim)
    axes, size = x._frame.layout.dims[dim], x.shape[dim]
    if axes == "d":
        return view_dense_dim(op, x, dim, index)
    if holds(index < -size) or holds(index >= size):
        raise IndexError(f"index {index} is out of bounds for dimension {dim} with size {size}")
    if axes == "b":
        return _sequence(x, index + size if index < 0 else index)
    if axes not in ("t", "s"):
        return along(x, dim, torch.full((1,), index, device=x.device)).squeeze(dim)
    return noted_as_copy(x, f"position {index}", lambda: _select_row(with_rows_along(x, dim), dim, index))


def _bounds(ragged: Ragged, i: Size) -> tuple[Size, Size]:
    """Where sequence i starts, and its length."""
    if has_data(ragged.offsets):
        start, end = ragged.host_offsets()[i : i + 2].tolist()
        return start, end - start
    return read_size(ragged.offsets[i]), read_size(ragged.offsets[i + 1] - ragged.offsets[i])


def _sequence(x: JaggedTensor, i: Size) -> Tensor:
    return _as_sequence(expose(x).narrow(0, *_bounds(x._frame.rows, i)), x._frame, i)


def _as_sequence(rows: Tensor, frame: Frame, i: Size) -> Tensor:
    own, _, columns = frame
    if columns is not None:
        rows = rows.narrow(own.stored_column, 0, _bounds(columns, i)[1])
    return rows if own.dims[:2] == ("b", "t") else arranged(rows[None], frame).squeeze(own.batch)


def _select_row(x: JaggedTensor, dim: int, index: Size) -> Tensor:
    own, rows, columns = x._frame
    sequences = torch.arange(rows.batch, device=rows.device)
    chosen = unwrap(x).index_select(0, row_numbers(rows, sequences, sequences.new_full((), index)))
    dense = arranged(chosen[:, None], x._frame).squeeze(dim)
    if columns is None:
        return dense
    kept = layout(each.replace("s", "t") for i, each in enumerate(own.dims) if i != dim)
    return in_frame(dense, Frame(kept, columns))


@rule("narrow.default")
def narrow(op: Op, x: JaggedTensor, dim: int, start: Size, length: Size) -> Tensor:
    size, end = x.shape[dim], start + length
    if length < 0 or not -size <= start <= size or end > (0 if start < 0 else size):
        raise RuntimeError(f"narrow: start ({start}) + length ({length}) exceeds dimension size ({size})")
    return aten.slice.Tensor(x, dim, start, None if start < 0 and end == 0 else end)


@rule("split.Tensor split.sizes split_with_sizes chunk tensor_split.sections tensor_split.indices")
def split(op: Op, x: JaggedTensor, cuts: Any, dim: int = 0) -> list[Tensor]:
    own, dim = x._frame.layout, wrap_dim(dim, x._frame.layout.ndim)
    if own.is_dense(dim):
        # As plain views the pieces share one node in autograd, and an unused one costs no padded zeros.
        return [wrap_view(x, each, x._frame) for each in op(unwrap(x), cuts, own.value_dim(dim))]
    if own.dims[dim] != "b" and op in (aten.chunk.default, aten.tensor_split.sections):
        raise Unsupported("equal parts of T are not equal parts of each sequence; split() takes a size")
    if op is aten.tensor_split.indices:
        return [aten.slice.Tensor(x, dim, *each) for each in zip([0, *cuts], [*cuts, None], strict=True)]
    sizes = [each.shape[0] for each in op(x._frame.rows.offsets.new_empty((x.shape[dim], 0)), cuts, 0)]
    ends = list(itertools.accumulate(sizes))
    return [aten.slice.Tensor(x, dim, end - size, end) for size, end in zip(sizes, ends, strict=True)]


@rule("hsplit vsplit dsplit")
def named_split(op: Op, x: JaggedTensor, cuts: Any) -> Sequence[Tensor]:
    dim = {aten.vsplit: 0, aten.hsplit: min(1, x.dim() - 1), aten.dsplit: 2}[op.overloadpacket]
    if isinstance(cuts, int) and x.shape[dim] % cuts:
        raise RuntimeError(f"the size of dim {dim}, {x.shape[dim]}, is not divisible by {cuts}")
    return torch.tensor_split(x, cuts, dim)


@rule("unbind.int")
def unbind(op: Op, x: JaggedTensor, dim: int = 0) -> list[Tensor]:
    own, rows, _ = frame = x._frame
    dim = wrap_dim(dim, own.ndim)
    if own.is_dense(dim):
        return [
            wrap_view(x, each, frame.laid_out(own.without([dim])))
            for each in op(unwrap(x), own.value_dim(dim))
        ]
    if own.dims[dim] != "b" or not has_data(rows.offsets):
        return [x.select(dim, i) for i in range(x.shape[dim])]
    pieces = expose(x).split_with_sizes(np.diff(rows.host_offsets()).tolist())
    return [_as_sequence(each, frame, i) for i, each in enumerate(pieces)]


@rule("index_select")
def index_select(op: Op, x: Tensor, dim: int, index: Tensor) -> Tensor:
    dim = wrap_dim(dim, x.dim())
    if index.dim() > 1:
        raise IndexError(f"index_select: the index must be a vector, but has shape {tuple(index.shape)}")
    if isinstance(x, JaggedTensor) and not isinstance(index, JaggedTensor):
        own = x._frame.layout
        if own.is_dense(dim):
            return like(x, op(unwrap(x), own.value_dim(dim), index))
        if own.dims[dim] == "b":
            return select_sequences(x, index.reshape(-1))
    return along(x, dim, torch.atleast_1d(index))  # type: ignore[arg-type]
