"""The batches that the suites of primitives share, and the parts of their peers in plain torch."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, bfloat16, float32, int64

from benchmarks import harness
from njt_kernels.ops.offsets import copy_offsets, lengths_to_offsets


class Shape(NamedTuple):
    distribution: str
    size: int
    longest: int
    width: int
    dtype: torch.dtype = float32


_SMALL = Shape("lognormal", 32, 128, 64)
_WIDE = Shape("lognormal", 256, 512, 128)
_NARROW = Shape("lognormal", 16384, 100, 1)
# For ops that have a padded side, which bounds the longest length.
COPIES = {
    "cpu": [
        _SMALL,
        _WIDE,
        Shape("uniform", 256, 256, 72, bfloat16),
        Shape("uniform", 32, 512, 1024),
        _NARROW,
        Shape("uniform", 16384, 40, 1, int64),
        Shape("giant", 512, 4096, 8),
    ],
    "cuda": [
        _SMALL,
        Shape("lognormal", 2048, 1024, 256, bfloat16),
        Shape("uniform", 4096, 512, 72),
        Shape("uniform", 256, 1024, 1024, bfloat16),
        _NARROW,
        Shape("lognormal", 524288, 200, 1),
        Shape("giant", 2048, 16384, 8),
    ],
}
# For ops that work down segments.
FOLDS = {
    "cpu": [
        _SMALL,
        _WIDE,
        _WIDE._replace(dtype=bfloat16),
        Shape("uniform", 256, 128, 1024),
        _NARROW,
        Shape("uniform", 16384, 20, 8),
        Shape("giant", 10000, 200_000, 1),
        Shape("giant", 10000, 100_000, 32),
    ],
    "cuda": [
        _SMALL,
        Shape("lognormal", 2048, 1024, 128),
        Shape("lognormal", 4096, 512, 256, bfloat16),
        Shape("uniform", 256, 512, 1024, bfloat16),
        _NARROW._replace(size=500_000),
        Shape("uniform", 500_000, 20, 8),
        Shape("giant", 10000, 2_000_000, 1),
        Shape("giant", 10000, 500_000, 64),
    ],
}
_LEAST_WIDE_ROW = 64
_BEYOND_CACHE = 1 << 27
_MOST_PADDED_ELEMENTS = 1 << 30
_MOST_LOOPED_SEQUENCES = 256


class Batch:
    """What a peer could keep from one call to the next, such as the index of rows, is built here untimed."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.device, self.size, self.longest = device, shape.size, shape.longest
        self.name = harness.describe(*shape)
        self.host_lengths = harness.lengths(shape.distribution, shape.size, shape.longest)
        self.lengths, self.rows = self.host_lengths.to(device), int(self.host_lengths.sum())
        self.offsets = copy_offsets(lengths_to_offsets(self.host_lengths), device)
        self.values = harness.random((self.rows, shape.width), shape.dtype, device)
        self.sequence = torch.repeat_interleave(self.lengths, output_size=self.rows)
        self.skewed_or_narrow = shape.distribution == "giant" or shape.width < _LEAST_WIDE_ROW
        self.can_pad = shape.size * shape.longest * shape.width <= _MOST_PADDED_ELEMENTS
        self.can_loop = shape.size <= _MOST_LOOPED_SEQUENCES

    def case(
        self, work: str, ours: harness.Call, peers: dict[str, harness.Call], moved_bytes: int | None = None
    ) -> harness.Case:
        """A case with the target that applies to this batch."""
        case = harness.Case(work, self.name, ours, peers)
        if moved_bytes is not None:
            case.limit = harness.copy_limit(moved_bytes, self.device)
        if self.values.is_cpu:
            case.target, case.target_above = 0.9, harness.LARGE
        elif self.skewed_or_narrow:
            case.target = 2
        elif moved_bytes is not None and moved_bytes > _BEYOND_CACHE:
            case.limit_target = 0.85
        return case

    def fold_case(
        self, work: str, ours: Callable[[Tensor], Tensor], peers: dict[str, Any], passes: int, backward: bool
    ) -> harness.Case:
        """For functions of the values that move them `passes` times. Peers that are false are left out."""
        bind = harness.with_backward if backward else functools.partial
        calls = {name: bind(peer, self.values) for name, peer in peers.items() if peer}
        work += " and backward" * backward
        case = self.case(work, bind(ours, self.values), calls, passes * self.values.nbytes)
        if self.values.is_cuda:
            case.target, case.limit_target = 2, None
        # Peers add long segments up one row at a time, in the dtype of the values.
        case.tolerance = 0.1 if self.values.itemsize < 4 else 1e-3
        return case

    def in_torch(self, function: Callable[..., Any], *args: Any) -> dict[str, harness.Call]:
        """`function(*args)` as peers."""
        return {name: functools.partial(peer, *args) for name, peer in self._forms(function).items()}

    def by_scatters(self, function: Callable[..., Tensor], *args: Any) -> dict[str, Any]:
        """`function(values, each row's sequence, B, *args)` as peers of `fold_case`."""
        return {
            f"scatters in {name}": lambda values, peer=peer: peer(values, self.sequence, self.size, *args)
            for name, peer in self._forms(function).items()
        }

    def _forms(self, function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
        """Eager, and compiled where a GPU target asks for the fastest. Compiling all would take too long."""
        compiles = self.values.is_cuda and self.skewed_or_narrow
        return {"torch": function} | ({"compiled torch": _compiled(function)} if compiles else {})

    def in_fbgemm(self, call: Callable[[Any], Any]) -> dict[str, harness.Call]:
        ops = harness.fbgemm(self.device)
        return {"FBGEMM": functools.partial(call, ops)} if ops else {}

    def pad(self, values: Tensor, fill: float = 0) -> Tensor:
        return torch.ops.aten._jagged_to_padded_dense_forward(values, [self.offsets], [self.longest], fill)

    def unpad(self, padded: Tensor) -> Tensor:
        return torch.ops.aten._padded_dense_to_jagged_forward(padded, [self.offsets], self.rows)

    def nested(self, values: Tensor) -> Tensor:
        return torch.nested.nested_tensor_from_jagged(values, self.offsets, max_seqlen=self.longest)

    def each(self, function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        return torch.cat([function(rows) for rows in values.split(self.host_lengths.tolist())])


def batches(shapes: dict[str, list[Shape]], device: torch.device) -> Iterator[Batch]:
    return (Batch(shape, device) for shape in shapes[device.type])


def row_index_in_torch(offsets: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each row's sequence and position, by the faster way on each device."""
    row = torch.arange(rows, device=offsets.device)
    if offsets.is_cpu:
        sequence = torch.repeat_interleave(offsets.diff(), output_size=rows)
    else:
        sequence = torch.bucketize(row, offsets, right=True) - 1
    return sequence, row - offsets.index_select(0, sequence)


def select_in_torch(values: Tensor, offsets: Tensor, index: Tensor, rows: int) -> Tensor:
    starts = offsets[index]
    selected = torch.nn.functional.pad((offsets[index + 1] - starts).cumsum(0), (1, 0))
    sequence, position = row_index_in_torch(selected, rows)
    return values.index_select(0, starts.index_select(0, sequence) + position)


def reduce_in_torch(values: Tensor, sequence: Tensor, size: int, op: str) -> Tensor:
    """A "sum" or an "amax" of each segment, in float32."""
    out = values.new_full((size, values.shape[1]), 0 if op == "sum" else -math.inf, dtype=float32)
    return out.scatter_reduce_(0, sequence[:, None].expand(values.shape), values.float(), op)


def softmax_in_torch(values: Tensor, sequence: Tensor, size: int) -> Tensor:
    peaks = reduce_in_torch(values.detach(), sequence, size, "amax")
    weights = (values - peaks.index_select(0, sequence)).exp()
    sums = reduce_in_torch(weights, sequence, size, "sum")
    return (weights / sums.index_select(0, sequence)).to(values.dtype)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True, fullgraph=True)
