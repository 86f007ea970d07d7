"""Elements as bit patterns, and rows as strides: what a copy needs to know of a tensor."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

Scalar = bool | int | float | complex

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_bits(tensor: Tensor) -> Tensor:
    """A view as integers of the same size, which every op and device can move. complex128 has none."""
    return tensor.view(_INTEGERS.get(tensor.itemsize, tensor.dtype))


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to sum elements of `dtype`."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def identity(op: str, dtype: torch.dtype) -> float:
    """What a "sum", "mean", "prod", "amax" or "amin" starts from."""
    if op not in ("amax", "amin"):
        return int(op == "prod")
    if dtype == torch.bool:
        return int(op == "amin")
    if dtype.is_floating_point:
        return math.inf if op == "amin" else -math.inf
    return torch.iinfo(dtype).max if op == "amin" else torch.iinfo(dtype).min


def check_scalar(op: str, value: Scalar, dtype: torch.dtype) -> None:
    """Require that `dtype` can hold `value`. A floating dtype may round it, but not to infinity."""
    if isinstance(value, Scalar) and value and not _holds(value, dtype):
        raise ValueError(f"{op}: {dtype} cannot hold the value {value}")


def _holds(value: Scalar, dtype: torch.dtype) -> bool:
    if value.imag != 0 and not dtype.is_complex:
        return False
    if dtype.is_floating_point or dtype.is_complex:
        # Most 8-bit floats have no infinity.
        kept = math.isinf if dtype.itemsize > 1 or dtype == torch.float8_e5m2 else math.isnan
        largest = torch.finfo(dtype).max
        return all(kept(part) or not abs(part) > largest for part in (value.real, value.imag))
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low <= value.real <= high and value.real == int(value.real)


def scalar_bits(value: Scalar, dtype: torch.dtype) -> Scalar:
    """`value` as an element of `as_bits` of a tensor of `dtype`."""
    return _scalar_bits(value, dtype, repr(value))


@functools.lru_cache(maxsize=256)
def _scalar_bits(value: Scalar, dtype: torch.dtype, spelling: str) -> Scalar:
    """`spelling` keeps 0.0 and -0.0 apart in the cache."""
    if not dtype.is_complex:
        value = value.real if dtype.is_floating_point else int(value.real)
    return as_bits(torch.tensor([value], dtype=dtype, device="cpu")).item()


class RowLayout(NamedTuple):
    """A row as `runs` runs of `run_length` elements. Strides count elements."""

    runs: int
    run_length: int
    run_stride: int
    element_stride: int


def row_layout(tensor: Tensor, first_dim: int) -> RowLayout | None:
    """The layout of the dims from `first_dim` on, or None where two strides cannot describe them."""
    return _row_layout(tensor.shape[first_dim:], tensor.stride()[first_dim:])


@functools.lru_cache(maxsize=256)
def _row_layout(sizes: tuple[int, ...], strides: tuple[int, ...]) -> RowLayout | None:
    merged: list[tuple[int, int]] = []
    for size, stride in zip(sizes, strides, strict=True):
        if size == 1:
            continue
        if merged and merged[-1][1] == size * stride:
            size *= merged.pop()[0]
        merged.append((size, stride))
    if len(merged) > 2:
        return None
    (runs, run_stride), (run_length, element_stride) = [(1, 0), *(merged or [(1, 1)])][-2:]
    return RowLayout(runs, run_length, run_stride, element_stride)
