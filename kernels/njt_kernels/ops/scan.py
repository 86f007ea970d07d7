"""Running sums within segments."""

from typing import Any

import torch
from torch import Tensor

from njt_kernels.checks import check_segments
from njt_kernels.library import gradient, primitive


def _check(values: Tensor, offsets: Tensor, reverse: bool) -> None:
    check_segments("segment_cumsum", values, offsets)
    if values.dtype == torch.bool:
        raise TypeError("segment_cumsum: torch.bool cannot hold a sum; convert the values first")


@primitive("(Tensor values, Tensor offsets, bool reverse=False) -> Tensor", check=_check)
def segment_cumsum(values: Tensor, offsets: Tensor, reverse: bool = False) -> Tensor:
    """`torch.cumsum` over dim 0 of each segment, from its last row if `reverse`, in the dtype of `values`."""
    return values.new_empty(values.shape)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, bool], output: Tensor) -> None:
    _, offsets, ctx.reverse = inputs
    ctx.save_for_backward(offsets)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return segment_cumsum(grad, *ctx.saved_tensors, not ctx.reverse), None, None


gradient(segment_cumsum, _backward, save=_save)
