"""Running sums in one pass that also checks them. The reference explains what fails the check."""

import numpy as np
from torch import Tensor

from njt_kernels.numba import runtime


@runtime.jit
def _cumsum(out: np.ndarray, values: np.ndarray) -> bool:
    faults = np.int64(0)
    for row in range(len(values)):
        out[row, 0] = total = np.int64(0)
        for at in range(values.shape[1]):
            step = np.int64(values[row, at])
            # Unsigned, since the compiler may assume that a signed sum does not overflow.
            after = np.int64(np.uint64(total) + np.uint64(step))
            out[row, at + 1] = after
            faults |= (after ^ np.int64(out[row, at + 1])) | (((total ^ after) & (step ^ after)) >> 63)
            total = after
    return bool(faults == 0)


def checked_cumsum(values: Tensor) -> Tensor:
    *outer, count = values.shape
    out, rows = runtime.empty((*outer, count + 1), values.dtype), values.shape[:-1].numel()
    fits = _cumsum(out.numpy().reshape(rows, count + 1), values.contiguous().numpy().reshape(rows, count))
    return out if fits else NotImplemented
