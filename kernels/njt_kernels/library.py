"""Turns a shape function into a `torch.ops.njt` op that runs on the chosen backend."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from njt_kernels import backends, inductor, internals

LIBRARY = torch.library.Library("njt", "FRAGMENT")


class Primitive:
    """Calls `op`, or its kernel where the dispatcher would only cost as much again as a small kernel does."""

    def __init__(self, signature: str, check: Callable[..., None], fake: Callable[..., Any]) -> None:
        self.name, self.family = fake.__name__, fake.__module__.rpartition(".")[2]
        self.check, self.fake, self.__doc__ = check, fake, fake.__doc__
        # The dispatcher drops trailing arguments that equal their defaults.
        self.defaults = tuple(each.default for each in inspect.signature(fake).parameters.values())
        # A CUDA graph would replay the cached schedules of the batch that it recorded.
        LIBRARY.define(self.name + signature, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
        LIBRARY.impl(self.name, self.run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"njt::{self.name}", self.run_fake, lib=LIBRARY)
        self.op = getattr(torch.ops.njt, self.name).default

    def __repr__(self) -> str:
        return self.name

    @internals.never_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or is_dynamo_compiling() or internals.needs_dispatcher(args):
            return self.op(*args, **kwargs)
        return self.run(*args)

    @internals.never_compiled
    def run(self, *args: Any) -> Any:
        args += self.defaults[len(args) :]
        self.check(*args)
        first = args[0]
        for kernel in backends.kernels(self.family, self.name, "cpu" if first.is_cpu else first.device.type):
            result = kernel(*args)
            if result is not NotImplemented:
                return result
        raise NotImplementedError(f"{self.name} has no kernel for {first.dtype} on {first.device}")

    def run_fake(self, *args: Any) -> Any:
        args += self.defaults[len(args) :]
        self.check(*args)
        inductor.prepare()
        return self.fake(*args)


def primitive(signature: str, *, check: Callable[..., None]) -> Callable[[Callable[..., Any]], Primitive]:
    """Define an op named after the decorated function, which becomes its fake.

    `check` sees every call, real or fake, so a kernel may trust the ranks, sizes, dtypes and devices of
    its arguments. It, the fake and the kernels all take every argument by position.
    The kernels are the functions of the op's name in the backends' modules of the fake's module's name.
    """
    return lambda fake: Primitive(signature, check, fake)


def gradient(forward: Primitive, backward: Callable[..., Any], *, save: Callable[..., None]) -> None:
    """Give a primitive its gradient: `save(ctx, inputs, output)`, then `backward(ctx, *gradients)`."""
    kernel = internals.autograd_kernel(forward.op, forward.run, backward, save)
    LIBRARY.impl(forward.op, kernel, "Autograd", with_keyset=True)
