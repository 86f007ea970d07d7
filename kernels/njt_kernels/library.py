"""Turns a shape function into a `torch.ops.njt` op that runs on the chosen backend."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from njt_kernels import backends, inductor, internals

LIBRARY = torch.library.Library("njt", "FRAGMENT")

Op = Callable[..., Any]
_RUNS: dict[Op, Callable[..., Any]] = {}


def primitive(signature: str, *, check: Callable[..., None]) -> Callable[[Callable[..., Any]], Op]:
    """Define an op named after the decorated function, which becomes its fake.

    `check` sees every call, real or fake, so a kernel may trust the ranks, sizes, dtypes and devices of
    its arguments. It, the fake and the kernels all take every argument by position. The kernels are the
    functions of the op's name in the backends' modules of the fake's module's name.
    """

    def define(fake: Callable[..., Any]) -> Op:
        name, family = fake.__name__, fake.__module__.rpartition(".")[2]
        # The dispatcher drops trailing arguments that equal their defaults.
        defaults = tuple(parameter.default for parameter in inspect.signature(fake).parameters.values())

        def run(*args: Any) -> Any:
            args += defaults[len(args) :]
            check(*args)
            for kernel in backends.kernels(family, name, "cpu" if args[0].is_cpu else args[0].device.type):
                result = kernel(*args)
                if result is not NotImplemented:
                    return result
            raise NotImplementedError(f"{name} has no kernel for {args[0].dtype} on {args[0].device}")

        def run_fake(*args: Any) -> Any:
            args += defaults[len(args) :]
            check(*args)
            inductor.prepare()
            return fake(*args)

        # A CUDA graph would replay the cached schedules of the batch that it recorded.
        LIBRARY.define(name + signature, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
        LIBRARY.impl(name, internals.never_compiled(run), "CompositeExplicitAutograd")
        torch.library.register_fake(f"njt::{name}", run_fake, lib=LIBRARY)
        op = getattr(torch.ops.njt, name).default
        _RUNS[op] = run
        return op

    return define


def gradient(op: Op, backward: Callable[..., Any], *, save: Callable[..., None]) -> None:
    """Give a primitive its gradient: `save(ctx, inputs, output)`, then `backward(ctx, *gradients)`."""
    LIBRARY.impl(op, internals.autograd_kernel(op, _RUNS[op], backward, save), "Autograd", with_keyset=True)
