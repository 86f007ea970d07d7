"""PackedSequence, which stores the first rows of all sequences, then the second rows, and so on."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from njt.assertions import require
from njt.boundary import wrap
from njt.interop.checks import require_layout
from njt.layout import standard
from njt.structure import Frame, Ragged, on_device
from njt.tensor import JaggedTensor


def to_packed(x: JaggedTensor) -> PackedSequence:
    """x as a PackedSequence that remembers the order of the sequences. A differentiable copy."""
    require_layout("to_packed", x, "(b t|t b)( d)*", "(B, T, ...) or (T, B, ...)")
    rows = x._frame.rows
    if rows.batch == 0:
        raise ValueError("to_packed: a PackedSequence needs at least one sequence")
    lengths = rows.nearest_lengths().cpu()
    require(lengths > 0, ValueError, "to_packed: sequence {at} is empty, which a PackedSequence cannot hold")
    order = lengths.argsort(descending=True, stable=True)
    ranks, batch_sizes = _inverse(order), _count_above(lengths)
    data = x.values().index_select(0, _inverse(_places(rows, batch_sizes, ranks)))
    return PackedSequence(data, batch_sizes, on_device(order, x.device), on_device(ranks, x.device))


def from_packed(packed: PackedSequence) -> JaggedTensor:
    """A PackedSequence as `(B, T, ...)`, in the order from before it was sorted. A differentiable copy."""
    if not isinstance(packed, PackedSequence):
        raise TypeError(f"from_packed takes a PackedSequence, got {type(packed).__name__}")
    data, batch_sizes = packed.data, packed.batch_sizes
    if batch_sizes.dim() != 1 or (batch_sizes < 1).any() or (batch_sizes.diff() > 0).any():
        raise ValueError(f"from_packed: batch_sizes must be positive and never rise, got {batch_sizes}")
    if (total := sum(batch_sizes.tolist())) != len(data):
        raise ValueError(f"from_packed: batch_sizes sum to {total}, but the data has {len(data)} rows")
    lengths = _count_above(batch_sizes)
    in_order = torch.arange(len(lengths), device="cpu")
    ranks = in_order if packed.unsorted_indices is None else packed.unsorted_indices.cpu().long()
    if not torch.equal(ranks.sort().values, in_order):
        raise ValueError(f"from_packed: unsorted_indices must order {len(lengths)} sequences, got {ranks}")
    rows = Ragged.from_lengths(lengths[ranks], data.device)
    return wrap(data.index_select(0, _places(rows, batch_sizes, ranks)), Frame(standard(data.dim()), rows))


def _count_above(sizes: Tensor) -> Tensor:
    """For each n below the largest size, how many exceed it. Turns lengths into batch sizes, and back."""
    return len(sizes) - torch.bincount(sizes).cumsum(0)[:-1]


def _inverse(permutation: Tensor) -> Tensor:
    places = torch.arange(len(permutation), device=permutation.device)
    return torch.empty_like(places).scatter_(0, permutation, places)


def _places(rows: Ragged, batch_sizes: Tensor, ranks: Tensor) -> Tensor:
    """Where each row is in the packed data. `ranks` is each sequence's place among them, longest first."""
    sequence, position = rows.row_index()
    starts = batch_sizes.cumsum(0) - batch_sizes
    return on_device(starts, rows.device)[position] + on_device(ranks, rows.device)[sequence]
