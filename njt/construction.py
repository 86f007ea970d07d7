"""The ops behind JaggedTensor's constructors.

They are composite ops: one node to Dynamo and torch.export, and traced through by AOTAutograd. Their last
argument puts the library's version in the cache key of a graph that has no jagged input.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt import internals
from njt.assertions import require
from njt.boundary import wrap_shared
from njt.layout import standard
from njt.structure import Frame, Ragged
from njt.tensor import CONSTRUCTORS, JaggedTensor
from njt_kernels.checks import has_data
from njt_kernels.library import LIBRARY
from njt_kernels.ops.padding import unpad


def _constructor(arguments: str) -> Callable[[Callable[..., JaggedTensor]], None]:
    def define(build: Callable[..., JaggedTensor]) -> None:
        CONSTRUCTORS[build.__name__] = build
        LIBRARY.define(f"{build.__name__}({arguments}, str source_hash) -> Tensor")
        LIBRARY.impl(build.__name__, internals.never_compiled(build), "CompositeImplicitAutograd")

    return define


def check_rank(name: str, tensor: Tensor, ndim: int) -> None:
    if torch.jit.is_tracing():
        raise NotImplementedError("torch.jit.trace would fix the lengths of a JaggedTensor: use torch.export")
    if tensor.dim() < ndim:
        raise ValueError(f"{name} must have at least {ndim} dims, but has shape {tuple(tensor.shape)}")


@_constructor("Tensor values, Tensor offsets, SymInt max_length")
def wrap(values: Tensor, offsets: Tensor, max_length: int, _: str) -> JaggedTensor:
    """The last step of each constructor, as torch.export records it."""
    return wrap_shared(values, Frame(standard(values.dim()), Ragged.of(offsets, max_length, values.shape[0])))


def _wrapped(values: Tensor, rows: Ragged, source_hash: str) -> JaggedTensor:
    if torch.compiler.is_exporting():
        return torch.ops.njt.wrap(values, rows.offsets, rows.max_length, source_hash)
    return wrap_shared(values, Frame(standard(values.dim()), rows))


@_constructor("Tensor values, Tensor lengths, SymInt? max_length")
def from_lengths(values: Tensor, lengths: Tensor, max_length: int | None, source_hash: str) -> JaggedTensor:
    check_rank("values", values, 1)
    rows = Ragged.from_lengths(lengths, values.device, rows=values.shape[0], max_length=max_length)
    return _wrapped(values, rows, source_hash)


@_constructor("Tensor values, Tensor offsets, SymInt? max_length")
def from_offsets(values: Tensor, offsets: Tensor, max_length: int | None, source_hash: str) -> JaggedTensor:
    check_rank("values", values, 1)
    rows = Ragged.from_offsets(offsets, values.device, rows=values.shape[0], max_length=max_length)
    return _wrapped(values, rows, source_hash)


@_constructor("Tensor padded, Tensor? lengths, Tensor? mask, bool left, Scalar? fill")
def from_padded(
    padded: Tensor, lengths: Tensor | None, mask: Tensor | None, left: bool, fill: Any, source_hash: str
) -> JaggedTensor:
    check_rank("padded", padded, 2)
    batch, width = padded.shape[:2]
    if mask is not None:
        if lengths is not None:
            raise ValueError("from_padded takes lengths or a mask, not both")
        lengths = _lengths_of_mask(mask, padded, left)
    if lengths is None:
        rows = Ragged.uniform(batch, width, padded.device)
    else:
        if lengths.shape != (batch,):
            raise ValueError(
                f"{batch} padded sequences need as many lengths, got shape {tuple(lengths.shape)}"
            )
        rows = Ragged.from_lengths(lengths, padded.device, max_length=width if fill is None else None)
        rows = rows.with_max_length(torch.sym_max(rows.max_length, width))
    values = unpad(padded, rows.offsets, rows.rows, 0 if fill is None else fill, left)
    return _wrapped(values, rows, source_hash)


def _lengths_of_mask(mask: Tensor, padded: Tensor, left: bool) -> Tensor:
    if mask.shape != padded.shape[:2]:
        raise ValueError(f"the mask must have shape {tuple(padded.shape[:2])}, got {tuple(mask.shape)}")
    # The lengths are read back anyway, and on the host an error can name the sequence.
    mask = mask.cpu() if has_data(mask) else mask
    if mask.dtype != torch.bool:
        require((mask == 0) | (mask == 1), ValueError, "the mask of sequence {at} is not all zeros and ones")
    real = (mask.flip(1) if left else mask).bool()
    side, other = ("left", "right") if left else ("right", "left")
    require(
        real[:, 1:] <= real[:, :-1],
        ValueError,
        f"the mask of sequence {{at}} has a hole, or is not padded on the {side}: try side={other!r}",
    )
    return real.sum(1)
