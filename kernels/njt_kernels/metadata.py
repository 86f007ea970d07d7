"""The metadata cache: what is known about one offsets tensor, kept on its storage.

Only kernels and eager code read it, so it never enters a compiled graph or its guards.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from njt_kernels import internals

T = TypeVar("T")


class Metadata:
    """Holds no reference to its offsets, which would keep their storage alive for ever."""

    __slots__ = ("derived", "host", "identity", "rows", "shape", "version")

    def __init__(self, offsets: Tensor, host: np.ndarray | None, rows: int | None) -> None:
        self.version = internals.version(offsets)
        self.shape = offsets.shape
        self.host = host
        # Where the entries have been checked, the number of rows that they rise to.
        self.rows = rows
        self.derived: dict[Hashable, Any] = {}
        # Offsets that were found equal share this object.
        self.identity = object()


def own(offsets: Tensor, host: np.ndarray | None = None, rows: int | None = None) -> Tensor:
    """Start caching for fresh, valid int64 offsets that were made outside inference mode."""
    if host is None and offsets.is_cpu:
        host = offsets.numpy().copy()
    offsets.untyped_storage().__dict__["_njt_metadata"] = Metadata(offsets, host, rows)
    return offsets


def lookup(offsets: Tensor) -> Metadata | None:
    """The cache of offsets that the library made. Others have none, since they may change unseen."""
    found: Metadata | None = offsets.untyped_storage().__dict__.get("_njt_metadata")
    if found is None or offsets.shape != found.shape or not offsets.is_contiguous():
        return None
    if not offsets.is_inference() and internals.version(offsets) > found.version:
        raise RuntimeError(
            "the offsets of a JaggedTensor were modified in place: clone() them before changing them, "
            "and build a new batch with JaggedTensor.from_offsets"
        )
    return found


def host_offsets(offsets: Tensor) -> np.ndarray:
    """The offsets on the host, not to be modified. Reads the device once if they were computed there."""
    found = lookup(offsets)
    if found is None:
        return (offsets if offsets.is_cpu else offsets.cpu()).numpy()
    if found.host is None:
        found.host = offsets.cpu().numpy()
    return found.host


def known_host_offsets(offsets: Tensor) -> np.ndarray | None:
    """The offsets on the host if that takes no read from a device."""
    if offsets.is_cpu:
        return host_offsets(offsets)
    found = lookup(offsets)
    return None if found is None else found.host


def known_longest(offsets: Tensor) -> int | None:
    """The longest length if that takes no read from a device."""
    host = known_host_offsets(offsets)
    return None if host is None else cached(offsets, "longest", lambda: _longest(host))


def _longest(host: np.ndarray) -> int:
    # `argmax` starts several times as fast as `max`.
    lengths = host[1:] - host[:-1]
    return int(lengths[lengths.argmax()]) if len(lengths) else 0


def cached(offsets: Tensor, key: Hashable, build: Callable[[], T]) -> T:
    """`build()`, computed once for these offsets. It must not be, or hold, a view of them.

    An op must never return a cached tensor: a compiled graph writes into the buffers that ops give it.
    """
    found = lookup(offsets)
    # What is built while a CUDA graph records has no contents yet.
    if found is None or (offsets.is_cuda and torch.cuda.is_current_stream_capturing()):
        return build()
    if key not in found.derived:
        with torch.inference_mode(False), torch.no_grad():
            found.derived[key] = build()
    return found.derived[key]
