"""Batches, and peers made of plain torch, for the suites of ops that work down segments."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks import harness
from njt_kernels.ops.offsets import copy_offsets, lengths_to_offsets

# Distribution, sequences, longest length, row width and dtype.
_SHAPES = {
    "cpu": [
        ("lognormal", 32, 128, 64, torch.float32),
        ("lognormal", 256, 512, 128, torch.float32),
        ("lognormal", 256, 512, 128, torch.bfloat16),
        ("uniform", 256, 128, 1024, torch.float32),
        ("lognormal", 16384, 100, 1, torch.float32),
        ("uniform", 16384, 20, 8, torch.float32),
        ("giant", 10000, 200_000, 1, torch.float32),
        ("giant", 10000, 100_000, 32, torch.float32),
    ],
    "cuda": [
        ("lognormal", 32, 128, 64, torch.float32),
        ("lognormal", 2048, 1024, 128, torch.float32),
        ("lognormal", 4096, 512, 256, torch.bfloat16),
        ("uniform", 256, 512, 1024, torch.bfloat16),
        ("lognormal", 500_000, 100, 1, torch.float32),
        ("uniform", 500_000, 20, 8, torch.float32),
        ("giant", 10000, 2_000_000, 1, torch.float32),
        ("giant", 10000, 500_000, 64, torch.float32),
    ],
}
_MOST_PADDED_ELEMENTS = 1 << 30
_MOST_LOOPED_SEQUENCES = 256


class Batch:
    """What a peer could keep from one call to the next, such as the index of rows, is built here untimed."""

    def __init__(
        self,
        device: torch.device,
        distribution: str,
        batch: int,
        longest: int,
        width: int,
        dtype: torch.dtype,
    ) -> None:
        self.device, self.size, self.longest = device, batch, longest
        self.name = harness.describe(distribution, batch, longest, width, dtype)
        self.host_lengths = harness.lengths(distribution, batch, longest)
        self.lengths = self.host_lengths.to(device)
        self.rows = int(self.host_lengths.sum())
        self.offsets = copy_offsets(lengths_to_offsets(self.host_lengths), device)
        self.values = harness.random((self.rows, width), dtype, device)
        self.sequence = torch.repeat_interleave(self.lengths, output_size=self.rows)
        self.can_pad = batch * longest * width <= _MOST_PADDED_ELEMENTS
        self.can_loop = batch <= _MOST_LOOPED_SEQUENCES

    def pad(self, values: Tensor, fill: float = 0) -> Tensor:
        return torch.ops.aten._jagged_to_padded_dense_forward(values, [self.offsets], [self.longest], fill)

    def unpad(self, padded: Tensor) -> Tensor:
        return torch.ops.aten._padded_dense_to_jagged_forward(padded, [self.offsets], self.rows)

    def nested(self, values: Tensor) -> Tensor:
        return torch.nested.nested_tensor_from_jagged(values, self.offsets, max_seqlen=self.longest)

    def each(self, function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        return torch.cat([function(rows) for rows in values.split(self.host_lengths.tolist())])

    def scatter(self, values: Tensor, op: str) -> Tensor:
        """A "sum" or an "amax" of each segment, in float32."""
        out = values.new_full(
            (self.size, values.shape[1]), 0 if op == "sum" else -math.inf, dtype=torch.float32
        )
        return out.scatter_reduce_(0, self.sequence[:, None].expand(values.shape), values.float(), op)

    def case(
        self,
        work: str,
        ours: Callable[[Tensor], Tensor],
        peers: dict[str, Any],
        *,
        passes: int,
        backward: bool = False,
    ) -> harness.Case:
        """Peers that are not callable are left out. The work must move the values `passes` times."""
        bind = harness.with_backward if backward else functools.partial
        return harness.Case(
            work + ", with backward" * backward,
            self.name,
            bind(ours, self.values),
            {name: bind(peer, self.values) for name, peer in peers.items() if callable(peer)},
            harness.copy_limit(passes * self.values.nbytes, self.device),
            target=2 if self.device.type == "cuda" else 0.9,
            target_above=0 if self.device.type == "cuda" else 200e-6,
            # Peers add long segments up one row at a time, in the dtype of the values.
            tolerance=0.1 if self.values.itemsize < 4 else 1e-3,
        )


def batches(device: torch.device) -> Iterator[Batch]:
    return (Batch(device, *shape) for shape in _SHAPES[device.type])
