"""Ops that move rows within their sequences: flip, roll and diff."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from njt.boundary import like, unwrap
from njt.errors import Unsupported
from njt.internals import Op
from njt.operands import with_rows_along
from njt.routing import rule
from njt.rules.independent import along_dims
from njt.rules.slicing import along, select_sequences
from njt.sizes import wrap_dim, wrap_dims
from njt.structure import Size
from njt.tensor import JaggedTensor


def _rearranged(x: JaggedTensor, dim: int, source: Callable[[Tensor, Any], Tensor]) -> JaggedTensor:
    """Along a batch or ragged dim, place i takes the element at `source(i, length)`."""
    if x._frame.layout.dims[dim] == "b":
        return select_sequences(x, source(torch.arange(x.shape[dim], device="cpu"), x.shape[dim]))
    if x._frame.layout.dims[dim] not in ("t", "s"):
        raise Unsupported("moving elements along a merged dim would move the padding")
    x = with_rows_along(x, dim)
    rows = x._frame.rows
    sequence, position = rows.row_index()
    sources = rows.offsets[sequence] + source(position, rows.lengths()[sequence])
    return like(x, unwrap(x).index_select(0, sources))


@rule("flip")
def flip(op: Op, x: JaggedTensor, dims: Sequence[int]) -> Tensor:
    own = x._frame.layout
    chosen = wrap_dims(dims, own.ndim) if dims else []
    dense = own.value_dims(dim for dim in chosen if own.is_dense(dim))
    if dense or not chosen:
        x = like(x, op(unwrap(x), dense))
    for dim in chosen:
        if not own.is_dense(dim):
            x = _rearranged(x, dim, lambda place, length: length - 1 - place)
    return x


@rule("roll")
def roll(op: Op, x: JaggedTensor, shifts: list[Size], dims: Any = ()) -> Tensor:
    if len(dims) > 1 and len(dims) == len(shifts):
        return x.roll(shifts[0], dims[0]).roll(shifts[1:], dims[1:])
    if len(dims) == len(shifts) == 1 and not x._frame.layout.is_dense(dim := wrap_dim(dims[0], x.dim())):
        return _rearranged(x, dim, lambda place, length: (place - shifts[0]) % length)
    return along_dims(op, x, shifts, dims)


@rule("diff")
def diff(op: Op, x: Tensor, n: int = 1, dim: int = -1, *ends: Tensor | None) -> Tensor:
    dim = wrap_dim(dim, x.dim())
    if not isinstance(x, JaggedTensor) or ends or n < 1 or x._frame.layout.dims[dim] != "t":
        return along_dims(op, x, n, dim, *ends)
    later, earlier = along(x, dim, slice(1, None)), along(x, dim, slice(-1))
    steps = later != earlier if x.dtype == torch.bool else later - earlier
    return steps if n == 1 else op(steps, n - 1, dim)
