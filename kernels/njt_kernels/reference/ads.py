"""The ranges of reordered ads, from the primitives that make and check offsets."""

import torch
from torch import Tensor

from njt_kernels.ops.copy import range_rows
from njt_kernels.ops.offsets import copy_offsets, lengths_to_offsets, row_index, same_offsets, select_offsets


def ad_ranges(
    batch_offsets: Tensor,
    offsets: Tensor | None,
    reordered: Tensor | None,
    device: torch.device,
    ads: int,
    features: int,
    broadcast: bool,
    rows: int,
    total: int | None,
) -> tuple[Tensor, Tensor]:
    firsts, blocks = _sequence_ranges(copy_offsets(batch_offsets, device, ads), ads, features, broadcast)
    if offsets is None:
        return firsts, blocks
    offsets = copy_offsets(offsets, device, rows)
    order = firsts if broadcast else range_rows(firsts, blocks, features * ads, features * ads)
    starts, packed = select_offsets(offsets, order, rows, total)
    same_offsets(packed, reordered)
    if broadcast:
        return starts, packed
    return offsets.index_select(0, firsts), copy_offsets(packed.index_select(0, blocks), device, total)


def _sequence_ranges(requests: Tensor, ads: int, features: int, broadcast: bool) -> tuple[Tensor, Tensor]:
    feature = torch.arange(features, device=requests.device)[:, None]
    if broadcast:
        firsts = row_index(requests, ads)[0] * features + feature
        counts = requests.new_ones(ads)
    else:
        counts = requests.diff()
        firsts = torch.addcmul(requests[:-1] * features, feature, counts)
    return firsts.flatten(), lengths_to_offsets(counts.repeat(features), features * ads)
