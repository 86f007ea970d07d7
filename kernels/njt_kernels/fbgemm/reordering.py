"""Batched ads from [request][feature][ad] order to [feature][request][ad]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from njt_kernels import checks
from njt_kernels.fbgemm.composite import check_dims, check_same_offsets, composite, last_entry
from njt_kernels.fbgemm.windows import check_level
from njt_kernels.ops.copy import segment_copy
from njt_kernels.ops.offsets import copy_offsets, lengths_to_offsets, select_offsets
from njt_kernels.ops.reduce import segment_repeat


def _reorder(op: str, entries: Tensor, batch_offsets: Tensor, ads: int, broadcast: bool) -> Tensor:
    """`(features, ads)`, from an entry for each feature of each ad or, with `broadcast`, of each request."""
    check_level(op, batch_offsets)
    requests = copy_offsets(batch_offsets, entries.device, ads)
    owners, owner = (requests.shape[0] - 1, "request") if broadcast else (ads, "ad")
    features = entries.shape[0] // torch.sym_max(owners, 1)
    checks.check_equal(op, f"sequences, as many for each {owner}", entries.shape[0], features * owners)
    if broadcast:
        return segment_repeat(entries.reshape(owners, features), requests, ads).T
    counts = requests.diff()
    starts = torch.addcmul(
        requests[:-1] * features, torch.arange(features, device=entries.device)[:, None], counts
    )
    blocks = lengths_to_offsets(counts.repeat(features), entries.shape[0])
    return segment_copy(entries, starts.flatten(), blocks, entries.shape[0]).view(features, ads)


@composite(
    "(Tensor cat_ad_lengths, Tensor batch_offsets, SymInt num_ads_in_batch, bool broadcast_lengths=False,"
    " SymInt max_batch_size=0) -> Tensor"
)
def reorder_batched_ad_lengths(
    cat_ad_lengths: Tensor,
    batch_offsets: Tensor,
    num_ads_in_batch: int,
    broadcast_lengths: bool = False,
    max_batch_size: int = 0,
) -> Tensor:
    """The reordered lengths. A positive `max_batch_size` pads each feature with zeros to that many ads."""
    op = "reorder_batched_ad_lengths"
    check_dims(op, "cat_ad_lengths", cat_ad_lengths, 1)
    checks.check_size(op, "max_batch_size", max_batch_size)
    lengths = _reorder(op, cat_ad_lengths, batch_offsets, num_ads_in_batch, broadcast_lengths)
    if max_batch_size > 0:
        checks.check_size(op, "max_batch_size - num_ads_in_batch", max_batch_size - num_ads_in_batch)
        lengths = F.pad(lengths, (0, max_batch_size - num_ads_in_batch))
    return lengths.flatten()


@composite(
    "(Tensor cat_ad_offsets, Tensor cat_ad_indices, Tensor reordered_cat_ad_offsets, Tensor batch_offsets,"
    " SymInt num_ads_in_batch, bool broadcast_indices=False, SymInt num_indices_after_broadcast=-1) -> Tensor"
)
def reorder_batched_ad_indices(
    cat_ad_offsets: Tensor,
    cat_ad_indices: Tensor,
    reordered_cat_ad_offsets: Tensor,
    batch_offsets: Tensor,
    num_ads_in_batch: int,
    broadcast_indices: bool = False,
    num_indices_after_broadcast: int = -1,
) -> Tensor:
    """The reordered sequences, whose offsets must be `reordered_cat_ad_offsets`."""
    op = "reorder_batched_ad_indices"
    checks.check_rank(op, "cat_ad_indices", cat_ad_indices, 1)
    rows, device = cat_ad_indices.shape[0], cat_ad_indices.device
    offsets = copy_offsets(cat_ad_offsets, device, rows)
    sequences = torch.arange(offsets.shape[0] - 1, device=device)
    order = _reorder(op, sequences, batch_offsets, num_ads_in_batch, broadcast_indices).flatten()
    total: int | None = rows
    if broadcast_indices:
        total = None if num_indices_after_broadcast == -1 else num_indices_after_broadcast
    starts, reordered = select_offsets(offsets, order, rows, total)
    check_same_offsets(reordered, reordered_cat_ad_offsets)
    return segment_copy(cat_ad_indices, starts, reordered, last_entry(reordered) if total is None else total)
