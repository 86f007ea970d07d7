"""Runs a dense op on each group of equally long sequences. That is right for any op that keeps them apart.

It reads the lengths on the host and makes one call for each distinct length, so it is for the long tail.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from njt.boundary import unwrap, wrap
from njt.errors import Unsupported
from njt.layout import layout
from njt.operands import widened
from njt.routing import map_tensors, tensors_in
from njt.structure import Frame, Ragged, on_device
from njt.tensor import JaggedTensor
from njt_kernels.checks import has_data
from njt_kernels.ops.copy import select_segments

# For a dense argument that has a part for each sequence: its batch dim, and its ragged dim or None.
Dims = tuple[int, int | None]


def run_by_length(op: Callable[..., Any], arguments: dict[str, Any], split: Mapping[str, Dims]) -> Any:
    """`op(**arguments)`. Dense arguments that `split` does not name are shared by all sequences."""
    batch = _Batch(op, arguments, split)
    groups = batch.groups()
    results = [batch.run(members, lengths) for members, lengths in groups]
    try:
        padded, *probes = batch.probes()
    except RuntimeError as error:
        raise Unsupported("its other arguments fit only some lengths of the ragged dim") from error
    order = np.concatenate([members for members, _ in groups] or [np.zeros(0, np.int64)])
    inverse = torch.from_numpy(np.argsort(order))
    outputs = iter(zip(*(tensors_in(each) for each in (*probes, *results)), strict=True))

    def assemble(model: Tensor) -> Tensor:
        doubled, longer, *pieces = next(outputs)
        return _assemble(model, doubled, longer, pieces, inverse, batch.raggeds[0])

    return map_tensors(assemble, padded)


class _Batch:
    def __init__(self, op: Callable[..., Any], arguments: dict[str, Any], split: Mapping[str, Dims]) -> None:
        self.op, self.arguments, self.split = op, arguments, split
        jagged = [each for each in tensors_in(arguments) if isinstance(each, JaggedTensor)]
        if any(each._frame.layout.merged for each in jagged):
            raise Unsupported("it cannot tell the sequences apart in a merged dim")
        if not all(has_data(each._values) for each in jagged):
            raise Unsupported("it runs once for each distinct length, which cannot be traced")
        self.raggeds = [ragged for each in jagged for ragged in each._frame[1:] if isinstance(ragged, Ragged)]
        if len({ragged.batch for ragged in self.raggeds}) > 1:
            raise Unsupported("their batch sizes differ")
        self.lengths = np.stack([np.diff(ragged.host_offsets()) for ragged in self.raggeds], 1)
        self.values = {id(each): unwrap(each) for each in jagged}

    def groups(self) -> list[tuple[np.ndarray, list[int]]]:
        """The sequences of each combination of lengths."""
        distinct, group, counts = np.unique(self.lengths, axis=0, return_inverse=True, return_counts=True)
        members = np.split(np.argsort(group.ravel(), kind="stable"), np.cumsum(counts)[:-1])
        self.pieces = {key: iter(self._sorted(key, members, distinct)) for key in self.values}
        return list(zip(members, distinct.tolist(), strict=False))

    def _sorted(self, key: int, members: list[np.ndarray], distinct: np.ndarray) -> tuple[Tensor, ...]:
        """One gather and one split for all groups, so that the gradient is not made once for each."""
        x = next(each for each in tensors_in(self.arguments) if id(each) == key)
        rows = x._frame.rows  # type: ignore[attr-defined]
        values, _ = select_segments(
            self.values[key], rows.offsets, torch.from_numpy(np.concatenate(members)), rows.rows
        )
        lengths = distinct[:, self.raggeds.index(rows)]
        return values.split([len(each) * int(length) for each, length in zip(members, lengths, strict=False)])

    def run(self, members: np.ndarray, lengths: list[int]) -> Any:
        rows = {key: next(pieces) for key, pieces in self.pieces.items()}
        index = on_device(torch.from_numpy(members), self.raggeds[0].device)

        def jagged(x: JaggedTensor, length: int, width: int | None) -> Tensor:
            own = x._frame.layout
            dense = rows[id(x)].unflatten(0, (len(members), length)).permute(own.order)
            return dense if width is None or own.column is None else dense.narrow(own.column, 0, width)

        def dense(x: Tensor, batch: int, ragged: int | None) -> Tensor:
            return (x if ragged is None else x.narrow(ragged, 0, lengths[0])).index_select(batch, index)

        return self._call(lengths, jagged, dense)

    def probes(self) -> list[Any]:
        """Results on stand-ins: one padded sequence, two of them, and a longer one.

        The dims that then differ are the batch and the ragged dims. Sizes are never matched.
        """
        same = (self.lengths[:, :, None] == self.lengths[:, None, :]).all(0)
        bounds = (same * np.array([ragged.max_length for ragged in self.raggeds])).max(1).tolist()
        with torch.no_grad():
            return [
                self._probe(1, bounds),
                self._probe(2, bounds),
                self._probe(1, [2 * each + 16 for each in bounds]),
            ]

    def _probe(self, count: int, lengths: list[int]) -> Any:
        def stand_in(x: Tensor, sizes: dict[int | None, Any]) -> Tensor:
            shape = [sizes.get(dim, size) for dim, size in enumerate(x.shape)]
            # Positive, and of full rank, which suits nearly every op. As pivots, ones are in range.
            ones = torch.ones(shape, dtype=x.dtype, device=x.device)
            if len(shape) > 2 and (x.is_floating_point() or x.is_complex()):
                ones.diagonal(0, -2, -1).add_(1)
            return ones

        def jagged(x: JaggedTensor, length: int, width: int | None) -> Tensor:
            own = x._frame.layout
            return stand_in(x, {own.batch: count, own.ragged: length, own.column: width})

        return self._call(
            lengths, jagged, lambda x, batch, ragged: stand_in(x, {batch: count, ragged: lengths[0]})
        )

    def _call(self, lengths: list[int], jagged: Callable[..., Tensor], dense: Callable[..., Tensor]) -> Any:
        def prepare(name: str, x: Tensor) -> Tensor:
            if not isinstance(x, JaggedTensor):
                return dense(x, *self.split[name]) if name in self.split else x
            _, rows, columns = x._frame
            return jagged(
                x, lengths[self.raggeds.index(rows)], columns and lengths[self.raggeds.index(columns)]
            )

        return self.op(
            **{
                name: map_tensors(functools.partial(prepare, name), each)
                for name, each in self.arguments.items()
            }
        )


def _differing(a: Tensor, b: Tensor) -> list[int]:
    if a.dim() != b.dim():
        raise Unsupported("the rank of its result depends on the sizes of the batch")
    return [dim for dim, (m, n) in enumerate(zip(a.shape, b.shape, strict=True)) if m != n]


def _assemble(
    model: Tensor, doubled: Tensor, longer: Tensor, pieces: list[Tensor], inverse: Tensor, source: Ragged
) -> Tensor:
    """One result from its groups' pieces. `inverse` gives each sequence's place among them."""
    batch = _differing(model, doubled)
    # A size such as min(T, D) shows only in the pieces.
    ragged = sorted({dim for each in (longer, *pieces) for dim in _differing(model, each)} - set(batch))
    if not batch and model.numel() == 0:
        return model
    if len(batch) != 1 or (model.shape[batch[0]], doubled.shape[batch[0]]) != (1, 2) or len(ragged) > 2:
        raise Unsupported("its result does not have one part for each sequence")
    pieces = pieces or [model.narrow(batch[0], 0, 0)]
    if not ragged:
        return torch.cat(pieces, batch[0]).index_select(batch[0], on_device(inverse, model.device))
    counts = torch.tensor([each.shape[batch[0]] for each in pieces], device="cpu")
    lengths = [
        torch.tensor([each.shape[dim] for each in pieces], device="cpu").repeat_interleave(counts)
        for dim in ragged
    ]
    rows, *columns = (
        _ragged(each[inverse], model.shape[dim], source) for each, dim in zip(lengths, ragged, strict=True)
    )
    for width in columns:
        pieces = [widened(each, ragged[1], width.max_length) for each in pieces]
    values = torch.cat([each.movedim((batch[0], ragged[0]), (0, 1)).flatten(0, 1) for each in pieces])
    values, _ = select_segments(values, source.resized(lengths[0], None).offsets, inverse, rows.rows)
    axes = dict(zip((*batch, *ragged), "bts", strict=False))
    return wrap(values, Frame(layout(axes.get(dim, "d") for dim in range(model.dim())), rows, *columns))


def _ragged(lengths: Tensor, max_length: int, source: Ragged) -> Ragged:
    if np.array_equal(lengths.numpy(), np.diff(source.host_offsets())):
        return source.with_max_length(max_length) if max_length != source.max_length else source
    return source.resized(lengths, max(max_length, int(lengths.numpy().max(initial=0))))
