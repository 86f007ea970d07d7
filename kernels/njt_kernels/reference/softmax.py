"""Softmax from reductions and repeats."""

import torch
from torch import Tensor

from njt_kernels.reference.reduce import segment_reduce, segment_repeat


def _widen(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _spread(values: Tensor, offsets: Tensor, op: str) -> Tensor:
    return segment_repeat(segment_reduce(values, offsets, op), offsets, values.shape[0])


def segment_softmax(values: Tensor, offsets: Tensor, log: bool) -> Tensor:
    shifted = _widen(values) - _spread(values, offsets, "amax")
    weights = shifted.exp()
    total = _spread(weights, offsets, "sum")
    out = shifted.sub_(total.log_()) if log else weights.div_(total)
    return out.to(values.dtype).contiguous()


def segment_softmax_backward(grad: Tensor, output: Tensor, offsets: Tensor, log: bool) -> Tensor:
    g, y = _widen(grad), _widen(output)
    out = g - y.exp() * _spread(g, offsets, "sum") if log else y * (g - _spread(g * y, offsets, "sum"))
    return out.to(output.dtype).contiguous()
