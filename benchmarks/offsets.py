"""Offsets from lengths, and the row index. njt checks the lengths, and its peers do not."""

from collections.abc import Iterator

import torch

from benchmarks import harness
from benchmarks.batches import row_index_in_torch
from njt_kernels.ops.offsets import lengths_to_offsets, row_index


def _cases(size: int, device: torch.device) -> Iterator[harness.Case]:
    lengths = harness.lengths("lognormal", size, 100).to(device)
    rows, shape = int(lengths.sum()), f"{size} x 100 lognormal"
    peers = {"torch": lambda: torch.nn.functional.pad(lengths.cumsum(0), (1, 0))}
    if fbgemm := harness.fbgemm(device):
        peers["FBGEMM"] = lambda: fbgemm.asynchronous_complete_cumsum(lengths)
    yield harness.Case("lengths to offsets", shape, lambda: lengths_to_offsets(lengths, rows, 100), peers)

    offsets = lengths_to_offsets(lengths, rows)
    peers = {"torch": lambda: row_index_in_torch(offsets, rows)}
    limit = harness.copy_limit(16 * rows, device)
    yield harness.Case("row index", shape, lambda: row_index(offsets, rows).unbind(), peers, limit)


def cases(device: torch.device) -> Iterator[harness.Case]:
    for size in (32, 16384, 262144):
        yield from _cases(size, device)
