"""Ops that make a tensor larger: cat, stack, pad and repeat."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from njt.boundary import like, unwrap, wrap
from njt.errors import Unsupported
from njt.internals import Op
from njt.layout import Layout
from njt.operands import common_frame, in_frame, in_rows, widened, with_rows_along
from njt.routing import bind, rule
from njt.rules.independent import by_length, on_last_dims
from njt.rules.slicing import select_sequences
from njt.sizes import holds, is_one, surely, wrap_dim
from njt.structure import Frame, Ragged, Size
from njt.tensor import JaggedTensor
from njt_kernels.ops.copy import segment_copy

aten = torch.ops.aten


@rule("cat")
def cat(op: Op, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    # torch lets tensor([]) join anything, and caches start from it.
    pieces = [each for each in tensors if isinstance(each, JaggedTensor) or each.dim() > 1 or each.numel()]
    x = next(each for each in pieces if isinstance(each, JaggedTensor))
    dim = wrap_dim(dim, x.dim())
    if any(each.dim() != x.dim() for each in pieces):
        raise RuntimeError("cat: tensors must have the same number of dimensions")
    if len(pieces) == 1:
        return x.to(functools.reduce(torch.promote_types, (each.dtype for each in tensors)), copy=True)
    kinds = {each._frame.layout.dims[dim] for each in pieces if isinstance(each, JaggedTensor)}
    if kinds == {"d"}:
        return _cat_dense(pieces, dim)
    if kinds == {"b"}:
        return _cat_sequences(pieces, x._frame)
    if not kinds <= {"t", "s"}:
        raise Unsupported("joining along a merged dim would put padding between the sequences")
    pieces = [with_rows_along(each, dim) if isinstance(each, JaggedTensor) else each for each in pieces]
    if x._frame.columns is None:
        _refuse_cache_growth(pieces, dim)
    return cat_rows(pieces)


def _cat_dense(pieces: list[Tensor], dim: int) -> Tensor:
    frame = common_frame(pieces)
    if not frame.layout.is_dense(dim):
        raise Unsupported("their batch or ragged dims are in different places")
    x = next(each for each in pieces if isinstance(each, JaggedTensor))
    shape = frame.layout.shape(frame.axis_sizes(x._values))
    jagged = (frame.layout.batch, frame.layout.ragged)
    dense = [each for each in pieces if not isinstance(each, JaggedTensor)]
    if not all(holds(each.shape[d] == shape[d]) for each in dense for d in jagged):
        raise Unsupported("a dense piece must have the batch's padded size")
    values = [in_rows(each, frame) for each in pieces]
    return wrap(torch.cat(values, frame.layout.value_dim(dim)), frame)


def _as_batch(piece: Tensor, layout: Layout, model: Frame) -> JaggedTensor:
    """A dense piece is a batch with no padding."""
    if isinstance(piece, JaggedTensor):
        if piece._frame.layout is not layout:
            raise Unsupported("their batch or ragged dims are in different places")
        return piece
    if layout.dims[layout.ragged] != "t":
        raise Unsupported("the ragged dim is merged")
    batch = piece.shape[layout.batch] if layout.dims[layout.batch] == "b" else model.rows.batch
    rows = Ragged.uniform(batch, piece.shape[layout.ragged], piece.device)
    return in_frame(piece, Frame(layout, rows, model.columns))


def _lengths(raggeds: list[Ragged]) -> list[Tensor]:
    """On one device: the CPU, if all are known there."""
    lengths = [each.nearest_lengths() for each in raggeds]
    return lengths if all(each.is_cpu for each in lengths) else [each.lengths() for each in raggeds]


def _joined_sequences(raggeds: list[Ragged]) -> Ragged:
    lengths = _lengths(raggeds)
    longest = functools.reduce(torch.sym_max, (each.max_length for each in raggeds))
    return raggeds[0].resized(torch.cat(lengths), longest, sum(each.rows for each in raggeds))


def _cat_sequences(pieces: list[Tensor], model: Frame) -> Tensor:
    layout = model.layout
    if layout.column is not None and not all(isinstance(each, JaggedTensor) for each in pieces):
        raise Unsupported("a dense piece has no lengths for two ragged dims")
    batches = [_as_batch(each, layout, model) for each in pieces]
    values, columns = [unwrap(each) for each in batches], None
    if layout.column is not None:
        columns = _joined_sequences([each._frame.columns for each in batches if each._frame.columns])
        values = [widened(each, layout.stored_column, columns.max_length) for each in values]
    rows = _joined_sequences([each._frame.rows for each in batches])
    return wrap(torch.cat(values), Frame(layout, rows, columns))


def _refuse_cache_growth(pieces: list[Tensor], dim: int) -> None:
    for i, each in enumerate(pieces):
        later = [piece for piece in pieces[i + 1 :] if not surely(piece.shape[dim] == 0)]
        floating = any(piece.is_floating_point() or piece.is_complex() for piece in later)
        if floating and isinstance(each, JaggedTensor) and not each._frame.rows.is_full():
            raise RuntimeError(
                "torch.cat will not append floating rows to sequences of uneven lengths. That is how a "
                "key-value cache grows, and the model around it takes the next position from T, which is "
                "wrong for every shorter sequence. Use njt.append(x, rows) and take positions from "
                "x.lengths(), or turn the cache off with use_cache=False. To shift rows, use F.pad."
            )


def cat_rows(pieces: Sequence[Tensor]) -> JaggedTensor:
    """Each sequence is its parts, one after another."""
    model = next(each for each in pieces if isinstance(each, JaggedTensor))._frame
    batches = [_as_batch(each, model.layout, model) for each in pieces]
    raggeds = [each._frame.rows for each in batches]
    if not all(holds(each.batch == model.rows.batch) for each in raggeds):
        raise Unsupported("their batch sizes differ")
    for each in batches:
        if model.columns is not None and each._frame.columns is not None:
            model.columns.joined(each._frame.columns)
    lengths = _lengths(raggeds)
    parts = torch.stack(lengths, 1)
    total, longest = sum(each.rows for each in raggeds), sum(each.max_length for each in raggeds)
    firsts = itertools.accumulate((each.rows for each in raggeds), initial=0)
    starts = torch.stack([each.offsets[:-1] + first for each, first in zip(raggeds, firsts, strict=False)], 1)
    cuts = model.rows.resized(parts.flatten(), longest, total).offsets
    values = segment_copy(torch.cat([unwrap(each) for each in batches]), starts.flatten(), cuts, total)
    return wrap(values, Frame(model.layout, model.rows.resized(parts.sum(1), longest, total), model.columns))


@rule("stack")
def stack(op: Op, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    dim = wrap_dim(dim, tensors[0].dim() + 1)
    return torch.cat([each.unsqueeze(dim) for each in tensors], dim)


@rule("pad")
def pad(op: Op, x: JaggedTensor, widths: Sequence[Size], mode: str = "constant", value: Any = None) -> Tensor:
    if mode != "constant":
        return on_last_dims(len(widths) // 2, op, x, widths, mode, value)
    return constant_pad(op, x, widths, value or 0)


@rule("constant_pad_nd")
def constant_pad(op: Op, x: Any, widths: Sequence[Size], value: Any = 0) -> Tensor:
    if len(widths) % 2 or len(widths) > 2 * x.dim():
        raise RuntimeError(f"pad: {len(widths)} widths do not fit a tensor of {x.dim()} dims")
    layout = x._frame.layout
    pairs = {layout.ndim - 1 - i: widths[2 * i : 2 * i + 2] for i in range(len(widths) // 2)}
    stored = [0] * 2 * x._values.dim()
    for dim, pair in pairs.items():
        if layout.is_dense(dim):
            at = 2 * (x._values.dim() - 1 - layout.value_dim(dim))
            stored[at : at + 2] = pair
    x = like(x, aten.constant_pad_nd(unwrap(x), stored, value))
    for dim, (before, after) in pairs.items():
        if not (layout.is_dense(dim) or (surely(before == 0) and surely(after == 0))):
            x = _pad_rows(x, dim, before, after, value)
    return x


def _pad_rows(x: Any, dim: int, before: Size, after: Size, value: Any) -> Tensor:
    if x._frame.layout.dims[dim] not in ("t", "s"):
        raise Unsupported("only the ragged dim and dense dims can be padded")

    def filler(count: Size) -> list[Tensor]:
        shape = [count if i == dim else size for i, size in enumerate(x.shape)]
        return [torch.full((), value, dtype=x.dtype, device=x.device).expand(shape)] if count > 0 else []

    x = cat_rows([*filler(before), with_rows_along(x, dim), *filler(after)])
    if before < 0 or after < 0:
        return aten.slice.Tensor(x, dim, -before if before < 0 else None, after if after < 0 else None)
    return x


@rule("repeat")
def repeat(op: Op, x: Any, repeats: Sequence[Size]) -> Tensor:
    if len(repeats) < x.dim():
        raise RuntimeError("repeat: there must be a count for each dim")
    x = x[(None,) * (len(repeats) - x.dim())]
    layout = x._frame.layout
    counts = [1] * x._values.dim()
    for dim, count in enumerate(repeats):
        if layout.is_dense(dim):
            counts[layout.value_dim(dim)] = count
    x = like(x, op(unwrap(x), counts))
    for dim, count in enumerate(repeats):
        if layout.is_dense(dim) or is_one(count):
            continue
        if layout.dims[dim] == "b":
            x = select_sequences(x, torch.arange(x.shape[dim], device="cpu").repeat(count))
        elif layout.dims[dim] in ("t", "s"):
            x = cat_rows([with_rows_along(x, dim)] * count) if count else x.narrow(dim, 0, 0)
        else:
            raise Unsupported("a merged dim cannot be repeated")
    return x


@rule("repeat_interleave.self_int repeat_interleave.self_Tensor")
def repeat_interleave(
    op: Op, x: Tensor, repeats: Any, dim: int | None = None, *, output_size: Size = None
) -> Tensor:
    if dim is None or not isinstance(x, JaggedTensor) or isinstance(repeats, JaggedTensor):
        raise Unsupported("it needs a dim, and counts that are not jagged")
    layout, dim = x._frame.layout, wrap_dim(dim, x.dim())
    if layout.is_dense(dim):
        return like(x, op(unwrap(x), repeats, layout.value_dim(dim), output_size=output_size))
    if layout.dims[dim] == "b":
        device = repeats.device if isinstance(repeats, Tensor) else "cpu"
        sequences = torch.arange(x.shape[dim], device=device)
        return select_sequences(x, op(sequences, repeats, output_size=output_size))
    if layout.dims[dim] in ("bt", "btd") and not isinstance(repeats, Tensor):
        inner = len(layout.value_dims([dim]))
        at = layout.value_dims(range(dim))
        values = unwrap(x) if inner else unwrap(x).unsqueeze(len(at) + 1)
        return like(x, op(values, repeats, len(at) + 1), layout.replace(dim, "btd"))
    return by_length(op, bind(op, (x, repeats, dim), {}), [dim])


@rule("tril triu")
def triangle(op: Op, x: JaggedTensor, diagonal: Size = 0) -> Tensor:
    layout = x._frame.layout
    if layout.ndim < 2 or layout.batch >= layout.ndim - 2 or not set(layout.dims[-2:]) <= {"t", "s", "d"}:
        raise Unsupported("it would mix rows of different sequences")
    kept = op(torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device), diagonal)
    return torch.where(kept, x, x.new_zeros(()))
