"""Offsets in one pass that also checks its input. The reference explains what fails the check."""

import numpy as np
import torch
from torch import Tensor

from njt_kernels import metadata, owned
from njt_kernels.entries import INT64_MAX
from njt_kernels.numba import runtime
from njt_kernels.numba.integers import scan
from njt_kernels.numba.memory import pointer, segment_of
from njt_kernels.numba.pieces import in_blocks


@runtime.jit
def _select(out: int, lengths: np.ndarray, offsets: np.ndarray, index: np.ndarray) -> bool:
    starts = pointer(out, offsets)
    for at in range(len(index)):
        chosen = np.uint64(index[at])
        if chosen >= np.uint64(len(offsets) - 1):
            return False
        starts[at], lengths[at] = offsets[chosen], offsets[chosen + np.uint64(1)] - offsets[chosen]
    return True


@runtime.loop
def _row_index(begin: int, end: int, out: np.ndarray, offsets: np.ndarray) -> None:
    """What is written past the end of a sequence, the next ones overwrite."""
    sequences, positions = out[0], out[1]
    for sequence in range(segment_of(offsets, begin), segment_of(offsets, end - 1) + 1):
        start = offsets[sequence]
        first, last = max(start, begin), min(offsets[sequence + 1], end)
        for row in range(np.uint64(first), np.uint64(first + in_blocks(last - first, end - first))):
            sequences[row], positions[row] = sequence, np.int64(row) - start


def lengths_to_offsets(lengths: Tensor, total: int | None, max_length: int | None) -> Tensor:
    return _pack(lengths.numpy(), total, max_length)


def select_offsets(
    offsets: Tensor, index: Tensor, source_rows: int, total: int | None, max_length: int | None
) -> tuple[Tensor, Tensor]:
    starts, lengths = runtime.empty(index.shape, torch.int64), np.empty(index.shape[0], np.int64)
    if not _select(starts.data_ptr(), lengths, metadata.host_offsets(offsets), index.numpy()):
        return NotImplemented
    packed = _pack(lengths, total, max_length)
    return packed if packed is NotImplemented else (starts, packed)


def row_index(offsets: Tensor, rows: int) -> Tensor:
    out = runtime.empty((2, rows), torch.int64)
    _row_index(rows, out.nbytes, out.numpy(), metadata.host_offsets(offsets))
    return out


def _pack(lengths: np.ndarray, total: int | None, max_length: int | None) -> Tensor:
    offsets, host = owned.empty(len(lengths), owned.CPU), np.empty(len(lengths) + 1, np.int64)
    rows = _scan_twice(offsets.data_ptr(), host, lengths, INT64_MAX if max_length is None else max_length)
    return metadata.own(offsets, host, rows) if rows >= 0 and total in (None, rows) else NotImplemented


@runtime.jit
def _scan_twice(out: int, host: np.ndarray, lengths: np.ndarray, max_length: int) -> int:
    """Write the offsets and their copy. Gives the last, or -1 if the lengths are not valid."""
    valid, copy = scan(host, lengths), pointer(out, host)
    for at in range(len(lengths)):
        valid &= host[at + 1] - host[at] <= max_length
    for at in range(len(host)):
        copy[at] = host[at]
    return host[-1] if valid else -1
