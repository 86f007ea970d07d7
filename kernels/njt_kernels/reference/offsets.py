"""Offsets in torch, or in NumPy where the entries are on the host."""

import numpy as np
import torch
from torch import Tensor

from njt_kernels import entries, internals, metadata, owned


def lengths_to_offsets(lengths: Tensor, total: int | None, max_length: int | None) -> Tensor:
    if lengths.is_cpu:
        host = _host_scan("lengths_to_offsets", lengths.numpy(), total, max_length)
        return owned.from_host(host, lengths.device)
    return _device_scan("lengths_to_offsets", lengths.long(), total, max_length)


def copy_offsets(
    offsets: Tensor, device: torch.device | None, total: int | None, max_length: int | None
) -> Tensor:
    device = device or offsets.device
    host = metadata.host_offsets(offsets) if device.type == "cpu" else metadata.known_host_offsets(offsets)
    if host is None:
        source = offsets.to(device, torch.int64)
        internals.assert_on_device(source[0] == 0, "copy_offsets: offsets must start at 0")
        copy = _device_scan("copy_offsets", source.diff(), total, max_length)
    else:
        host = host.astype(np.int64)
        entries.check_offsets("copy_offsets", host, total, max_length)
        copy = owned.from_host(host, device)
    return owned.share_identity(copy, offsets)


def select_offsets(
    offsets: Tensor, index: Tensor, source_rows: int, total: int | None, max_length: int | None
) -> tuple[Tensor, Tensor]:
    count, host = offsets.shape[0] - 1, metadata.known_host_offsets(offsets)
    if index.is_cpu:
        entries.check_index("select_offsets", index.numpy(), count)
        if host is not None:
            chosen = index.numpy().astype(np.int64, copy=False)
            firsts = host[chosen]
            packed = _host_scan("select_offsets", host[1:][chosen] - firsts, total, max_length)
            starts = owned.send(torch.from_numpy(firsts), offsets.device)
            return starts, owned.from_host(packed, offsets.device)
    index = owned.send(index, offsets.device).long()
    internals.assert_on_device(((index >= 0) & (index < count)).all(), "select_offsets: index out of range")
    starts = offsets[index.clamp(0, count)]
    lengths = offsets[(index + 1).clamp(0, count)] - starts
    return starts, _device_scan("select_offsets", lengths, total, max_length)


def same_offsets(a: Tensor, b: Tensor) -> Tensor:
    first, second = metadata.lookup(a), metadata.lookup(b)
    if first is None or second is None:
        _compare(a, b)
    elif first.identity is not second.identity:
        _compare(a, b)
        # A fixed order lets any number of equal offsets settle on one identity.
        first.identity = second.identity = min(first.identity, second.identity, key=id)
    return torch.ones((), dtype=torch.bool, device="cpu")


def checked_offsets(offsets: Tensor, rows: int) -> Tensor:
    return offsets.clone()


def row_index(offsets: Tensor, rows: int) -> Tensor:
    row = torch.arange(rows, device=offsets.device)
    if offsets.is_cpu:
        sequence = torch.repeat_interleave(offsets.diff(), output_size=rows)
    else:
        # Unlike repeat_interleave, a search is balanced, and in bounds whatever the offsets hold.
        sequence = torch.searchsorted(offsets[1:-1], row, right=True)
    return torch.stack([sequence, row - offsets.index_select(0, sequence)])


def _host_scan(op: str, lengths: np.ndarray, total: int | None, max_length: int | None) -> np.ndarray:
    entries.check_lengths(op, lengths, total, max_length)
    offsets = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(dtype=np.int64, out=offsets[1:])
    return offsets


def _device_scan(op: str, lengths: Tensor, total: int | None, max_length: int | None) -> Tensor:
    offsets = owned.empty(lengths.shape[0], lengths.device).zero_()
    allowed = lengths.clamp(0, max_length)
    torch.cumsum(allowed, 0, out=offsets[1:])
    # Lengths that are not negative can overflow only to a negative sum.
    valid = ((allowed == lengths) & (offsets[1:] >= 0)).all()
    if total is not None:
        valid &= offsets[-1] == total
    internals.assert_on_device(valid, f"{op}: lengths must lie from 0 to max_length and sum to the rows")
    return owned.adopt(offsets.clamp_(0, total), total)


def _compare(a: Tensor, b: Tensor) -> None:
    first, second = metadata.known_host_offsets(a), metadata.known_host_offsets(b)
    if first is None or second is None:
        a, b = (b, a) if a.is_cpu else (a, b)
        equal = (a == owned.send(b, a.device)).all()
        internals.assert_on_device(equal, "the batches' sequences differ in length")
    elif (differs := first != second).any():
        at = int(differs.argmax()) - 1
        if at < 0:
            raise ValueError(f"the batches' offsets start at {first[0]} and {second[0]}")
        one, other = (int(each[at + 1]) - int(each[at]) for each in (first, second))
        raise ValueError(f"sequence {at} has {one} rows in one batch and {other} in the other")
