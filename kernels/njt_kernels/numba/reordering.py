"""FBGEMM's reordering of ads, in loops that also check it. The composites explain what fails a check."""

from typing import Any

import numpy as np
from numpy import ndarray
from torch import Tensor

from njt_kernels.numba import runtime
from njt_kernels.numba.copy import copy_ranges
from njt_kernels.numba.integers import rises


@runtime.jit
def _sequence_ranges(requests: ndarray, ads: int, sequences: int, broadcast: bool) -> ndarray:
    """The starts and the offsets of the runs of sequences that move together, or no columns on a fault."""
    count = len(requests) - 1
    owners = count if broadcast else ads
    if owners <= 0 or sequences % owners or not rises(requests, ads):
        return np.empty((2, 0), np.int64)
    features = sequences // owners
    ranges = np.empty((2, features * (ads if broadcast else count) + 1), np.int64)
    starts, blocks = ranges[0], ranges[1]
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
    return ranges


@runtime.jit
def _row_ranges(ranges: ndarray, offsets: ndarray, rows: int, reordered: ndarray) -> bool:
    """Turns ranges of sequences into ranges of rows, and tells whether `reordered` cuts those alike."""
    starts, blocks = ranges[0], ranges[1]
    if len(blocks) == 0 or len(reordered) != blocks[-1] + 1 or not rises(offsets, rows):
        return False
    faults, one = np.int64(reordered[0]), np.uint64(1)
    for at in range(len(starts) - 1):
        source, target, stop = np.uint64(starts[at]), np.uint64(blocks[at]), np.uint64(blocks[at + 1])
        starts[at], blocks[at] = start, block = offsets[source], reordered[target]
        while target < stop:
            source, target = source + one, target + one
            faults |= ((offsets[source] - start) ^ (reordered[target] - block)) | (reordered[target] >> 63)
    blocks[-1] = reordered[-1]
    return bool(faults == 0)


def reorder_batched_ad_lengths(
    lengths: Tensor, requests: Tensor, ads: int, broadcast: bool = False, max_batch_size: int = 0
) -> Any:
    flat = lengths.dim() == requests.dim() == 1
    if max_batch_size or not (flat and runtime.are_indices(lengths, requests)):
        return NotImplemented
    ranges = _sequence_ranges(requests.numpy(), ads, lengths.numel(), broadcast)
    return copy_ranges(lengths, ranges[0], ranges[1], ranges.item(-1)) if ranges.size else NotImplemented


def reorder_batched_ad_indices(
    offsets: Tensor,
    values: Tensor,
    reordered: Tensor,
    requests: Tensor,
    ads: int,
    broadcast: bool = False,
    total: int = -1,
) -> Any:
    flat = offsets.dim() == reordered.dim() == requests.dim() == 1
    if not (flat and runtime.are_indices(offsets, reordered, requests) and values.is_cpu and values.dim()):
        return NotImplemented
    ranges = _sequence_ranges(requests.numpy(), ads, offsets.numel() - 1, broadcast)
    if not _row_ranges(ranges, offsets.numpy(), values.shape[0], reordered.numpy()):
        return NotImplemented
    rows = ranges.item(-1)
    return (
        NotImplemented
        if broadcast and total not in (-1, rows)
        else copy_ranges(values, ranges[0], ranges[1], rows)
    )
