"""Runs a dense op on each group of equally long sequences. That is right for any op that keeps them apart.

It reads the lengths on the host and makes one call for each distinct length, so it is for the long tail.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from njt.boundary import unwrap, wrap
from njt.errors import Unsupported
from njt.layout import layout
from njt.operands import raggeds_by_dim, widened
from njt.routing import map_tensors, tensors_in
from njt.structure import Frame, Ragged, on_device
from njt.tensor import JaggedTensor
from njt_kernels.checks import has_data
from njt_kernels.ops.copy import select_segments

# For a dense argument that has a part for each sequence: its batch dim, and its ragged dim or None.
Dims = tuple[int, int | None]


def run_by_length(op: Callable[..., Any], arguments: dict[str, Any], split: Mapping[str, Dims]) -> Any:
    """`op(**arguments)`. Dense arguments that `split` does not name are shared by all sequences."""
    call = _Call(op, arguments, split)
    order, groups = _groups(call.lengths)
    results = list(call.on_groups(order, groups))
    try:
        padded, *probes = call.on_stand_ins()
    except RuntimeError as error:
        raise Unsupported("its other arguments fit only some lengths of the ragged dim") from error
    places = torch.from_numpy(np.argsort(order))
    outputs = zip(*map(tensors_in, (*probes, *results)), strict=True)

    def assemble(model: Tensor) -> Tensor:
        doubled, longer, *pieces = next(outputs)
        return _assemble(model, doubled, longer, pieces, places, call.raggeds[0])

    return map_tensors(assemble, padded)


def _groups(lengths: np.ndarray) -> tuple[np.ndarray, list[tuple[int, list[int]]]]:
    """The sequences in order of their rows of `lengths`; and how many have each such row, and that row."""
    distinct, group, counts = np.unique(lengths, axis=0, return_inverse=True, return_counts=True)
    order = np.argsort(group.ravel(), kind="stable")
    return order, list(zip(counts.tolist(), distinct.tolist(), strict=True))


class _Call:
    """An op and its arguments, which can be run on other tensors in their place."""

    def __init__(self, op: Callable[..., Any], arguments: dict[str, Any], split: Mapping[str, Dims]) -> None:
        self.op, self.arguments, self.split = op, arguments, split
        self.jagged = [x for x in tensors_in(arguments) if isinstance(x, JaggedTensor)]
        if any(x._frame.layout.merged for x in self.jagged):
            raise Unsupported("it cannot tell the sequences apart in a merged dim")
        if not all(has_data(x._values) for x in self.jagged):
            raise Unsupported("it runs once for each distinct length, which cannot be traced")
        self.raggeds = [ragged for x in self.jagged for ragged in raggeds_by_dim(x._frame).values()]
        if len({ragged.batch for ragged in self.raggeds}) > 1:
            raise Unsupported("their batch sizes differ")
        # A row for each sequence, and a column for each of `raggeds`.
        self.lengths = np.stack([np.diff(ragged.host_offsets()) for ragged in self.raggeds], 1)

    def on_groups(self, order: np.ndarray, groups: list[tuple[int, list[int]]]) -> Iterator[Any]:
        index = torch.from_numpy(order)
        # One gather and one split for all groups, so that the gradient is not made once for each.
        pieces = {}
        for x in self.jagged:
            rows = x._frame.rows
            sizes = [count * lengths[self.raggeds.index(rows)] for count, lengths in groups]
            pieces[id(x)] = select_segments(unwrap(x), rows.offsets, index, rows.rows)[0].split(sizes)
        members = on_device(index, self.raggeds[0].device).split([count for count, _ in groups])

        def part(group: int, x: Tensor, batch: int, lengths: dict[int, int]) -> Tensor:
            if isinstance(x, JaggedTensor):
                own = x._frame.layout
                x = (
                    pieces[id(x)][group]
                    .unflatten(0, (groups[group][0], lengths[own.ragged]))
                    .permute(own.order)
                )
            else:
                x = x.index_select(batch, members[group])
            for dim, length in lengths.items():
                x = x.narrow(dim, 0, length)
            return x

        for group, (_, lengths) in enumerate(groups):
            yield self._run(functools.partial(part, group), lengths)

    @torch.no_grad()
    def on_stand_ins(self) -> list[Any]:
        """The results for one padded sequence, for two of them, and for a longer one.

        The dims that then differ are the batch and the ragged dims. Sizes are never matched.
        """
        same = (self.lengths[:, :, None] == self.lengths[:, None, :]).all(0)
        bounds = (same * np.array([ragged.max_length for ragged in self.raggeds])).max(1).tolist()
        cases = (1, bounds), (2, bounds), (1, [2 * each + 16 for each in bounds])
        return [self._run(functools.partial(_stand_in, count), lengths) for count, lengths in cases]

    def _run(self, replace: Callable[[Tensor, int, dict[int, int]], Tensor], lengths: list[int]) -> Any:
        """`replace(x, its batch dim, the length of each of its ragged dims)` gives the tensor to use."""

        def replaced(name: str, x: Tensor) -> Tensor:
            if isinstance(x, JaggedTensor):
                sizes = {
                    dim: lengths[self.raggeds.index(each)] for dim, each in raggeds_by_dim(x._frame).items()
                }
                return replace(x, x._frame.layout.batch, sizes)
            if name not in self.split:
                return x
            batch, ragged = self.split[name]
            return replace(x, batch, {} if ragged is None else {ragged: lengths[0]})

        given = self.arguments.items()
        return self.op(**{name: map_tensors(functools.partial(replaced, name), each) for name, each in given})


def _stand_in(count: int, x: Tensor, batch: int, lengths: dict[int, int]) -> Tensor:
    """Positive, and of full rank, which suits nearly every op. As pivots, ones are in range."""
    sizes = {batch: count, **lengths}
    shape = [sizes.get(dim, size) for dim, size in enumerate(x.shape)]
    ones = torch.ones(shape, dtype=x.dtype, device=x.device)
    if ones.dim() > 2 and (x.is_floating_point() or x.is_complex()):
        ones.diagonal(0, -2, -1).add_(1)
    return ones


def _differing(a: Tensor, b: Tensor) -> list[int]:
    if a.dim() != b.dim():
        raise Unsupported("the rank of its result depends on the sizes of the batch")
    return [dim for dim, (m, n) in enumerate(zip(a.shape, b.shape, strict=True)) if m != n]


def _assemble(
    model: Tensor, doubled: Tensor, longer: Tensor, pieces: list[Tensor], places: Tensor, source: Ragged
) -> Tensor:
    """One result from its groups' pieces. `places` gives each sequence's place among them."""
    batches = _differing(model, doubled)
    # A size such as min(T, D) shows only in the pieces.
    ragged = sorted({dim for each in (longer, *pieces) for dim in _differing(model, each)} - set(batches))
    if not batches and model.numel() == 0:
        return model
    if [(model.shape[dim], doubled.shape[dim]) for dim in batches] != [(1, 2)] or len(ragged) > 2:
        raise Unsupported("its result does not have one part for each sequence")
    (batch,) = batches
    pieces = pieces or [model.narrow(batch, 0, 0)]
    if not ragged:
        return torch.cat(pieces, batch).index_select(batch, on_device(places, model.device))
    shapes = torch.tensor([each.shape for each in pieces], device="cpu")
    lengths = shapes.repeat_interleave(shapes[:, batch], 0)
    rows, *columns = (_ragged(lengths[places, dim], model.shape[dim], source) for dim in ragged)
    for width in columns:
        pieces = [widened(each, ragged[1], width.max_length) for each in pieces]
    values = torch.cat([each.movedim((batch, ragged[0]), (0, 1)).flatten(0, 1) for each in pieces])
    grouped = source.resized(lengths[:, ragged[0]], None)
    values, _ = select_segments(values, grouped.offsets, places, rows.rows)
    axes = dict(zip((batch, *ragged), "bts", strict=False))
    return wrap(values, Frame(layout(axes.get(dim, "d") for dim in range(model.dim())), rows, *columns))


def _ragged(lengths: Tensor, max_length: int, source: Ragged) -> Ragged:
    if np.array_equal(lengths.numpy(), np.diff(source.host_offsets())):
        return source.with_max_length(max_length) if max_length != source.max_length else source
    return source.resized(lengths, max(max_length, int(lengths.numpy().max(initial=0))))
