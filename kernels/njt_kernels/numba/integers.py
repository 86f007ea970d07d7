"""Running sums in one pass that also checks them. The reference explains what fails the check."""

import math

import numpy as np
import torch
from torch import Tensor

from njt_kernels.numba import runtime


@runtime.jit
def scan(out: np.ndarray, lengths: np.ndarray, limit: int) -> bool:
    """Write 0 and the running sums, and tell whether no length is negative and no sum above `limit`."""
    out[0] = end = signs = np.int64(0)
    ends = out[1:]
    for at in range(len(lengths)):
        length = np.int64(lengths[at])
        # Unsigned, since the compiler may assume that a signed sum does not overflow.
        ends[at] = end = np.int64(np.uint64(end) + np.uint64(length))
        signs |= length | end
    return bool(signs >= 0 and end <= limit)


@runtime.jit
def _scan_rows(out: np.ndarray, lengths: np.ndarray, limit: int) -> bool:
    valid = True
    for row in range(len(lengths)):
        valid &= scan(out[row], lengths[row], limit)
    return valid


def checked_cumsum(values: Tensor) -> Tensor:
    """Negative values are left to the reference."""
    *outer, count = values.shape
    out, rows = runtime.empty((*outer, count + 1), values.dtype), math.prod(outer)
    arrays = out.numpy().reshape(rows, count + 1), values.contiguous().numpy().reshape(rows, count)
    return out if _scan_rows(*arrays, torch.iinfo(values.dtype).max) else NotImplemented
