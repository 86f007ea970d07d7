"""Variances, norms and logsumexp."""

import math
from typing import Any

import torch
from torch import Tensor

from njt.internals import Op
from njt.reducing import count, reduce, reduction
from njt.routing import bind, rule
from njt.rules.reductions import in_full_precision, mean
from njt.sizes import wrap_dims
from njt.tensor import JaggedTensor


def _root(total: Tensor, degree: float) -> Tensor:
    """With a gradient of 0 at 0, as torch's norms and deviations have."""
    zero = total == 0
    return torch.where(zero, 0 if degree > 0 else math.inf, torch.where(zero, 1, total) ** (1 / degree))


@reduction("var_mean")
def var_mean(x: Any, dims: list[int], unbiased: bool = True, correction: Any = None) -> tuple[Tensor, Tensor]:
    wide = in_full_precision(x)
    centre = mean(wide, dims)
    deviation = wide - centre
    squares = reduce((deviation.abs() if x.is_complex() else deviation).square(), dims, "sum")
    freedom = count(x, dims).to(squares.dtype) - (int(unbiased) if correction is None else correction)
    # With no degree of freedom left torch gives inf or NaN, but keeps the formula's gradient.
    variance = squares / freedom + torch.where(freedom < 0, squares.detach() / 0, 0)
    return variance.to(x.dtype.to_real()), centre.to(x.dtype)


@reduction("var")
def var(x: JaggedTensor, dims: list[int], **arguments: Any) -> Tensor:
    return var_mean(x, dims, **arguments)[0]


@reduction("std_mean")
def std_mean(x: JaggedTensor, dims: list[int], **arguments: Any) -> tuple[Tensor, Tensor]:
    variance, centre = var_mean(in_full_precision(x), dims, **arguments)
    return _root(variance, 2).to(x.dtype.to_real()), centre.to(x.dtype)


@reduction("std")
def std(x: JaggedTensor, dims: list[int], **arguments: Any) -> Tensor:
    return std_mean(x, dims, **arguments)[0]


@reduction("logsumexp")
def logsumexp(x: Any, dims: list[int]) -> Tensor:
    x = x.to(torch.result_type(x, 1.0))
    peak = reduce(x.detach().real, dims, "amax").nan_to_num(0, 0, 0)
    return (reduce((in_full_precision(x) - peak).exp(), dims, "sum").log() + peak).to(x.dtype)


@reduction("linalg_vector_norm")
def vector_norm(x: Any, dims: list[int], ord: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    x = x if dtype is None else x.to(dtype)
    sizes = in_full_precision(x).abs()
    if ord == 0:
        norm = reduce(sizes.nan_to_num(1).sign(), dims, "sum")
    elif math.isinf(ord):
        norm = reduce(sizes, dims, "amax" if ord > 0 else "amin").clamp(min=0)
    else:
        norm = _root(reduce(sizes**ord, dims, "sum"), ord)
    return norm.to(x.dtype.to_real())


@rule("norm")
def norm(op: Op, *args: Any, **kwargs: Any) -> Tensor:
    given = bind(op, args, kwargs)
    order = 2 if given["p"] is None else given["p"]
    dims, keepdim = given.get("dim") or None, given.get("keepdim", False)
    return torch.linalg.vector_norm(given["self"], order, dims, keepdim, dtype=given.get("dtype"))


@rule("linalg_norm")
def linalg_norm(op: Op, *args: Any, **kwargs: Any) -> Tensor:
    x, order, dims, keepdim, dtype = bind(op, args, kwargs).values()
    if order is None or order == "fro" or (x.dim() if dims is None else len(dims)) == 1:
        return torch.linalg.vector_norm(x, 2 if order in (None, "fro") else order, dims, keepdim, dtype=dtype)
    return torch.linalg.matrix_norm(x, order, dims or (0, 1), keepdim, dtype=dtype)


@rule("dist")
def dist(op: Op, a: Tensor, b: Tensor, p: float = 2) -> Tensor:
    return torch.linalg.vector_norm(a - b, p)


@rule("renorm")
def renorm(op: Op, x: JaggedTensor, p: Any, dim: int, max_norm: Any) -> Tensor:
    others = [each for each in range(x.dim()) if each not in wrap_dims(dim, x.dim())]
    norm = torch.linalg.vector_norm(x, p, others, keepdim=True)
    return x * torch.where(norm > max_norm, max_norm / (norm + 1e-7), 1)
