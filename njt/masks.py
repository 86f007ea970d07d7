"""Catches a dense mask that is not right-padded. Cropped to each sequence, it would hide the wrong rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt import internals
from njt.assertions import require
from njt.sizes import holds, is_one, surely
from njt.structure import Frame, Ragged
from njt.tensor import JaggedTensor
from njt_kernels import metadata
from njt_kernels.checks import has_data

# Additive masks hide with -inf, the lowest float, -1e9 or -1e4, which bfloat16 rounds to -9984.
_HIDDEN = -9e3
_MESSAGE = (
    "a dense mask hides real rows of sequence {at} and shows its padding. A JaggedTensor stands for a "
    'right-padded batch: pad on the right (padding_side="right"), or pass no mask.'
)


def check_key_mask(
    mask: Tensor, keys: Ragged, batch_dim: int, key_dim: int, true_hides: bool = False
) -> None:
    """Raise if the mask hides a real key from every query and shows an absent one."""

    def check() -> None:
        shown, real = _shown(mask, keys, batch_dim, key_dim, true_hides), keys.mask()
        require(~((real & ~shown).any(1) & (shown & ~real).any(1)), ValueError, _MESSAGE)

    if _is_per_sequence(mask, keys, batch_dim, key_dim):
        _once(mask, keys, check)


def check_additive_mask(mask: Tensor, frame: Frame) -> None:
    if mask.is_floating_point():
        _check_against_keys(mask, frame, true_hides=False)


def check_fill_mask(mask: Tensor, frame: Frame, value: Any) -> None:
    if mask.dtype != torch.bool:
        return
    if frame.columns is not None or (isinstance(value, int | float) and value <= _HIDDEN):
        _check_against_keys(mask, frame, true_hides=True)
        return
    _check_not_left_padded(mask, frame, torch.logical_not)


def check_factor(factor: Tensor, frame: Frame) -> None:
    """Pooling multiplies by its mask, which is the same across the features."""
    jagged = _from_end(frame, frame.layout.ragged)
    spread = (dim for dim in range(-factor.dim(), 0) if dim not in jagged)
    if all(is_one(factor.shape[dim]) or surely(factor.stride(dim) == 0) for dim in spread):
        corner = tuple(slice(None if dim in jagged else 1) for dim in range(-factor.dim(), 0))
        _check_not_left_padded(factor[corner], frame, lambda each: each != 0)


def _check_not_left_padded(mask: Tensor, frame: Frame, shows: Callable[[Tensor], Tensor]) -> None:
    """Away from attention any rows may be masked, as in masked-token training. Only this one is a slip."""
    rows, batch_dim, key_dim = frame.rows, *_from_end(frame, frame.layout.ragged)

    def check() -> None:
        shown, real = _shown(shows(mask), rows, batch_dim, key_dim, False), rows.mask()
        require((shown == real).all(1) | (shown != real.flip(1)).any(), ValueError, _MESSAGE)

    if not frame.layout.merged and _is_per_sequence(mask, rows, batch_dim, key_dim):
        _once(mask, rows, check)


def _check_against_keys(mask: Tensor, frame: Frame, true_hides: bool) -> None:
    layout = frame.layout
    key_dim = max(layout.ragged, layout.column or 0)
    keys = frame.rows if key_dim == layout.ragged else frame.columns
    if keys is not None and layout.dims[key_dim] in ("t", "s") and layout.dims[layout.batch][0] == "b":
        check_key_mask(mask, keys, *_from_end(frame, key_dim), true_hides)


def _from_end(frame: Frame, key_dim: int) -> tuple[int, int]:
    return frame.layout.batch - frame.layout.ndim, key_dim - frame.layout.ndim


def _is_per_sequence(mask: Tensor, keys: Ragged, batch_dim: int, key_dim: int) -> bool:
    if type(mask) is JaggedTensor or mask.dim() < -min(batch_dim, key_dim) or is_one(mask.shape[key_dim]):
        return False
    shared = is_one(mask.shape[batch_dim]) and not is_one(keys.batch)
    return not shared and holds(mask.shape[key_dim] == keys.max_length) and mask.numel() != 0


def _shown(mask: Tensor, keys: Ragged, batch_dim: int, key_dim: int, true_hides: bool) -> Tensor:
    """`(B, T)`: the keys that any query sees."""
    mask = mask.detach().movedim((batch_dim, key_dim), (0, -1))
    mask = mask.unflatten(0, (keys.batch, -1))
    others = tuple(range(1, mask.dim() - 1))
    if mask.is_floating_point():
        return mask.amax(others) > _HIDDEN
    return ~mask.all(others) if true_hides else mask.any(others)


def _once(mask: Tensor, keys: Ragged, check: Callable[[], None]) -> None:
    """Every layer of a model gets the same mask."""
    known = metadata.lookup(keys.offsets) if has_data(mask) and has_data(keys.offsets) else None
    version = internals.version(mask)
    if known is None or version is None:
        check()
        return
    key = (known.identity, version, mask.storage_offset(), mask.shape, mask.stride())
    notes = mask.untyped_storage().__dict__
    if notes.get("_njt_checked") != key:
        check()
        notes["_njt_checked"] = key
