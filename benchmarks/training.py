"""What the suites of models share: a training step, and the memory that it keeps."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks import harness


def step_of(loss: Callable[[], Tensor], model: torch.nn.Module) -> harness.Call:
    """A training step, less the optimiser. Two gradients stand for all in the check of agreement."""
    parameters = list(model.parameters())
    return lambda: torch.autograd.grad(loss(), parameters)[:: len(parameters) - 1]


def report_memory(work: str, measure: Callable[[Any], int], calls: dict[str, Any]) -> None:
    sizes = {name: measure(call) for name, call in calls.items()}
    figures = "; ".join(
        f"{name} {size / 1e6:.0f} MB ({size / sizes['njt']:.1f}x)" for name, size in sizes.items()
    )
    print(f"{work}: {figures}", file=sys.stderr)


def saved_for_backward(loss: Callable[[], Tensor], model: torch.nn.Module | None = None) -> int:
    """The bytes of activations that the forward pass keeps."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss()
    for parameter in model.parameters() if model else ():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storages.values())
