"""Checked arithmetic in int64, with the checks in NumPy where the entries are on the host."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from njt_kernels import internals


def checked_entries(entries: Tensor, low: int, high: int, rising: bool, op: str, name: str) -> Tensor:
    copy = entries.to(torch.int64, memory_format=torch.contiguous_format, copy=True)
    if entries.is_cpu:
        _check_on_host(entries.numpy(), low, high, rising, op, name)
        return copy
    allowed = copy.clamp(low, high)
    valid = allowed == copy
    if rising:
        valid[1:] &= copy[1:] >= copy[:-1]
    rule = "rise" if rising else "lie"
    internals.assert_on_device(valid.all(), f"{op}: {name} must {rule} from {low} to at most {high}")
    return allowed


def _check_on_host(entries: np.ndarray, low: int, high: int, rising: bool, op: str, name: str) -> None:
    if len(entries) and not low <= int(entries[entries.argmin()]) <= int(entries[entries.argmax()]) <= high:
        at = next(at for at, entry in enumerate(entries.tolist()) if not low <= entry <= high)
        bound = f"less than {low}" if int(entries[at]) < low else f"more than {high}"
        raise ValueError(f"{op}: {name}[{at}] is {entries[at]}, and must not be {bound}")
    if rising and np.count_nonzero(falls := entries[1:] < entries[:-1]):
        at = int(falls.argmax()) + 1
        raise ValueError(
            f"{op}: {name} must not decrease, but {name}[{at}] is {entries[at]}, after {entries[at - 1]}"
        )


def checked_cumsum(values: Tensor) -> Tensor:
    wide = values.long()
    sums = F.pad(wide.cumsum(-1), (1, 0)).contiguous()
    result = sums.to(values.dtype)
    if values.dtype == torch.int64:
        # A sum has wrapped when it moves against the sign of what was added.
        wrapped = (sums[..., 1:] < sums[..., :-1]) != (wide < 0)
    else:
        wrapped = (result.long() != sums)[..., 1:]
    message = f"the running sum overflows {values.dtype}"
    if not values.is_cpu:
        internals.assert_on_device(~wrapped.any(), message)
    elif wrapped.any():
        advice = "" if values.dtype == torch.int64 else ": convert the input to int64"
        raise ValueError(f"{message} at entry {wrapped.nonzero()[0].tolist()}{advice}")
    return result
