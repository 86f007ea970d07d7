"""Sequences and lengths as users have them, turned into tensors."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_tensor(data: Any, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor as it is; an array or any iterable of numbers as a new CPU tensor."""
    if isinstance(data, Tensor):
        # A JaggedTensor is the one subclass with offsets.
        if data.is_nested or data.layout != torch.strided or hasattr(type(data), "offsets"):
            raise TypeError("expected a dense tensor, got a jagged, nested or sparse one")
        return data
    if isinstance(data, np.ndarray):
        # The copy also mends negative strides, read-only memory and a foreign byte order.
        return torch.from_numpy(np.array(data, dtype=data.dtype.newbyteorder("="), order="C"))
    return torch.tensor(data if isinstance(data, list | tuple) else list(data), dtype=dtype, device="cpu")


def as_integers(data: Any) -> Tensor:
    tensor = as_tensor(data)
    # torch.tensor([]) is floating.
    return tensor.long() if tensor.is_floating_point() and tensor.numel() == 0 else tensor


def pack(sequences: Iterable[Any], dtype: torch.dtype | None, device: Any) -> tuple[Tensor, list[Any]]:
    """The rows of all sequences in one tensor, and each sequence's length."""
    if isinstance(sequences, str | bytes | Mapping):
        raise TypeError(
            f"JaggedTensor takes a list of sequences, not a {type(sequences).__name__}. "
            'From a tokenizer\'s output, pass output["input_ids"].'
        )
    items = [_sequence(i, each) for i, each in enumerate(sequences)]
    if all(isinstance(each, list) for each in items):
        values = _pack_lists(items, dtype, device)
    else:
        tensors = [as_tensor(each, dtype) for each in items]
        values = _pack_tensors(tensors, dtype, device)
    return values, [each.shape[0] if isinstance(each, Tensor) else len(each) for each in items]


def _sequence(i: int, sequence: Any) -> Any:
    if isinstance(sequence, Tensor | np.ndarray):
        if sequence.ndim > 0:
            return sequence
    elif isinstance(sequence, Iterable) and not isinstance(sequence, str | bytes | Mapping):
        rows = sequence if isinstance(sequence, list) else list(sequence)
        if rows and isinstance(rows[0], Tensor):
            return torch.stack(rows)
        return np.stack(rows) if rows and isinstance(rows[0], np.ndarray) else rows
    raise TypeError(
        f"JaggedTensor takes a list of sequences, but item {i} is {sequence!r:.40}. "
        "Each must be a tensor or array of at least one dim, or a list."
    )


def _pack_lists(lists: list[list[Any]], dtype: torch.dtype | None, device: Any) -> Tensor:
    try:
        return torch.tensor(list(itertools.chain.from_iterable(lists)), dtype=dtype, device=device)
    except (TypeError, ValueError, RuntimeError):
        # Go again one sequence at a time, to name the one at fault.
        for i, rows in enumerate(lists):
            try:
                as_tensor(rows, dtype)
            except (TypeError, ValueError, RuntimeError) as error:
                raise ValueError(f"sequence {i} is not a rectangular list of numbers: {error}") from None
        _require_alike([as_tensor(rows, dtype) for rows in lists], device)
        raise


def _pack_tensors(tensors: list[Tensor], dtype: torch.dtype | None, device: Any) -> Tensor:
    model = _require_alike(tensors, device)
    dtypes = {each.dtype for each in tensors if not _is_blank(each)} or {model.dtype}
    common = dtype or functools.reduce(torch.promote_types, dtypes)
    if len(dtypes) > 1 or any(map(_is_blank, tensors)) or len({each.device for each in tensors}) > 1:
        shape, place = model.shape[1:], device or model.device
        tensors = [each.reshape(each.shape[0], *shape).to(place, common) for each in tensors]
    return torch.cat(tensors).to(device, common)


def _is_blank(tensor: Tensor) -> bool:
    """An empty list says nothing about the dtype, the device or the shape of a row."""
    return tensor.dim() == 1 and isinstance(tensor.shape[0], int) and tensor.shape[0] == 0


def _require_alike(tensors: list[Tensor], device: Any) -> Tensor:
    """Returns the first sequence that shows what a row is like."""
    telling = [(i, each) for i, each in enumerate(tensors) if not _is_blank(each)]
    first, model = telling[0] if telling else (0, tensors[0])
    for i, each in telling:
        if each.shape[1:] != model.shape[1:]:
            raise ValueError(
                f"sequences may differ only in their first dim, but sequence {first} has shape "
                f"{tuple(model.shape)} and sequence {i} has shape {tuple(each.shape)}"
            )
        if device is None and each.device != model.device:
            raise ValueError(
                f"sequence {first} is on {model.device} but sequence {i} is on {each.device}: "
                "pass device= to choose one"
            )
    return model


def lengths_tensor(lengths: list[Any]) -> Tensor:
    if all(isinstance(length, int) for length in lengths):
        return torch.tensor(lengths, dtype=torch.int64, device="cpu")
    # torch.tensor would fix symbolic lengths at their present values.
    return torch.stack([torch.full((), length, dtype=torch.int64, device="cpu") for length in lengths])
