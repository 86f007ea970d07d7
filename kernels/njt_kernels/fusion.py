"""Lets Inductor fuse the gathers into the pointwise work beside them.

A gather with no such neighbour stays on its kernel, which is faster than Inductor's.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from njt_kernels import inductor
from njt_kernels.elements import Scalar
from njt_kernels.library import Primitive
from njt_kernels.ops.copy import range_rows, segment_copy
from njt_kernels.ops.offsets import checked_offsets, row_index
from njt_kernels.ops.padding import combine, pad, unpad
from njt_kernels.reference.padding import over_rows, padded_slots, padded_sources

_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64, torch.bool}


def _pad(values: Tensor, offsets: Tensor, max_length: int, value: Scalar = 0, left: bool = False) -> Tensor:
    rows = values.shape[0]
    source, real = padded_sources(checked_offsets(offsets, rows), max_length, left)
    return _gather_or_fill(values, [source], real & (source >= 0) & (source < rows), value)


def _unpad(dense: Tensor, offsets: Tensor, rows: int, fill: Scalar = 0, left: bool = False) -> Tensor:
    index, length = row_index(offsets, rows), dense.shape[1]
    slot = padded_slots(offsets, index[0], index[1], length, left)
    return _gather_or_fill(dense, [index[0], slot], index[1] < length, fill)


def _combine(values: Tensor, offsets: Tensor, dense: Tensor, op: str) -> Tensor:
    rows = _unpad(dense.expand(offsets.shape[0] - 1, *dense.shape[1:]), offsets, values.shape[0])
    return (values + rows if op == "add" else values * rows).contiguous()


def _segment_copy(values: Tensor, starts: Tensor, offsets: Tensor, rows: int) -> Tensor:
    return values[range_rows(starts, offsets, rows, values.shape[0])].contiguous()


def _gather_or_fill(source: Tensor, index: list[Tensor], present: Tensor, fill: Scalar) -> Tensor:
    shape = (*present.shape, *source.shape[len(index) :])
    mask = over_rows(present, len(shape)).expand(shape)
    fill = fill.real if source.is_floating_point() else int(fill.real)
    return inductor.masked_index(source, mask, index, fill).contiguous()


def _is_worth_fusing(node: Node, index_bytes: int) -> bool:
    """Whether fusing spares an intermediate that is no smaller than the index that it needs."""
    source, result = (each.meta["val"] for each in (node.all_input_nodes[0], node))
    if result.dtype not in _DTYPES or any(isinstance(size, int) and size == 0 for size in source.shape):
        return False
    # A symbolic fill value would have to be a constant of the generated code.
    if node.target in (pad.op, unpad.op) and any(isinstance(arg, Node) for arg in node.args[3:]):
        return False
    # On a GPU torch 2.11 divides by zero when a size that depends on data is 0. It is fixed by 2.13.
    if result.device.type != "cpu" and torch.__version__ < "2.13" and free_unbacked_symbols(result):
        return False
    row_bytes = math.prod(result.shape[1:]) * result.itemsize
    if isinstance(row_bytes, int) and row_bytes < index_bytes:
        return False
    return _feeds_pointwise(node) or _follows_pointwise(node.all_input_nodes[0], node.target is combine.op)


def _is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False)


def _feeds_pointwise(node: Node) -> bool:
    return any(_is_pointwise(user) or (_is_view(user) and _feeds_pointwise(user)) for user in node.users)


def _follows_pointwise(source: Node, or_gather: bool) -> bool:
    """Whether `source` need not be written at all once its one reader is fused."""
    if sum(isinstance(user.meta.get("val"), Tensor) or user.op == "output" for user in source.users) > 1:
        return False
    if _is_view(source):
        return _follows_pointwise(source.all_input_nodes[0], or_gather)
    return _is_pointwise(source) or (or_gather and source.target in (segment_copy.op, unpad.op))


def register() -> None:
    # Each op, its decomposition, and the bytes of index that the decomposition writes for a row.
    gathers: list[tuple[Primitive, Callable[..., Any], int]] = [
        (pad, _pad, 0),
        (unpad, _unpad, 16),
        (combine, _combine, 16),
        (segment_copy, _segment_copy, 8),
    ]
    for gather, decomposition, index_bytes in gathers:
        is_worth_it = functools.partial(_is_worth_fusing, index_bytes=index_bytes)
        inductor.decompose(gather.op, decomposition, when=is_worth_it)
