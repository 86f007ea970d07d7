"""Choosing sequences, and rows within them. Lengths must sum to the rows, and come back in their dtype."""

import numpy as np
import torch
from torch import Tensor

from njt_kernels import checks
from njt_kernels.entries import INT64_MAX
from njt_kernels.fbgemm.composite import check_dims, check_same_offsets, composite, is_running, last_entry
from njt_kernels.ops.copy import segment_copy
from njt_kernels.ops.integers import checked_entries
from njt_kernels.ops.offsets import check_integers, lengths_to_offsets, select_offsets
from njt_kernels.ops.reduce import segment_reduce

_PERMUTE = (
    "(Tensor permute, Tensor lengths, Tensor values, Tensor? weights=None, SymInt? permuted_lengths_sum=None)"
    " -> (Tensor, Tensor, Tensor?)"
)


def _offsets_of(op: str, values: Tensor, lengths: Tensor) -> Tensor:
    checks.check_rank(op, "values", values, 1)
    check_integers(op, "lengths", lengths)
    if lengths.device != values.device:
        raise ValueError(f"{op}: the lengths are on {lengths.device} but the values are on {values.device}")
    return lengths_to_offsets(lengths, values.shape[0])


def _select(
    op: str, values: Tensor, weights: Tensor | None, offsets: Tensor, index: Tensor, rows: int | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The offsets, values and weights of the sequences `index`, which hold `rows` rows."""
    check_integers(op, "the sequences to choose", index)
    if weights is not None:
        checks.check_rank(op, "weights", weights, 1)
        checks.check_equal(op, "weights, one for each value", weights.shape[0], values.shape[0])
    starts, selected = select_offsets(offsets, index, values.shape[0], rows)
    ranges = starts, selected, last_entry(selected) if rows is None else rows
    return (
        selected,
        segment_copy(values, *ranges),
        None if weights is None else segment_copy(weights, *ranges),
    )


@composite("(Tensor values, Tensor lengths, Tensor indices, SymInt? num_dense_output_rows=None) -> Tensor[]")
def jagged_index_select(
    values: Tensor, lengths: Tensor, indices: Tensor, num_dense_output_rows: int | None = None
) -> list[Tensor]:
    """The values and lengths of the sequences `indices`."""
    op = "jagged_index_select"
    offsets = _offsets_of(op, values, lengths)
    offsets, values, _ = _select(op, values, None, offsets, indices, num_dense_output_rows)
    return [values, offsets.diff().to(lengths.dtype)]


@composite(_PERMUTE)
def permute_1D_sparse_data(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The lengths, values and weights of the sequences `permute`, which may repeat and omit."""
    op = "permute_1D_sparse_data"
    offsets = _offsets_of(op, values, lengths.flatten())
    offsets, values, weights = _select(op, values, weights, offsets, permute, permuted_lengths_sum)
    return offsets.diff().to(lengths.dtype), values, weights


@composite(_PERMUTE)
def permute_2D_sparse_data(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The lengths, values and weights of the features `permute`, for lengths `(features, B)`."""
    op = "permute_2D_sparse_data"
    check_dims(op, "lengths", lengths, 2)
    features, batch = lengths.shape
    permute = checked_entries(permute, 0, features - 1, False, op, "permute")
    firsts = torch.arange(features + 1, device=lengths.device) * batch
    offsets = _offsets_of(op, values, lengths.flatten()).index_select(0, firsts)
    _, values, weights = _select(op, values, weights, offsets, permute, permuted_lengths_sum)
    return lengths.index_select(0, permute.to(lengths.device)), values, weights


@composite(
    "(Tensor values, Tensor lengths, Tensor offsets, Tensor indices, SymInt batch_size, Tensor? weights=None,"
    " SymInt? selected_lengths_sum=None) -> Tensor[]"
)
def keyed_jagged_index_select_dim1(
    values: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch_size: int,
    weights: Tensor | None = None,
    selected_lengths_sum: int | None = None,
) -> list[Tensor]:
    """The values, the lengths and any weights of the samples `indices` of each key's `batch_size`."""
    op = "keyed_jagged_index_select_dim1"
    checks.check_size(op, "batch_size", batch_size)
    owned = _offsets_of(op, values, lengths)
    check_same_offsets(owned, offsets)
    keys = lengths.shape[0] // torch.sym_max(batch_size, 1)
    checks.check_equal(op, "lengths, batch_size for each key", lengths.shape[0], keys * batch_size)
    indices = checked_entries(indices, 0, batch_size - 1, False, op, "indices")
    index = (torch.arange(keys, device=indices.device).unsqueeze(1) * batch_size + indices).flatten()
    offsets, values, weights = _select(op, values, weights, owned, index, selected_lengths_sum)
    return [values, offsets.diff().to(lengths.dtype), *([] if weights is None else [weights])]


@composite("(Tensor x_values, Tensor x_lengths, Tensor start, SymInt slice_length) -> (Tensor, Tensor)")
def jagged_slice(
    x_values: Tensor, x_lengths: Tensor, start: Tensor, slice_length: int
) -> tuple[Tensor, Tensor]:
    """The values and lengths of up to `slice_length` rows of each sequence, from its `start` on."""
    op = "jagged_slice"
    checks.check_size(op, "slice_length", slice_length)
    offsets = _offsets_of(op, x_values, x_lengths)
    start = checked_entries(start, 0, INT64_MAX, False, op, "start")
    checks.check_equal(op, "starts, one for each sequence", start.shape[0], x_lengths.shape[0])
    starts = offsets[:-1] + start
    left = checked_entries(offsets[1:] - starts, 0, INT64_MAX, False, op, "(x_lengths - start)")
    lengths = left.clamp(max=slice_length)
    sliced = lengths_to_offsets(lengths)
    return segment_copy(x_values, starts, sliced, last_entry(sliced)), lengths.to(x_lengths.dtype)


def _true_rows(mask: Tensor) -> Tensor:
    if mask.is_cpu and is_running(mask):
        # NumPy's search has no branch on the mask, and so is ten times as fast as torch's.
        return torch.from_numpy(np.flatnonzero(mask.numpy()))
    return mask.nonzero().squeeze(1)


@composite("(Tensor values, Tensor lengths, Tensor mask, bool? check_length=False) -> (Tensor, Tensor)")
def masked_select_jagged_1d(
    values: Tensor, lengths: Tensor, mask: Tensor, check_length: bool | None = False
) -> tuple[Tensor, Tensor]:
    """The values and lengths of the rows where `mask` holds. Sizes are checked whatever `check_length` is."""
    op = "masked_select_jagged_1d"
    offsets = _offsets_of(op, values, lengths)
    check_dims(op, "mask", mask, 1)
    if mask.dtype != torch.bool:
        raise TypeError(f"{op}: the mask must be boolean, got {mask.dtype}")
    checks.check_equal(op, "entries in the mask, one for each value", mask.shape[0], values.shape[0])
    kept = segment_reduce(mask.long(), offsets, "sum")
    return values.index_select(0, _true_rows(mask)), kept.to(lengths.dtype)
