"""Features as users call them on a JaggedTensor, eagerly and compiled, beside torch.nested and padding."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import harness
from benchmarks.harness import Case
from njt import JaggedTensor

_SHAPES = {
    "cpu": [("lognormal", 256, 512, 128, torch.float32), ("uniform", 16384, 40, 4, torch.float32)],
    "cuda": [("lognormal", 2048, 1024, 256, torch.bfloat16), ("uniform", 262144, 40, 4, torch.float32)],
}
_TINY = {
    "x + x": lambda x: x + x,
    "relu": torch.relu,
    "linear": lambda x: F.linear(x, _identity(x.device)),
    "layer_norm": lambda x: F.layer_norm(x, (8,)),
    "transpose": lambda x: x.transpose(1, 2),
    "sum": lambda x: x.sum(1),
}


@functools.cache
def _identity(device: torch.device) -> Tensor:
    return torch.eye(8, device=device)


def _pair(values: Tensor, lengths: Tensor) -> tuple[JaggedTensor, Tensor]:
    x = JaggedTensor.from_lengths(values, lengths)
    return x, torch.nested.nested_tensor_from_jagged(
        values, x.offsets(), None, 1, int(lengths.min()), x.max_length
    )


def _plain(function: Callable[[Any], Any]) -> Callable[[Any], Tensor]:
    def run(x: Any) -> Tensor:
        result = function(x)
        return result.values() if isinstance(result, JaggedTensor) or result.is_nested else result

    return run


def _features(
    x: JaggedTensor, nested: Any
) -> dict[str, tuple[Callable[[Any], Any], dict[str, harness.Call]]]:
    """Each feature on a JaggedTensor, and its peers."""
    dense, lengths, offsets = torch.randn(x.shape, dtype=x.dtype, device=x.device), x.lengths(), x.offsets()
    padded, mask, index = x.to_padded(), x.mask(), torch.randperm(x.size(0), device=x.device)

    def unpadded() -> Tensor:
        return torch.nested.narrow(dense, 1, 0, lengths, layout=torch.jagged).contiguous().values()

    def added() -> Tensor:
        return (nested + torch.nested.nested_tensor_from_jagged(dense[mask], offsets)).values()

    return {
        "pad": (lambda x: x.to_padded(), {"torch.nested": lambda: nested.to_padded_tensor(0)}),
        "unpad": (
            lambda x: JaggedTensor.from_padded(dense, lengths),
            {"torch.nested": unpadded, "torch": lambda: dense[mask]},
        ),
        "add dense": (
            lambda x: x + dense,
            {"torch.nested": added, "torch": lambda: x.values() + dense[mask]},
        ),
        "index select": (lambda x: x.index_select(0, index), {"padding": lambda: padded[index][mask[index]]}),
        "sum": (
            lambda x: x.sum(1),
            {"torch.nested": lambda: nested.sum(1), "padding": lambda: padded.sum(1)},
        ),
        "softmax": (lambda x: x.softmax(1), {"torch.nested": lambda: nested.softmax(1).values()}),
        "cumsum": (lambda x: x.cumsum(1), {"padding": lambda: padded.cumsum(1, dtype=torch.float32)[mask]}),
    }


def cases(device: torch.device) -> Iterator[Case]:
    x, nested = _pair(torch.randn(10, 8, device=device), torch.tensor([3, 2, 5]))
    for work, function in _TINY.items():
        harness.check_agreement(work, _plain(function)(x).sum(), _plain(function)(nested).sum(), 1e-2)
        peers = {"torch.nested": functools.partial(function, nested)}
        yield Case("tiny op", work, functools.partial(function, x), peers, target=4, tolerance=float("inf"))
    for distribution, batch, longest, width, dtype in _SHAPES[device.type]:
        lengths = harness.lengths(distribution, batch, longest).clamp(min=1)
        x, nested = _pair(harness.random((int(lengths.sum()), width), dtype, device), lengths)
        shape = harness.describe(distribution, batch, longest, width, dtype)
        for work, (function, peers) in _features(x, nested).items():
            yield Case(work, shape, functools.partial(_plain(function), x), peers)
            torch.compiler.reset()
            compiled = torch.compile(_plain(function), fullgraph=True)
            yield Case(f"{work}, compiled", shape, functools.partial(compiled, x), peers)
