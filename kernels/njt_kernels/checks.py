"""Checks of arguments that several primitives take."""

import numpy as np
import torch
from torch import Tensor

from njt_kernels import internals, metadata


def has_data(tensor: Tensor) -> bool:
    """False for the stand-ins that tracing and the meta device use."""
    return type(tensor) is Tensor and not tensor.is_meta


def check_offsets(op: str, offsets: Tensor, rows: int, device: torch.device) -> None:
    """Require contiguous int64 offsets on `device` that rise from 0 to `rows`.

    Where the entries are not on the host, a device-side assertion checks them. It stops nothing that is
    already queued, so GPU kernels must stay in bounds whatever the offsets hold.
    """
    if offsets.dtype != torch.int64 or offsets.dim() != 1 or not offsets.is_contiguous():
        raise ValueError(
            f"{op}: offsets must be a contiguous 1-D int64 tensor, "
            f"got {offsets.dtype} of shape {tuple(offsets.shape)} and strides {offsets.stride()}"
        )
    if offsets.device != device:
        raise ValueError(f"{op}: offsets are on {offsets.device} but the values are on {device}")
    if not has_data(offsets):
        return
    found = metadata.lookup(offsets)
    if found is not None and found.rows == rows:
        return
    if offsets.shape[0] == 0:
        raise ValueError(f"{op}: offsets need one entry more than there are sequences, and got none")
    _check_entries(op, offsets, rows)
    if found is not None:
        found.rows = rows


def check_segments(op: str, values: Tensor, offsets: Tensor) -> None:
    """Require `values (N, ...)` and offsets that cut its rows into segments."""
    if values.dim() == 0:
        raise ValueError(f"{op}: the values must have a dim of rows, got a scalar")
    check_offsets(op, offsets, values.shape[0], values.device)


def _check_entries(op: str, offsets: Tensor, rows: int) -> None:
    host = metadata.known_host_offsets(offsets)
    if host is None:
        valid = (offsets[0] == 0) & (offsets[-1] == rows) & (offsets[1:] >= offsets[:-1]).all()
        internals.assert_on_device(valid, f"{op}: offsets must rise from 0 to the number of rows")
    else:
        check_host_offsets(op, host, rows)


def check_host_offsets(op: str, offsets: np.ndarray, rows: int | None) -> None:
    """Raise, naming the entry at fault, unless `offsets` rise from 0 to `rows`."""
    if offsets.item(0) != 0:
        raise ValueError(f"{op}: offsets must start at 0, but offsets[0] is {offsets[0]}")
    falls = offsets[1:] < offsets[:-1]
    if np.count_nonzero(falls):
        at = int(falls.argmax()) + 1
        raise ValueError(
            f"{op}: offsets must not decrease, but offsets[{at}] is {offsets[at]}, after {offsets[at - 1]}"
        )
    if rows is not None and offsets.item(-1) != rows:
        raise ValueError(
            f"{op}: the sequences hold {offsets[-1]} rows in all (offsets[{len(offsets) - 1}]), "
            f"but there are {rows} rows of values"
        )


def check_size(op: str, name: str, size: int | None) -> None:
    """Require that a size, where one is given, is not negative."""
    if size is not None and (size >= 0) is not True:
        internals.require(size >= 0, f"{op}: {name} must not be negative, got {size}")


def check_rank(op: str, name: str, tensor: Tensor, least: int) -> None:
    if tensor.dim() < least:
        raise ValueError(f"{op}: {name} must be at least {least}-D, got shape {tuple(tensor.shape)}")


def check_equal(op: str, what: str, found: int, expected: int) -> None:
    """Require that two sizes, which may be symbolic, are equal."""
    if (found == expected) is not True:
        internals.require(found == expected, f"{op}: expected {expected} {what}, got {found}")
