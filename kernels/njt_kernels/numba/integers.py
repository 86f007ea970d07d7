"""Running sums in one pass that also checks them. The reference explains what fails the check."""

import math

import numpy as np
from torch import Tensor

from njt_kernels.numba import runtime
from njt_kernels.numba.memory import pointer


@runtime.jit
def running_sums(out: int, kind: np.ndarray, lengths: np.ndarray) -> bool:
    """Write the sums at `out`, and tell whether no length is negative and the dtype of `kind` holds them."""
    sums, end, signs = pointer(out, kind), np.int64(0), np.int64(0)
    for at in range(len(lengths)):
        length = np.int64(lengths[at])
        # Unsigned, since the compiler may assume that a signed sum does not overflow.
        sums[at] = end = np.int64(np.uint64(end) + np.uint64(length))
        signs |= length | end
    return bool(signs >= 0 and end <= np.iinfo(kind.dtype).max)


@runtime.jit
def scan(out: np.ndarray, lengths: np.ndarray) -> bool:
    """`running_sums` after a 0, into a contiguous array."""
    out[0] = 0
    return running_sums(np.int64(out.ctypes.data) + out.itemsize, out, lengths)


@runtime.jit
def rises(offsets: np.ndarray, end: int) -> bool:
    """Whether the offsets, of which there is at least one, rise from 0 to `end`."""
    falls = False
    for at in range(len(offsets) - 1):
        falls |= offsets[at + 1] < offsets[at]
    return not falls and offsets[0] == 0 and offsets[-1] == end


@runtime.jit
def _scan_rows(out: np.ndarray, lengths: np.ndarray) -> bool:
    valid = True
    for row in range(len(lengths)):
        valid &= scan(out[row], lengths[row])
    return valid


def checked_cumsum(values: Tensor) -> Tensor:
    """Negative values are left to the reference."""
    *outer, count = values.shape
    out, rows = runtime.empty((*outer, count + 1), values.dtype), math.prod(outer)
    arrays = out.numpy().reshape(rows, count + 1), values.contiguous().numpy().reshape(rows, count)
    return out if _scan_rows(*arrays) else NotImplemented
