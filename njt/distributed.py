"""Differentiable collectives for batches whose sizes differ by rank.

Every rank of the group must make the call, and must later run the backward pass through its result. The
ranks first compare notes, so that a mistake on one raises on all of them and none is left waiting.
"""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from njt.boundary import unwrap, wrap
from njt.internals import never_compiled
from njt.layout import layout
from njt.structure import Frame, Ragged
from njt.tensor import JaggedTensor

__all__ = ["all_gather", "all_to_all"]


@never_compiled
def all_gather(x: JaggedTensor, *, group: Any = None) -> JaggedTensor:
    """The sequences of all ranks, in the order of the ranks. x's gradient is the sum of those from all."""
    return _exchange("all_gather", x, None, group)[0]


@never_compiled
def all_to_all(
    x: JaggedTensor, counts: Iterable[int] | None = None, *, group: Any = None, return_counts: bool = False
) -> Any:
    """Send x's first `counts[0]` sequences to rank 0, the next `counts[1]` to rank 1, and so on.

    Returns the sequences that this rank receives, in the order of the ranks that sent them.

    Args:
        counts: One for each rank of the group. The default is equal shares.
        return_counts: Also return how many sequences came from each rank: the `counts` that send them back.
    """
    result, received = _exchange("all_to_all", x, counts, group)
    return (result, received) if return_counts else result


class _Kind(NamedTuple):
    """What the batches of all ranks must have in common."""

    dims: tuple[str, ...]
    row_shape: tuple[int, ...]
    dtype: torch.dtype


class _Note(NamedTuple):
    """What a rank tells the others. `sequences` and `rows` say how many it sends to each."""

    collective: str
    kind: _Kind
    max_length: int
    sequences: list[int]
    rows: list[int]
    grad_enabled: bool
    requires_grad: bool


def _exchange(collective: str, x: JaggedTensor, counts: Any, group: Any) -> tuple[JaggedTensor, list[int]]:
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError(f"{collective}: this process is not in the group")
    notes = _all_notes(collective, x, counts, group)
    kind, own = _common_kind(notes), notes[rank]
    values, lengths = unwrap(x), x.lengths()
    if own.kind != kind:
        values = values.reshape(0, *kind.row_shape).to(kind.dtype)
    if _needs_gradient(notes) and not values.requires_grad:
        # The other ranks' backward passes will wait for this one's.
        values = values.detach().requires_grad_()
    if collective == "all_gather":
        values, lengths = torch.cat([values] * len(notes)), lengths.repeat(len(notes))
    sequences = [each.sequences[rank] for each in notes]
    lengths = _AllToAll.apply(lengths, own.sequences, sequences, group)
    values = _AllToAll.apply(values, own.rows, [each.rows[rank] for each in notes], group)
    max_length = max(each.max_length for each in notes)
    rows = Ragged.from_lengths(lengths.cpu(), values.device, rows=len(values), max_length=max_length)
    return wrap(values, Frame(layout(kind.dims), rows)), sequences


def _all_notes(collective: str, x: JaggedTensor, counts: Any, group: Any) -> list[_Note]:
    notes: list[Any] = [None] * dist.get_world_size(group)
    try:
        own: _Note | Exception = _note(collective, x, counts, len(notes))
    except (TypeError, ValueError) as error:
        own = error
    dist.all_gather_object(notes, own, group)
    for rank, note in enumerate(notes):
        if isinstance(note, Exception):
            raise type(note)(f"{collective} on rank {rank}: {note}")
    for rank, note in enumerate(notes):
        if note.collective != notes[0].collective:
            raise RuntimeError(
                f"rank 0 called {notes[0].collective} but rank {rank} called {note.collective}"
            )
    return notes


def _note(collective: str, x: JaggedTensor, counts: Any, ranks: int) -> _Note:
    if not isinstance(x, JaggedTensor):
        raise TypeError(f"expected a JaggedTensor, got {type(x).__name__}")
    spelled, rows, columns = x._frame
    if columns is not None:
        raise ValueError("the batch has two ragged dims: exchange the tensors that it was computed from")
    if collective == "all_gather":
        sequences, sizes = [rows.batch] * ranks, [rows.rows] * ranks
    else:
        sequences = _checked_counts(counts, rows.batch, ranks)
        sizes = np.diff(rows.host_offsets()[[0, *itertools.accumulate(sequences)]]).tolist()
    kind = _Kind(spelled.dims, tuple(x._values.shape[1:]), x.dtype)
    gradients = torch.is_grad_enabled(), x.requires_grad
    return _Note(collective, kind, rows.max_length, sequences, sizes, *gradients)


def _checked_counts(counts: Any, batch: int, ranks: int) -> list[int]:
    if counts is None:
        if batch % ranks:
            raise ValueError(f"{batch} sequences do not divide among {ranks} ranks: pass counts")
        return [batch // ranks] * ranks
    counts = [operator.index(each) for each in counts]
    if len(counts) != ranks or min(counts) < 0 or sum(counts) != batch:
        raise ValueError(f"counts must share out {batch} sequences among {ranks} ranks, got {counts}")
    return counts


def _common_kind(notes: Sequence[_Note]) -> _Kind:
    """A rank with no rows, as in `JaggedTensor([])`, cannot know what a row is like, and follows the rest."""
    telling = [(rank, each.kind) for rank, each in enumerate(notes) if any(each.rows)]
    if not telling:
        return max(
            (each.kind for each in notes),
            key=lambda kind: (len(kind.row_shape), kind.dtype.is_floating_point),
        )
    first, kind = telling[0]
    for rank, other in telling:
        if other != kind:
            raise ValueError(
                f"{notes[0].collective}: rank {first} has {_describe(kind)} "
                f"but rank {rank} has {_describe(other)}"
            )
    return kind


def _describe(kind: _Kind) -> str:
    return f"{kind.dtype} rows of shape {kind.row_shape} laid out as ({' '.join(kind.dims)})"


def _needs_gradient(notes: Sequence[_Note]) -> bool:
    needed = any(each.grad_enabled and each.requires_grad for each in notes)
    for rank, each in enumerate(notes):
        if needed and not each.grad_enabled:
            raise RuntimeError(
                f"{each.collective}: another rank needs a gradient, but rank {rank} has them off"
            )
    return needed


class _AllToAll(torch.autograd.Function):
    """Sends `sent[r]` rows to rank r, and receives `received[r]` from it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        size = math.prod(rows.shape[1:]) * rows.element_size()
        splits = [count * size for count in received], [count * size for count in sent]
        dist.all_to_all_single(_bytes(result), _bytes(rows), *splits, group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(gradient, *ctx.way_back), None, None, None


def _bytes(tensor: Tensor) -> Tensor:
    """No backend knows every dtype."""
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
