"""Batched ads from [request][feature][ad] order to [feature][request][ad]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from njt_kernels import checks
from njt_kernels.fbgemm.composite import check_dims, check_same_offsets, composite, last_entry
from njt_kernels.ops.copy import range_rows, segment_copy
from njt_kernels.ops.offsets import (
    check_integers,
    check_level,
    copy_offsets,
    lengths_to_offsets,
    row_index,
    select_offsets,
)


def _features(op: str, sequences: int, batch_offsets: Tensor, ads: int, broadcast: bool) -> int:
    """There is a sequence for each feature of each ad or, with `broadcast`, of each request."""
    check_level(op, batch_offsets)
    checks.check_size(op, "num_ads_in_batch", ads)
    owners, owner = (batch_offsets.shape[0] - 1, "request") if broadcast else (ads, "ad")
    features = sequences // torch.sym_max(owners, 1)
    checks.check_equal(op, f"sequences, as many for each {owner}", sequences, features * owners)
    return features


def _ranges(requests: Tensor, ads: int, features: int, broadcast: bool) -> tuple[Tensor, Tensor]:
    """The starts and offsets of the runs of sequences that move together, in their new order.

    A run is one feature of one request or, with `broadcast`, of one ad.
    """
    feature = torch.arange(features, device=requests.device)[:, None]
    if broadcast:
        firsts, counts = row_index(requests, ads)[0] * features + feature, requests.new_ones(ads)
    else:
        counts = requests.diff()
        firsts = requests[:-1] * features + feature * counts
    return firsts.flatten(), lengths_to_offsets(counts.repeat(features), features * ads)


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
    rows, ads, device = cat_ad_lengths.shape[0], num_ads_in_batch, cat_ad_lengths.device
    features = _features(op, rows, batch_offsets, ads, broadcast_lengths)
    ranges = _ranges(copy_offsets(batch_offsets, device, ads), ads, features, broadcast_lengths)
    lengths = segment_copy(cat_ad_lengths, *ranges, features * ads)
    if max_batch_size > 0:
        checks.check_size(op, "max_batch_size - num_ads_in_batch", max_batch_size - ads)
        return F.pad(lengths.view(features, ads), (0, max_batch_size - ads)).flatten()
    return lengths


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
    check_level(op, cat_ad_offsets)
    rows, ads, device = cat_ad_indices.shape[0], num_ads_in_batch, cat_ad_indices.device
    features = _features(op, cat_ad_offsets.shape[0] - 1, batch_offsets, ads, broadcast_indices)
    total: int | None = rows
    if broadcast_indices:
        total = None if num_indices_after_broadcast == -1 else num_indices_after_broadcast
    check_integers(op, "reordered_cat_ad_offsets", reordered_cat_ad_offsets)
    checks.check_equal(op, "reordered offsets", reordered_cat_ad_offsets.shape[0], features * ads + 1)
    firsts, runs = _ranges(copy_offsets(batch_offsets, device, ads), ads, features, broadcast_indices)
    order = firsts if broadcast_indices else range_rows(firsts, runs, features * ads, features * ads)
    starts, reordered = select_offsets(copy_offsets(cat_ad_offsets, device, rows), order, rows, total)
    check_same_offsets(reordered, reordered_cat_ad_offsets)
    return segment_copy(cat_ad_indices, starts, reordered, last_entry(reordered) if total is None else total)
