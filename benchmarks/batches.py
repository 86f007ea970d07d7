"""The batches that the suites of copies share, and their peers' common parts."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks import harness
from njt_kernels.ops.offsets import copy_offsets, lengths_to_offsets

# The distribution of lengths, the batch size, the longest length, the rows' width and the dtype.
_SHAPES = {
    "cpu": [
        ("lognormal", 32, 128, 64, torch.float32),
        ("lognormal", 256, 512, 128, torch.float32),
        ("uniform", 256, 256, 72, torch.bfloat16),
        ("uniform", 32, 512, 1024, torch.float32),
        ("lognormal", 16384, 100, 1, torch.float32),
        ("uniform", 16384, 40, 1, torch.int64),
        ("giant", 512, 4096, 8, torch.float32),
    ],
    "cuda": [
        ("lognormal", 32, 128, 64, torch.float32),
        ("lognormal", 2048, 1024, 256, torch.bfloat16),
        ("uniform", 4096, 512, 72, torch.float32),
        ("uniform", 256, 1024, 1024, torch.bfloat16),
        ("lognormal", 16384, 100, 1, torch.float32),
        ("lognormal", 524288, 200, 1, torch.float32),
        ("giant", 2048, 16384, 8, torch.float32),
    ],
}
_WIDE = 64
_BEYOND_CACHE = 1 << 27


@dataclasses.dataclass
class Batch:
    shape: str
    values: Tensor
    lengths: Tensor
    offsets: Tensor
    longest: int
    skewed_or_narrow: bool

    def case(
        self, work: str, ours: harness.Call, peers: dict[str, harness.Call], moved_bytes: int | None = None
    ) -> harness.Case:
        """A case with the target that applies to this batch."""
        case = harness.Case(work, self.shape, ours, peers)
        if moved_bytes is not None:
            case.limit = harness.copy_limit(moved_bytes, self.values.device)
        if self.values.is_cpu:
            case.target, case.target_above = 0.9, 200e-6
        elif self.skewed_or_narrow:
            case.target = 2
        elif moved_bytes is not None and moved_bytes > _BEYOND_CACHE:
            case.limit_target = 0.85
        return case

    def in_torch(self, function: Callable[..., Any], *args: Any) -> dict[str, harness.Call]:
        """`function(*args)` as a peer: eagerly, and compiled where a GPU target asks for the fastest."""
        peers = {"torch": function}
        if self.values.is_cuda and self.skewed_or_narrow:
            peers["compiled torch"] = _compiled(function)
        return {name: functools.partial(peer, *args) for name, peer in peers.items()}

    def in_fbgemm(self, call: Callable[[Any], Any]) -> dict[str, harness.Call]:
        ops = harness.fbgemm(self.values.device)
        return {"FBGEMM": functools.partial(call, ops)} if ops else {}


def batches(device: torch.device) -> Iterator[Batch]:
    for distribution, size, longest, width, dtype in _SHAPES[device.type]:
        lengths = harness.lengths(distribution, size, longest)
        yield Batch(
            harness.describe(distribution, size, longest, width, dtype),
            harness.random((int(lengths.sum()), width), dtype, device),
            lengths.to(device),
            copy_offsets(lengths_to_offsets(lengths), device),
            longest,
            distribution == "giant" or width < _WIDE,
        )


def row_index_in_torch(offsets: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each row's sequence and position, by the faster way on each device."""
    row = torch.arange(rows, device=offsets.device)
    if offsets.is_cpu:
        sequence = torch.repeat_interleave(offsets.diff(), output_size=rows)
    else:
        sequence = torch.bucketize(row, offsets, right=True) - 1
    return sequence, row - offsets.index_select(0, sequence)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True, fullgraph=True)
