"""Making offsets that the library owns, and so may cache facts about."""

import numpy as np
import torch
from torch import Tensor

from njt_kernels import internals, metadata

CPU = torch.device("cpu")


def empty(count: int, device: torch.device) -> Tensor:
    """Room for the offsets of `count` sequences. Inference tensors have no version counter to watch."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return empty(count, device)
    if device == CPU:
        return internals.empty_on_cpu((count + 1,), torch.int64)
    return torch.empty(count + 1, dtype=torch.int64, device=device)


def adopt(offsets: Tensor, total: int | None, host: np.ndarray | None = None) -> Tensor:
    """Own offsets from `empty` that have been filled and checked, so that no op checks them again."""
    return metadata.own(offsets, host, total if host is None else host.item(-1))


def from_host(host: np.ndarray, device: torch.device) -> Tensor:
    """Owned offsets on `device` from checked int64 ones, which nobody may change afterwards."""
    offsets = empty(len(host) - 1, device)
    offsets.copy_(_staged(torch.from_numpy(host), device), non_blocking=True)
    return offsets if offsets.is_meta else adopt(offsets, None, host)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`, without waiting for a GPU's queue."""
    if not tensor.is_cpu:
        return tensor.to(device)
    return _staged(tensor, device).to(device, non_blocking=device.type == "cuda")


def share_identity(copy: Tensor, source: Tensor) -> Tensor:
    """Record that the owned `copy` equals `source`."""
    known, found = metadata.lookup(source), None if copy.is_meta else metadata.lookup(copy)
    if known is not None and found is not None:
        found.identity = known.identity
    return copy


def _staged(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory waits for the queue, and one from the caller's could see it change."""
    if device.type != "cuda":
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor)
