"""Indexing by tensors. Indices are padded coordinates, and only real elements can be reached."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from njt.assertions import require
from njt.boundary import like, rows_of, unwrap, wrap
from njt.coordinates import coordinates, in_range, row_numbers
from njt.cropping import after_rows, crop_gradient, fill_absent
from njt.errors import Unsupported
from njt.internals import Op
from njt.layout import layout
from njt.operands import common_frame, in_frame, in_rows, joined_frame, raggeds_by_dim
from njt.routing import rule
from njt.rules.slicing import select_sequences
from njt.sizes import holds, is_one, wrap_dim
from njt.structure import Frame, on_device
from njt.tensor import JaggedTensor, make
from njt_kernels.checks import has_data

# By the dim that each one indexes.
Indices = dict[int, Any]


@rule("nonzero")
def nonzero(op: Op, x: Any) -> Tensor:
    own = x._frame.layout
    found = op(rows_of(x)).unbind(1)
    places = torch.stack([unwrap(coordinates(x, [dim]))[found] for dim in range(own.ndim)], 1)
    if own.axes.startswith("bt"):
        return places
    return places[unwrap(coordinates(x, range(own.ndim)))[found].argsort()]


@rule("masked_select")
def masked_select(op: Op, x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x[mask]


@rule("index.Tensor")
def index(op: Op, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    given = _by_dim(x, indices)
    if isinstance(x, JaggedTensor) and len(given) == 1:
        ((dim, only),) = given.items()
        if (quick := _quick_index(x, dim, only)) is not None:
            return quick
    numbers: Indices = {}
    for dim, each in given.items():
        parts = _true_places(x, dim, each) if each.dtype == torch.bool else [each]
        numbers.update(enumerate(parts, dim))
    return take(x, numbers)


def _by_dim(x: Tensor, indices: Sequence[Tensor | None]) -> Indices:
    given, dim = {}, 0
    for each in indices:
        if each is not None:
            each = each.bool() if each.dtype == torch.uint8 else each
            if each.is_floating_point() or each.is_complex():
                raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
            given[dim] = each
        dim += each.dim() if each is not None and each.dtype == torch.bool else 1
    if dim > x.dim():
        raise IndexError(f"too many indices for a tensor of {x.dim()} dims")
    return given


def _quick_index(x: JaggedTensor, dim: int, only: Tensor) -> Tensor | None:
    """Choosing sequences, and choosing rows by a jagged mask."""
    own, rows, columns = x._frame
    if isinstance(only, JaggedTensor):
        leading = only._frame.layout.dims
        in_order = own.axes.startswith("bt") and own.dims[: len(leading)] == leading
        if only.dtype != torch.bool or dim or columns or not in_order:
            return None
        rows.joined(only._frame.rows)
        return unwrap(x)[unwrap(only)]
    if own.dims[dim] != "b" or only.dim() != 1:
        return None
    if only.dtype == torch.bool:
        return select_sequences(x, _true_places(x, dim, only)[0])
    return select_sequences(x, torch.where((only < 0) & (only >= -rows.batch), only + rows.batch, only))


def _true_places(x: Tensor, dim: int, mask: Tensor) -> Sequence[Tensor]:
    """A mask that covers the batch and ragged dims is cropped to each sequence."""
    covered = range(dim, dim + mask.dim())
    if isinstance(x, JaggedTensor) and {x._frame.layout.batch, x._frame.layout.ragged} <= set(covered):
        frame = x._frame.laid_out(layout(x._frame.layout.dims[dim : covered.stop]))
        if isinstance(mask, JaggedTensor):
            return in_frame(mask, joined_frame(frame, mask._frame)).nonzero().unbind(1)
        if mask.shape == x.shape[dim : covered.stop]:
            return in_frame(on_device(mask, x.device), frame).nonzero().unbind(1)
    if mask.shape != x.shape[dim : covered.stop]:
        raise IndexError(
            f"a mask of shape {tuple(mask.shape)} does not fit dim {dim} of shape {tuple(x.shape)}"
        )
    return mask.nonzero().unbind(1)


def take(x: Tensor, indices: Indices) -> Tensor:
    """Advanced indexing by integers."""
    indices = {dim: on_device(each, x.device).long() for dim, each in sorted(indices.items())}
    rank, first = max(each.dim() for each in indices.values()), min(indices)
    adjacent = max(indices) - first + 1 == len(indices)
    # Name the result's dims: those of the indices are negative.
    rest = [dim for dim in range(x.dim()) if dim not in indices]
    found = list(range(-rank, 0))
    wanted = [*rest[:first], *found, *rest[first:]] if adjacent else [*found, *rest]
    if isinstance(x, JaggedTensor):
        own = x._frame.layout
        if own.ragged in indices and own.batch in rest:
            # Each sequence is indexed in its own way, so the batch dim joins the indices.
            indices[own.batch] = torch.arange(x.shape[own.batch], device=x.device).view(-1, *[1] * rank)
            rest.remove(own.batch)
            found.insert(0, own.batch)
        result = _take_jagged(x, _spanning(x, indices))
    else:
        result = _take_values(x.movedim(list(indices), list(range(len(indices)))), list(indices.values()))
    have = [*found, *rest]
    return result if have == wanted else result.permute([have.index(each) for each in wanted]).contiguous()


def _take_values(source: Tensor, indices: list[Tensor]) -> Tensor:
    """Index the first dims of a plain tensor."""
    if not any(isinstance(each, JaggedTensor) for each in indices):
        return source[tuple(indices)]
    frame = common_frame(indices)
    values = source[tuple(_aligned(each, frame) for each in indices)]
    return _in_index_frame(values, frame)


def _aligned(index: Tensor, frame: Frame) -> Tensor:
    return fill_absent(in_rows(index, frame), frame)


def _in_index_frame(values: Tensor, frame: Frame) -> JaggedTensor:
    frame = frame.laid_out(frame.layout.with_value_rank(values.dim()))
    return wrap(crop_gradient(values, frame), frame)


def _take_jagged(x: JaggedTensor, indices: Indices) -> Tensor:
    """The dims of the indices come first in the result."""
    own, rows, columns = x._frame
    jagged = {dim for dim in range(own.ndim) if not own.is_dense(dim)}
    any_jagged_index = any(isinstance(each, JaggedTensor) for each in indices.values())
    if not jagged & indices.keys() and not any_jagged_index:
        stored = own.value_dims(indices)
        values = after_rows(unwrap(x), stored)[(slice(None), *indices.values())]
        rank = max(each.dim() for each in indices.values())
        return like(x, values, layout(("d",) * rank + own.without(list(indices)).dims))
    if not jagged <= indices.keys():
        raise Unsupported("an index that varies with the batch needs an index on each batch and ragged dim")
    frame = common_frame(list(indices.values())) if any_jagged_index else None
    by_slot: Indices = {}
    for dim, each in indices.items():
        by_slot.update(_by_slot(x, dim, each if frame is None else _aligned(each, frame)))
    sequence, position = in_range(by_slot.pop(0), rows.batch, "the batch"), by_slot.pop(1)
    if columns is not None and own.column is not None:
        slot = own.slots[own.column][0]
        by_slot[slot] = row_numbers(columns, sequence, by_slot[slot]) - columns.offsets[sequence]
    source = after_rows(unwrap(x), [slot - 1 for slot in by_slot])
    values = source[(row_numbers(rows, sequence, position), *by_slot.values())]
    return values if frame is None else _in_index_frame(values, frame)


def _by_slot(x: JaggedTensor, dim: int, index: Tensor) -> Indices:
    """An index into a dim, as one into each of its axes."""
    slots, sizes = x._frame.layout.slots[dim], x._frame.axis_sizes(x._values)
    if len(slots) == 1:
        return {slots[0]: index}
    # The position keeps the sign of the index, so that it counts from each sequence's own end.
    if not (x._frame.layout.is_interleaved and dim == x._frame.layout.ragged):
        index = in_range(index, x.shape[dim], f"dim {dim}")
    parts = {}
    for slot in reversed(slots[1:]):
        index, parts[slot] = index // sizes[slot], index % sizes[slot]
    return {**parts, slots[0]: index}


def _spanning(x: JaggedTensor, indices: Indices) -> Indices:
    """Where `arange(T)` indexes the ragged dim, it stands for each sequence's own positions."""
    own, rows, _ = x._frame
    unmerged = (own.dims[own.batch], own.dims[own.ragged]) == ("b", "t")
    if not (unmerged and {own.batch, own.ragged} <= indices.keys()):
        return indices
    sequences, positions = indices[own.batch], indices[own.ragged]
    if isinstance(sequences, JaggedTensor) or isinstance(positions, JaggedTensor) or is_one(rows.max_length):
        return indices
    rank = max(each.dim() for each in indices.values())
    ragged, batch = _varying(positions, rank), _varying(sequences, rank)
    if is_one(sequences.numel()):
        batch = [dim for dim in range(rank - sequences.dim(), rank) if dim not in ragged][:1]
    if len(ragged) != 1 or len(batch) != 1 or ragged == batch or not _is_arange(positions, rows.max_length):
        return indices
    chosen = x.positions()
    if not _is_arange(sequences, rows.batch):
        chosen = chosen[sequences.flatten()]  # type: ignore[assignment]
    axes = layout({batch[0]: "b", ragged[0]: "t"}.get(dim, "d") for dim in range(rank))
    positions = make(unwrap(chosen).view(-1, *[1] * (rank - 2)), chosen._frame.laid_out(axes))
    return {**indices, own.ragged: positions}


def _varying(index: Tensor, rank: int) -> list[int]:
    return [dim + rank - index.dim() for dim, size in enumerate(index.shape) if not is_one(size)]


def _is_arange(index: Tensor, size: Any) -> bool:
    if not holds(index.numel() == size):
        return False
    same = index.flatten() == torch.arange(size, device=index.device)
    if has_data(index):
        return bool(same.all())
    message = "under torch.compile, an index as long as the batch or ragged dim must be arange()"
    require(same, IndexError, message)
    return True


@rule("gather")
def gather(op: Op, x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if index.dim() != x.dim():
        raise RuntimeError("gather: the index must have as many dims as the input")
    dim = wrap_dim(dim, x.dim())
    if isinstance(x, JaggedTensor):
        own = x._frame.layout
        whole = all(holds(index.shape[d] == x.shape[d]) for d in range(own.ndim) if not own.is_dense(d))
        if own.is_dense(dim) and (whole or (isinstance(index, JaggedTensor) and index._frame.layout is own)):
            frame = common_frame([x, index])
            values = op(in_rows(x, frame), own.value_dim(dim), _aligned(index, frame))
            return wrap(crop_gradient(values, frame), frame)
        if own.column is not None and dim in (own.ragged, own.column) and not isinstance(index, JaggedTensor):
            kept = own.column if dim == own.ragged else own.ragged
            axes = layout("t" if d == kept else "d" if d == dim else each for d, each in enumerate(own.dims))
            index = in_frame(index, Frame(axes, raggeds_by_dim(x._frame)[kept]))
    others = {
        d: torch.arange(size, device=x.device).view(-1, *[1] * (x.dim() - 1 - d))
        for d, size in enumerate(index.shape)
    }
    return take(x, {**others, dim: index})


@rule("take_along_dim")
def take_along_dim(op: Op, x: Tensor, index: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return x.flatten()[index.flatten()]
    dim = wrap_dim(dim, x.dim())
    shape = [-1 if d == dim or not is_one(size) else x.shape[d] for d, size in enumerate(index.shape)]
    source = [-1 if d == dim or not is_one(size) else index.shape[d] for d, size in enumerate(x.shape)]
    return x.expand(source).gather(dim, index.expand(shape))


@rule("take")
def take_flat(op: Op, x: Tensor, index: Tensor) -> Tensor:
    return x.flatten()[index]
