"""Sums, products, means and counts."""

from typing import Any

import torch
from torch import Tensor

from njt.reducing import count, reduce, reduction
from njt.tensor import JaggedTensor


def _cast(x: Any, dtype: torch.dtype | None) -> Any:
    """As `sum` does: integers widen."""
    own = x._values.dtype
    dtype = dtype or (own if own.is_floating_point or own.is_complex else torch.int64)
    return x if dtype == own else x.to(dtype)


def in_full_precision(x: Any) -> Any:
    if not (x.is_floating_point() or x.is_complex()):
        raise RuntimeError(f"the reduction needs a floating or complex dtype, but got {x.dtype}")
    return x.to(torch.promote_types(x.dtype, torch.float32))


@reduction("sum")
def sum_(x: JaggedTensor, dims: list[int], dtype: torch.dtype | None = None) -> Tensor:
    return reduce(_cast(x, dtype), dims, "sum")


@reduction("nansum")
def nansum(x: Any, dims: list[int], dtype: torch.dtype | None = None) -> Tensor:
    return sum_(torch.where(x.isnan(), x.new_zeros(()), x), dims, dtype)


@reduction("prod")
def prod(x: JaggedTensor, dims: list[int], dtype: torch.dtype | None = None) -> Tensor:
    return reduce(_cast(x, dtype), dims, "prod")


@reduction("mean")
def mean(x: Any, dims: list[int], dtype: torch.dtype | None = None) -> Tensor:
    x = x if dtype is None else x.to(dtype)
    old, _, columns = x._frame
    if dims == [old.ragged] and old.dims[old.ragged] == "t" and columns is None and x.is_floating_point():
        return reduce(x, dims, "mean")
    return (reduce(in_full_precision(x), dims, "sum") / count(x, dims)).to(x.dtype)


@reduction("nanmean")
def nanmean(x: Any, dims: list[int], dtype: torch.dtype | None = None) -> Tensor:
    return nansum(x, dims, dtype) / sum_(~x.isnan(), dims)


@reduction("all")
def all_(x: Any, dims: list[int]) -> Tensor:
    return reduce(x.bool(), dims, "amin").to(torch.uint8 if x.dtype == torch.uint8 else torch.bool)


@reduction("any")
def any_(x: Any, dims: list[int]) -> Tensor:
    return reduce(x.bool(), dims, "amax").to(torch.uint8 if x.dtype == torch.uint8 else torch.bool)


@reduction("count_nonzero")
def count_nonzero(x: Any, dims: list[int]) -> Tensor:
    return sum_(x != 0, dims)
