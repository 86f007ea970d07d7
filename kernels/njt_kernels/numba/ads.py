"""The ranges of reordered ads, in loops that also check them. The reference explains what fails the check."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from njt_kernels import owned
from njt_kernels.numba import runtime


@runtime.jit
def _rises(offsets: ndarray, end: int) -> bool:
    falls = False
    for at in range(len(offsets) - 1):
        falls |= offsets[at + 1] < offsets[at]
    return not falls and offsets[0] == 0 and offsets[-1] == end


@runtime.jit
def _sequence_ranges(
    starts: ndarray, blocks: ndarray, requests: ndarray, features: int, broadcast: bool
) -> None:
    ads, count = requests[-1], len(requests) - 1
    blocks[-1] = features * ads
    for feature in range(features):
        for request in range(count):
            first, stop = requests[request], requests[request + 1]
            if broadcast:
                for at in range(feature * ads + first, feature * ads + stop):
                    starts[at], blocks[at] = request * features + feature, at
            else:
                at = feature * count + request
                starts[at], blocks[at] = first * features + feature * (stop - first), feature * ads + first


@runtime.jit
def _row_ranges(starts: ndarray, blocks: ndarray, offsets: ndarray, reordered: ndarray) -> bool:
    """Turns ranges of sequences into ranges of rows, and tells whether `reordered` cuts those alike."""
    faults, one = reordered[0], np.uint64(1)
    for at in range(len(starts)):
        source, target, stop = np.uint64(starts[at]), np.uint64(blocks[at]), np.uint64(blocks[at + 1])
        starts[at], blocks[at] = start, block = offsets[source], reordered[target]
        while target < stop:
            source, target = source + one, target + one
            faults |= ((offsets[source] - start) ^ (reordered[target] - block)) | (reordered[target] >> 63)
    blocks[-1] = reordered[-1]
    return bool(faults == 0)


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
    requests = runtime.integers(batch_offsets)
    if device.type != "cpu" or not _rises(requests, ads):
        return NotImplemented
    count = features * (ads if broadcast else len(requests) - 1)
    starts, blocks = runtime.empty((count,), torch.int64), owned.empty(count, device)
    ranges = starts.numpy(), blocks.numpy()
    _sequence_ranges(*ranges, requests, features, broadcast)
    if offsets is not None and reordered is not None:
        source, target = runtime.integers(offsets.cpu()), runtime.integers(reordered.cpu())
        if not (
            _rises(source, rows) and _row_ranges(*ranges, source, target) and total in (None, target[-1])
        ):
            return NotImplemented
    return starts, owned.adopt(blocks, None, ranges[1].copy())
