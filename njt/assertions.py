"""Checks of data that cost no wait for a device, and that survive compilation."""

import builtins

import torch
from torch import Tensor

from njt_kernels.checks import has_data
from njt_kernels.internals import assert_on_device
from njt_kernels.library import LIBRARY


def require(valid: Tensor, error: type[Exception], message: str, sequences: Tensor | None = None) -> None:
    """Raise unless all of `valid` holds. On a GPU it is a device-side assertion.

    "{at}" in the message becomes the sequence at fault: from `sequences`, or else the index in dim 0.
    """
    if has_data(valid):
        _require(valid, sequences, error.__name__, message)
    else:
        # The op keeps the error out of Inductor's kernels, and the assertion keeps the op in the graph.
        assert_on_device(torch.ops.njt.require(valid, sequences, error.__name__, message), "unreachable")


def _require(valid: Tensor, sequences: Tensor | None, error: str, message: str) -> Tensor:
    if not valid.is_cpu:
        assert_on_device(valid.all(), message.replace("sequence {at}", "a sequence"))
    elif not valid.all():
        where = tuple(torch.atleast_1d(~valid).nonzero()[0])
        at = where[0] if sequences is None else torch.atleast_1d(sequences.expand_as(valid))[where]
        raise getattr(builtins, error)(message.replace("{at}", str(int(at))))
    return _passed()


def _passed(*_: object) -> Tensor:
    return torch.ones((), dtype=torch.bool, device="cpu")


LIBRARY.define("require(Tensor valid, Tensor? sequences, str error, str message) -> Tensor")
LIBRARY.impl("require", _require, "CompositeExplicitAutograd")
torch.library.register_fake("njt::require", _passed, lib=LIBRARY)
