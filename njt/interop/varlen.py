"""The arguments of variable-length attention kernels, such as flash-attn's."""

from typing import NamedTuple

import torch
from torch import Tensor

from njt.interop.checks import require_jagged
from njt.tensor import JaggedTensor


class Varlen(NamedTuple):
    """A batch as `flash_attn_varlen_func` takes it."""

    values: Tensor
    cu_seqlens: Tensor
    max_seqlen: int


def to_varlen(x: JaggedTensor) -> Varlen:
    """x's values, its offsets as int32, and T. Never reads the device.

    The values are `(N, H, D)` for both `(B, T, H, D)` and `(B, H, T, D)`. `x.with_values` wraps a result.
    """
    require_jagged("to_varlen", x)
    values = x.values()
    if values.shape[0] > torch.iinfo(torch.int32).max:
        raise OverflowError(
            f"cu_seqlens is int32, which cannot count {values.shape[0]} rows: split the batch"
        )
    return Varlen(values, x.offsets().int(), x.max_length)
