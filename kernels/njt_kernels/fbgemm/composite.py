"""Turns a composition of primitives into a `torch.ops.njt` op, and checks the arguments that many take."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from njt_kernels import backends, checks, internals, metadata
from njt_kernels.library import LIBRARY
from njt_kernels.ops.offsets import same_offsets

F = TypeVar("F", bound=Callable[..., Any])


def composite(signature: str, *, also: str | None = None) -> Callable[[F], F]:
    """Define an op named after the decorated function, and one more named `also`.

    Its gradient and its shape function are those of the ops that it calls, and compilers see through it.
    The function needs the signature's defaults: the dispatcher drops trailing arguments that equal them.

    As for a primitive, a backend may have a CPU kernel of the same name. It gets the plain calls, unchecked,
    and returns NotImplemented for any that it does not find valid.
    """

    def define(function: F) -> F:
        family = function.__module__.rpartition(".")[2]

        @internals.never_compiled
        def run(*args: Any) -> Any:
            for kernel in backends.kernels(family, function.__name__, "cpu"):
                if not internals.needs_dispatcher(args) and (result := kernel(*args)) is not NotImplemented:
                    return result
            return function(*args)

        for name in filter(None, (function.__name__, also)):
            LIBRARY.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
            LIBRARY.impl(name, run, "CompositeImplicitAutograd")
        return function

    return define


def is_running(tensor: Tensor) -> bool:
    """Whether `tensor` has entries, and no graph is being recorded that would keep a choice made on them."""
    return checks.has_data(tensor) and not internals.is_recording()


def known_entries(offsets: Tensor) -> np.ndarray | None:
    """The offsets on the host, if that takes no read from a device and a choice may rest on them."""
    return metadata.known_host_offsets(offsets) if is_running(offsets) else None


def last_entry(offsets: Tensor) -> Any:
    """Reads the device unless the host knows the offsets. An unbacked symbol while tracing."""
    return int(metadata.host_offsets(offsets)[-1]) if is_running(offsets) else offsets[-1].item()


def check_dims(op: str, name: str, tensor: Tensor, dims: int) -> None:
    if tensor.dim() != dims:
        raise ValueError(f"{op}: {name} must be {dims}-D, got shape {tuple(tensor.shape)}")


def check_same_offsets(a: Tensor, b: Tensor) -> None:
    # The assertion keeps a compiler from removing the comparison as dead code.
    internals.assert_on_device(same_offsets(a, b), "the offsets differ")
