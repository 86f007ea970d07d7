"""Largest and smallest elements, and where they are."""

from typing import Any

import torch
from torch import Tensor

from njt.assertions import require
from njt.boundary import unwrap
from njt.coordinates import coordinates
from njt.reducing import reduce, reduction
from njt.tensor import JaggedTensor
from njt_kernels.elements import identity

_NOWHERE = torch.iinfo(torch.int64).max


@reduction("amax max.default")
def amax(x: JaggedTensor, dims: list[int]) -> Tensor:
    return reduce(x, dims, "amax")


@reduction("amin min.default")
def amin(x: JaggedTensor, dims: list[int]) -> Tensor:
    return reduce(x, dims, "amin")


@reduction("aminmax")
def aminmax(x: JaggedTensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    return amin(x, dims), amax(x, dims)


def _first(x: Any, dims: list[int], kind: str) -> Tensor:
    """The padded coordinate of the first extreme element. NaN is the most extreme."""
    x = x.detach()
    extreme = (x == reduce(x, dims, kind)) | x.isnan()
    places: Any = torch.where(extreme, coordinates(x, dims), _NOWHERE)
    found = reduce(places, dims, "amin")
    exists = found != _NOWHERE
    if isinstance(exists, JaggedTensor):
        exists = unwrap(exists)
    require(exists, IndexError, f"an empty sequence has no {kind[1:]}imum to give the index of")
    return found


@reduction("argmax", indexed=True)
def argmax(x: JaggedTensor, dims: list[int]) -> Tensor:
    return _first(x, dims, "amax")


@reduction("argmin", indexed=True)
def argmin(x: JaggedTensor, dims: list[int]) -> Tensor:
    return _first(x, dims, "amin")


def _with_index(x: Any, dims: list[int], kind: str) -> tuple[Tensor, Tensor]:
    """Only the element at the index gets a gradient."""
    index = _first(x, dims, kind)
    chosen: Any = torch.where(coordinates(x, dims) == index, x, x.new_full((), identity(kind, x.dtype)))
    return reduce(chosen, dims, kind), index


@reduction("max.dim", indexed=True)
def max_with_index(x: JaggedTensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    return _with_index(x, dims, "amax")


@reduction("min.dim", indexed=True)
def min_with_index(x: JaggedTensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    return _with_index(x, dims, "amin")
