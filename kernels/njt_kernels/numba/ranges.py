"""FBGEMM's running sums, in a loop that also checks them. The composites explain what fails the check."""

from collections.abc import Sequence
from typing import Any

from numpy import ndarray
from torch import Tensor

from njt_kernels.numba import runtime
from njt_kernels.numba.integers import running_sums
from njt_kernels.numba.memory import pointer


@runtime.jit
def _sums(out: int, lengths: ndarray, zero_first: bool, total_last: bool) -> bool:
    sums = pointer(out, lengths)
    if zero_first:
        sums[0] = 0
    summed = lengths if total_last else lengths[:-1]
    return running_sums(out + zero_first * lengths.itemsize, lengths, summed)


def _cumsum(lengths: Tensor, shape: Sequence[int], zero_first: bool, total_last: bool) -> Any:
    if not runtime.are_indices(lengths):
        return NotImplemented
    out = runtime.empty(shape, lengths.dtype)
    return out if _sums(out.data_ptr(), lengths.numpy().ravel(), zero_first, total_last) else NotImplemented


def asynchronous_complete_cumsum(t_in: Tensor) -> Any:
    return _cumsum(t_in, (t_in.numel() + 1,), True, True) if t_in.dim() == 1 else NotImplemented


def asynchronous_inclusive_cumsum(t_in: Tensor) -> Any:
    return _cumsum(t_in, t_in.shape, False, True)


def asynchronous_exclusive_cumsum(t_in: Tensor) -> Any:
    return _cumsum(t_in, t_in.shape, True, False)
