"""Softmax down each segment."""

from typing import Any

from torch import Tensor

from njt_kernels import internals
from njt_kernels.checks import check_segments
from njt_kernels.library import gradient, primitive
from njt_kernels.ops.reduce import spread_sum


def _check(values: Tensor, offsets: Tensor, log: bool) -> None:
    check_segments("segment_softmax", values, offsets)
    if not values.is_floating_point():
        raise TypeError(f"segment_softmax: the values must be real floating point, got {values.dtype}")


@primitive("(Tensor values, Tensor offsets, bool log=False) -> Tensor", check=_check)
def segment_softmax(values: Tensor, offsets: Tensor, log: bool = False) -> Tensor:
    """`torch.softmax`, or `torch.log_softmax` if `log`, over dim 0 of each segment."""
    return values.new_empty(values.shape)


def _check_backward(grad: Tensor, output: Tensor, offsets: Tensor, log: bool) -> None:
    _check(output, offsets, log)
    message = "segment_softmax_backward: grad must have the shape, dtype and device of output"
    if (grad.dim(), grad.dtype, grad.device) != (output.dim(), output.dtype, output.device):
        raise ValueError(message)
    for size, expected in zip(grad.shape, output.shape, strict=True):
        internals.require(size == expected, message)


@primitive("(Tensor grad, Tensor output, Tensor offsets, bool log) -> Tensor", check=_check_backward)
def segment_softmax_backward(grad: Tensor, output: Tensor, offsets: Tensor, log: bool) -> Tensor:
    """The gradient of the values of `segment_softmax`, from that of its output. Summing over each segment:

    `grad - exp(output) * sum(grad)` if `log`, and otherwise `output * (grad - sum(grad * output))`.
    """
    return output.new_empty(output.shape)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, bool], output: Tensor) -> None:
    _, offsets, ctx.log = inputs
    ctx.save_for_backward(output, offsets)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return segment_softmax_backward(grad, *ctx.saved_tensors, ctx.log), None, None


def _save_backward(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, bool], output: Tensor) -> None:
    *tensors, ctx.log = inputs
    ctx.save_for_backward(*tensors)


def _double_backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor, None, None]:
    grad, output, offsets = ctx.saved_tensors
    if ctx.log:
        weighted = outer * output.exp().to(output.dtype)
        return outer - spread_sum(weighted, offsets), -weighted * spread_sum(grad, offsets), None, None
    centred = grad - spread_sum(grad * output, offsets)
    shift = spread_sum(outer * output, offsets)
    return output * (outer - shift), outer * centred - grad * shift, None, None


gradient(segment_softmax, _backward, save=_save)
gradient(segment_softmax_backward, _double_backward, save=_save_backward)
