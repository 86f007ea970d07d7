"""Checked arithmetic on lengths, offsets and indices.

Bad entries raise where they are on the host. On a GPU they fail a device-side assertion.
"""

import torch
from torch import Tensor

from njt_kernels import checks, elements
from njt_kernels.library import primitive
from njt_kernels.ops.offsets import check_integers


def _check_entries(entries: Tensor, low: int, high: int, rising: bool, op: str, name: str) -> None:
    check_integers(op, name, entries)


@primitive(
    "(Tensor entries, SymInt low, SymInt high, bool rising, str op, str name) -> Tensor", check=_check_entries
)
def checked_entries(entries: Tensor, low: int, high: int, rising: bool, op: str, name: str) -> Tensor:
    """An int64 copy of `entries`, which must lie from `low` to `high` and, if `rising`, never decrease.

    An error calls them the argument `name` of `op`.
    """
    return entries.new_empty(entries.shape, dtype=torch.int64)


def _check_cumsum(values: Tensor) -> None:
    checks.check_rank("checked_cumsum", "values", values, 1)
    if not elements.is_integer(values.dtype) or values.dtype == torch.uint64:
        raise TypeError(f"checked_cumsum: the values must be integers that int64 holds, got {values.dtype}")


@primitive("(Tensor values) -> Tensor", check=_check_cumsum)
def checked_cumsum(values: Tensor) -> Tensor:
    """0, then the running sums along the last dim, in the dtype of `values`, which must hold them all."""
    return values.new_empty((*values.shape[:-1], values.shape[-1] + 1))
