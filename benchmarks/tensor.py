"""Features as users call them on a JaggedTensor, eagerly and compiled, beside torch.nested and torch."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import harness
from benchmarks.batches import Batch, Shape, batches, reduce_in_torch, select_in_torch, softmax_in_torch
from benchmarks.harness import Case
from njt import JaggedTensor

_SHAPES = {
    "cpu": [Shape("lognormal", 256, 512, 128), Shape("uniform", 16384, 40, 4)],
    "cuda": [Shape("lognormal", 2048, 1024, 256, torch.bfloat16)],
}
# A function of a JaggedTensor, and its peers, which are functions of the values.
_Feature = tuple[Callable[[JaggedTensor], Tensor], dict[str, Callable[[Tensor], Tensor]]]


def _plain(result: Any) -> Tensor:
    return result.values() if isinstance(result, JaggedTensor) or result.is_nested else result


def _tiny_ops(device: torch.device) -> Iterator[Case]:
    x = JaggedTensor.from_lengths(torch.randn(10, 8, device=device), [3, 2, 5])
    weight = torch.eye(8, device=device)
    nested = torch.nested.nested_tensor_from_jagged(x.values(), x.offsets(), None, 1, 2, 5)
    functions = {
        "x + x": lambda x: x + x,
        "relu": torch.relu,
        "linear": lambda x: F.linear(x, weight),
        "layer_norm": lambda x: F.layer_norm(x, (8,)),
        "transpose": lambda x: x.transpose(1, 2),
        "sum": lambda x: x.sum(1),
    }
    for work, function in functions.items():
        # The two lay their results out differently, so the elements are compared here, in order of size.
        results = (_plain(function(each)).flatten().sort()[0] for each in (x, nested))
        harness.check_agreement(work, *results, None)
        peers = {"torch.nested": functools.partial(function, nested)}
        yield Case("tiny op", work, functools.partial(function, x), peers, target=4, tolerance=math.inf)


def _features(batch: Batch, x: JaggedTensor) -> dict[str, _Feature]:
    dense, mask, nested = torch.randn(x.shape, dtype=x.dtype, device=x.device), x.mask(), batch.nested
    index, segments = torch.randperm(batch.size, device=x.device), (batch.sequence, batch.size)
    return {
        "pad": (lambda x: x.to_padded(), {"torch.nested": lambda rows: nested(rows).to_padded_tensor(0)}),
        "add dense": (lambda x: x + dense, {"torch": lambda rows: rows + dense[mask]}),
        "index select": (
            lambda x: x.index_select(0, index),
            {"torch": lambda rows: select_in_torch(rows, batch.offsets, index, batch.rows)},
        ),
        "sum": (
            lambda x: x.sum(1),
            {"torch": lambda rows: reduce_in_torch(rows, *segments, "sum").to(rows.dtype)},
        ),
        "softmax": (lambda x: x.softmax(1), {"torch": lambda rows: softmax_in_torch(rows, *segments)}),
        "cumsum": (
            lambda x: x.cumsum(1),
            {
                "torch.nested": lambda rows: (
                    nested(rows).to_padded_tensor(0).cumsum(1, dtype=torch.float32)[mask]
                )
            },
        ),
    }


def _interfaces(
    batch: Batch, work: str, ours: Callable[..., Tensor], peers: dict[str, Any], given: Tensor
) -> Iterator[Case]:
    """`ours` and `peers` are functions of `given`."""
    torch.compiler.reset()
    for interface, function in (("", ours), (", compiled", torch.compile(ours, fullgraph=True))):
        for passes, bind in (("", functools.partial), (" and backward", harness.with_backward)):
            calls = {name: bind(peer, given) for name, peer in peers.items()}
            yield Case(work + passes + interface, batch.name, bind(function, given), calls)


def _cases(batch: Batch) -> Iterator[Case]:
    x = JaggedTensor.from_lengths(batch.values, batch.host_lengths)
    mask = x.mask()

    def on_values(function: Callable[[JaggedTensor], Tensor], values: Tensor) -> Tensor:
        return _plain(function(x.with_values(values)))

    def unpad(dense: Tensor) -> Tensor:
        return JaggedTensor.from_padded(dense, batch.lengths).values()

    for work, (function, peers) in _features(batch, x).items():
        yield from _interfaces(batch, work, functools.partial(on_values, function), peers, batch.values)
    yield from _interfaces(batch, "unpad", unpad, {"torch": lambda dense: dense[mask]}, x.to_padded())


def cases(device: torch.device) -> Iterator[Case]:
    yield from _tiny_ops(device)
    for batch in batches(_SHAPES, device):
        yield from _cases(batch)
