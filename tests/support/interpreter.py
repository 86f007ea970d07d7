"""Runs Triton kernels on CPU tensors, in Triton's interpreter, more strictly than it does by itself.

`TRITON_INTERPRET=1` decides for a whole process, and leaves `triton.language` patched so that nothing
compiles afterwards. `interpreting()` sends ordinary `@triton.jit` functions through the same interpreter and
undoes every patch, so one process can interpret, compile for other targets and launch on a GPU.
"""

import contextlib
import functools
import math
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import JITFunction, interpreter
from triton.runtime.interpreter import InterpreterBuilder as Builder
from triton.runtime.interpreter import TensorHandle as Handle

from tests.support import interpreter_math


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Interpret every launch in the block. An access outside the launch's tensors raises."""
    replacements = [
        (JITFunction, "run", _launch),
        (JITFunction, "__call__", _call),
        (JITFunction, "__get__", _bind),
        (interpreter, "_patch_lang", _patch_language),
        (TritonSemantic, "load", _poisoned_load),
        *interpreter_math.REPAIRS,
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement, create=True))
        yield


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.InterpretedFunction(function).rewrite()


def _launch(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    if warmup:
        return
    if not callable(grid) and 0 in grid:
        raise ValueError(f"{kernel.__name__} was launched on the empty grid {grid}")
    with _guarded_memory((*args, *kwargs.values())), np.errstate(all="ignore"):
        interpreter.GridExecutor(_rewritten(kernel.fn), kernel.arg_names, grid)(*args, **kwargs)


def _call(function: JITFunction, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(function.fn)(*args, **kwargs)


def _bind(function: JITFunction, instance: Any, owner: type) -> Any:
    """Methods such as `tensor.sum` are jitted functions, which only the compiler binds."""
    return function if instance is None else functools.partial(function, instance)


def _patch_language(_: Any, patch: Callable[..., Any] = interpreter._patch_lang) -> Any:
    """Patch once for the kernel and all that it calls, in one scope that the launch restores."""
    scope = patch(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    # Triton 3.6 calls int() on a 1-D array, which numpy 2.4 refuses.
    scope.set_attr(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
    return scope


def _spans(argument: Any) -> list[tuple[int, int]]:
    """The first and last byte, plus one, of each tensor in a kernel's argument."""
    if isinstance(argument, tuple):
        return [span for item in argument for span in _spans(item)]
    if not isinstance(argument, torch.Tensor) or argument.numel() == 0:
        return []
    last = sum((size - 1) * stride for size, stride in zip(argument.shape, argument.stride(), strict=True))
    return [(argument.data_ptr(), argument.data_ptr() + (last + 1) * argument.element_size())]


def _poisoned_load(self, pointer, mask, other, *rest, original=TritonSemantic.load):
    """Where a load names no `other`, masked lanes hold anything on a GPU, and zeros in the interpreter."""
    if mask is not None and other is None:
        dtype = pointer.dtype.scalar.element_ty
        other = self.to_tensor(math.nan if dtype.is_floating() else dtype.get_int_max_value() // 3 + 1)
    return original(self, pointer, mask, other, *rest)


def _guarded_memory(arguments: tuple[Any, ...]) -> contextlib.AbstractContextManager[Any]:
    starts, ends = np.array(_spans(arguments), np.uint64).reshape(-1, 2).T[:, :, None]

    def check(access: str, pointers: Handle, mask: Handle) -> None:
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if not ((addresses >= starts) & (addresses < ends)).any(0).all():
            raise IndexError(f"out-of-bounds {access}")

    def load(self, pointers, mask, other, *rest, original=Builder.create_masked_load):
        check("load", pointers, mask)
        return original(self, pointers, mask, other, *rest)

    def store(self, pointers, value, mask, *rest, original=Builder.create_masked_store):
        check("store", pointers, mask)
        return original(self, pointers, value, mask, *rest)

    def atomic(self, op, pointers, value, mask, *rest, original=Builder.create_atomic_rmw):
        check("atomic", pointers, mask)
        return original(self, op, pointers, value, mask, *rest)

    return mock.patch.multiple(
        Builder, create_masked_load=load, create_masked_store=store, create_atomic_rmw=atomic
    )
