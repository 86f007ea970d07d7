"""Brings the operands of an op to one frame."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from njt.assertions import require
from njt.boundary import unwrap, wrap
from njt.cropping import crop, crop_gradient, padded, with_all_rows
from njt.errors import Unsupported
from njt.layout import Layout, layout
from njt.sizes import holds, is_one
from njt.structure import Frame, Ragged
from njt.tensor import JaggedTensor
from njt_kernels.ops.padding import pad


def common_frame(operands: Sequence[Any]) -> Frame:
    """The frame of the result of broadcasting these together. Raises unless their lengths agree."""
    tensors = [each for each in operands if isinstance(each, Tensor)]
    ndim = max(each._frame.layout.ndim if type(each) is JaggedTensor else each.dim() for each in tensors)
    frames = [each._frame for each in tensors if type(each) is JaggedTensor]
    frame, *others = (_with_rank(each, ndim) for each in frames)
    for other in others:
        frame = joined_frame(frame, other)
    return frame


def with_single_rows_dense(operands: Sequence[Any]) -> list[Any]:
    """Where T is 1, as in `x[:, :1]`, a batch broadcasts along longer sequences as a dense tensor does."""
    if not any(map(_has_single_rows, operands)):
        return list(operands)
    full = (x for x in operands if type(x) is JaggedTensor and not _has_single_rows(x))
    longer = {place: ragged for x in full for place, ragged in _raggeds_by_place(x).items()}
    return [_dense_if_single(x, longer) if _has_single_rows(x) else x for x in operands]


def _has_single_rows(x: Any) -> bool:
    if type(x) is not JaggedTensor:
        return False
    _, rows, columns = x._frame
    return is_one(rows.max_length) or (columns is not None and is_one(columns.max_length))


def _raggeds_by_place(x: JaggedTensor) -> dict[tuple[int, int], Ragged]:
    """By the batch dim and their own, counted from the end as broadcasting does."""
    own = x._frame.layout
    return {(own.batch - own.ndim, dim - own.ndim): each for dim, each in raggeds_by_dim(x._frame).items()}


def _dense_if_single(x: JaggedTensor, longer: dict[tuple[int, int], Ragged]) -> Tensor:
    raggeds = _raggeds_by_place(x)
    if not all(
        place in longer and holds(each.batch == longer[place].batch) for place, each in raggeds.items()
    ):
        return x
    if not any(is_one(x.shape[dim]) for _, dim in raggeds):
        return x
    for place, ragged in raggeds.items():
        if is_one(x.shape[place[1]]):
            message = "sequence {at} has no rows in one batch and some in the other"
            require((ragged.lengths() > 0) | (longer[place].lengths() == 0), ValueError, message)
        else:
            ragged.joined(longer[place])
    return padded(unwrap(x), x._frame)


def _with_rank(frame: Frame, ndim: int) -> Frame:
    return frame if frame.layout.ndim == ndim else frame.laid_out(frame.layout.with_rank(ndim))


def joined_frame(a: Frame, b: Frame) -> Frame:
    if a.layout is b.layout:
        columns = a.columns and b.columns and a.columns.joined(b.columns)
        rows = a.rows.joined(b.rows)
        return a if rows is a.rows and columns is a.columns else Frame(a.layout, rows, columns)
    if not _fits(a.layout, b.layout):
        for kept, other in ((a, b), (b, a)) if a.columns or not b.columns else ((b, a),):
            if _can_be_cropped(other, kept):
                return kept
        raise Unsupported("their batch or ragged dims are in different places")
    raggeds = raggeds_by_dim(a)
    for dim, ragged in raggeds_by_dim(b).items():
        raggeds[dim] = raggeds[dim].joined(ragged) if dim in raggeds else ragged
    lead = a if a.columns else b if b.columns else min(a, b, key=lambda each: each.layout.ragged)
    rows = raggeds.pop(lead.layout.ragged)
    ((dim, columns),) = raggeds.items()
    if not holds(rows.batch == columns.batch):
        raise ValueError(f"the batches hold {rows.batch} and {columns.batch} sequences")
    return Frame(lead.layout.replace(dim, "s"), rows, columns)


def _can_be_cropped(frame: Frame, to: Frame) -> bool:
    """A view that makes several dims of size 1 may have picked the wrong one as the batch or ragged dim."""
    if not frame.is_degenerate():
        return False
    there = raggeds_by_dim(to)
    for dim, ragged in raggeds_by_dim(frame).items():
        if dim in there:
            interleaved = "td" in frame.layout.dims[dim] + " " + to.layout.dims[dim]
            if interleaved and not holds(ragged.max_length == there[dim].max_length):
                return False
            there[dim].joined(ragged)
        elif not ragged.is_full():
            return False
    return True


def raggeds_by_dim(frame: Frame) -> dict[int, Ragged]:
    found = {frame.layout.ragged: frame.rows}
    if frame.layout.column is not None and frame.columns is not None:
        found[frame.layout.column] = frame.columns
    return found


def _fits(a: Layout, b: Layout) -> bool:
    """Whether the two differ only in which of at most two unmerged dims are ragged."""
    ragged = {dim for each in (a, b) for dim, axes in enumerate(each.dims) if axes in ("t", "s")}
    same = all(
        first == second or (dim in ragged and {first, second} <= {"t", "s", "d"})
        for dim, (first, second) in enumerate(zip(a.dims, b.dims, strict=True))
    )
    return a is b or (same and len(ragged) == 2 and a.dims[a.ragged] == b.dims[b.ragged] == "t")


def align(operand: Any, frame: Frame) -> Any:
    """An operand of `common_frame`, so that it broadcasts against that frame's values."""
    if type(operand) is not JaggedTensor:
        return crop(operand, frame) if isinstance(operand, Tensor) else operand
    values, own = unwrap(operand), operand._frame
    if own == frame:
        return values
    added = frame.layout.ndim - own.layout.ndim
    if added:
        values, own = values[(slice(None),) + (None,) * added], _with_rank(own, frame.layout.ndim)
    if not _fits(frame.layout, own.layout):
        return crop(padded(values, own), frame)
    if own.layout.ragged != frame.layout.ragged:
        return crop_gradient(_rows_to_columns(values, own, frame), frame)
    if own.columns is not None and frame.columns is not None:
        return widened(values, own.layout.stored_column, frame.columns.max_length)
    return values


def in_rows(operand: Tensor, frame: Frame) -> Tensor:
    """`align`, with the rank and the rows of the frame's values."""
    return with_all_rows(align(operand, frame), frame)


def align_elementwise(
    args: Sequence[Any], kwargs: dict[str, Any], frame: Frame
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of a pointwise op, which may leave anything in the absent elements of an s axis."""
    prepare = align
    if frame.columns is not None:
        prepare, args = _align_to_columns, _promoted_scalars(list(args))
    named = {name: prepare(each, frame) for name, each in kwargs.items()}
    return [prepare(each, frame) for each in args], named


def _align_to_columns(operand: Any, frame: Frame) -> Any:
    values = align(operand, frame)
    if not isinstance(values, Tensor):
        return values
    assert frame.columns is not None
    dim, width = frame.layout.stored_column, frame.columns.max_length
    spread = with_all_rows(values, frame)
    if not (is_one(spread.shape[dim]) or holds(spread.shape[dim] == width)):
        raise Unsupported("their sizes differ along a ragged dim")
    if not values.requires_grad or (type(operand) is JaggedTensor and operand._frame.columns is not None):
        return values
    # This operand's gradient would sum over absent elements.
    return crop_gradient(spread.expand(*spread.shape[:dim], width, *spread.shape[dim + 1 :]), frame)


def _promoted_scalars(operands: list[Any]) -> list[Any]:
    """A 0-d tensor gives way to the dtype of others, which it would stop doing once it is expanded."""
    tensors = [each for each in operands if isinstance(each, Tensor)]
    dtype = next((each.dtype for each in tensors if each.dim() and each.is_floating_point()), None)
    learned = {id(each) for each in tensors if each.dim() == 0 and each.requires_grad and dtype}
    return [each.to(dtype) if id(each) in learned and each.is_floating_point() else each for each in operands]


def widened(values: Tensor, dim: int, size: Any) -> Tensor:
    """With an s axis stored at another padded size."""
    missing = size - values.shape[dim]
    if holds(missing == 0):
        return values
    return torch.nn.functional.pad(values, (0, 0) * (values.dim() - 1 - dim) + (0, missing))


def _rows_to_columns(values: Tensor, own: Frame, frame: Frame) -> Tensor:
    """Restore values whose rows run along the frame's s axis, as a mask over the keys does."""
    assert frame.columns is not None
    source, target = own.layout.value_dim(frame.layout.ragged), frame.layout.stored_column
    values, width = values.movedim(source, 1), frame.columns.max_length
    sequence, position = frame.rows.row_index()
    if is_one(values.shape[1]) and own.columns is None:
        return pad(values[:, 0], own.rows.offsets, width).index_select(0, sequence).movedim(1, target)
    if own.columns is None and not holds(values.shape[1] == frame.rows.max_length):
        raise Unsupported("their sizes differ along a ragged dim")
    # Absent columns read a spare row.
    values = torch.cat([values, values.new_zeros((1, *values.shape[1:]))])
    rows = own.rows.offsets[sequence, None] + torch.arange(width, device=values.device)
    return values[rows.clamp(max=own.rows.rows), position[:, None]].movedim(1, target)


def in_frame(operand: Tensor, frame: Frame) -> JaggedTensor:
    """Any operand as a JaggedTensor of this frame, with its dense dims as they are."""
    if type(operand) is JaggedTensor and operand._frame == frame:
        return operand
    return wrap(in_rows(operand, frame), frame)


def autocast(*operands: Tensor) -> list[Tensor]:
    """The operands of a product, in the dtype that autocast would give them."""
    device = operands[0].device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return list(operands)
    dtype = torch.get_autocast_dtype(device)
    return [x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in operands]


def with_rows_along(x: JaggedTensor, dim: int) -> JaggedTensor:
    """If `dim` is the second ragged dim, the same tensor stored the other way round."""
    old, rows, columns = x._frame
    if columns is None or dim != old.column:
        return x
    if old.dims[old.ragged] != "t":
        raise Unsupported("its first ragged dim is merged with another dim")
    swapped = layout({"t": "s", "s": "t"}.get(each, each) for each in old.dims)
    return in_frame(x, Frame(swapped, columns, rows))
