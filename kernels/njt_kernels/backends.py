"""The one place that picks the code that runs a primitive."""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

BACKENDS = ("triton", "numba", "reference")
_AUTOMATIC = {"cuda": "triton", "cpu": "numba"}

# Shared by all threads, because autograd runs a GPU's backward pass in a thread of its own.
_forced: str | None = None


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Run every primitive in the block on "triton", "numba" or "reference", in all threads.

    A primitive or dtype that the backend does not cover runs on the reference.
    """
    global _forced
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}: choose one of {', '.join(BACKENDS)}")
    if not _installed(name):
        raise ModuleNotFoundError(f"the {name} backend needs the {name} package: pip install {name}")
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def kernels(family: str, name: str, device_type: str) -> tuple[Callable[..., Any], ...]:
    """The functions to try for a primitive, best first. All but the last may return NotImplemented."""
    return _kernels(family, name, device_type, _forced)


@functools.cache
def _kernels(family: str, name: str, device_type: str, forced: str | None) -> tuple[Callable[..., Any], ...]:
    choice = forced or _AUTOMATIC.get(device_type, "reference")
    if choice == "numba" and device_type != "cpu":
        raise RuntimeError(f"the numba backend runs CPU tensors only, and {name} got {device_type} tensors")
    paths = [
        f"njt_kernels.{each}.{family}" for each in dict.fromkeys([choice, "reference"]) if _installed(each)
    ]
    modules = [importlib.import_module(path) for path in paths if importlib.util.find_spec(path)]
    return tuple(getattr(module, name) for module in modules if hasattr(module, name))


def _installed(name: str) -> bool:
    return name == "reference" or importlib.util.find_spec(name) is not None
