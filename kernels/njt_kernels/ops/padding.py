"""Moving between packed rows `(N, ...)` and a padded batch `(B, L, ...)`."""

from typing import Any

from torch import Tensor

from njt_kernels import checks, elements
from njt_kernels.elements import Scalar
from njt_kernels.library import gradient, primitive


def _check_pad(values: Tensor, offsets: Tensor, max_length: int, value: Scalar, left: bool) -> None:
    checks.check_segments("pad", values, offsets)
    checks.check_size("pad", "max_length", max_length)
    elements.check_scalar("pad", value, values.dtype)


@primitive(
    "(Tensor values, Tensor offsets, SymInt max_length, Scalar value=0, bool left=False) -> Tensor",
    check=_check_pad,
)
def pad(values: Tensor, offsets: Tensor, max_length: int, value: Scalar = 0, left: bool = False) -> Tensor:
    """`(B, max_length, ...)`: each sequence's first `max_length` rows, then `value`.

    `left` puts the padding before the rows.
    """
    return values.new_empty((offsets.shape[0] - 1, max_length, *values.shape[1:]))


def _check_unpad(dense: Tensor, offsets: Tensor, rows: int, fill: Scalar, left: bool) -> None:
    checks.check_rank("unpad", "the padded tensor", dense, 2)
    checks.check_size("unpad", "rows", rows)
    checks.check_offsets("unpad", offsets, rows, dense.device)
    checks.check_equal("unpad", "sequences in the padded tensor", dense.shape[0], offsets.shape[0] - 1)
    elements.check_scalar("unpad", fill, dense.dtype)


@primitive(
    "(Tensor dense, Tensor offsets, SymInt rows, Scalar fill=0, bool left=False) -> Tensor",
    check=_check_unpad,
)
def unpad(dense: Tensor, offsets: Tensor, rows: int, fill: Scalar = 0, left: bool = False) -> Tensor:
    """`(rows, ...)`: the inverse of `pad`. Rows at positions from `dense.shape[1]` on are `fill`."""
    return dense.new_empty((rows, *dense.shape[2:]))


def _is_shared(dense: Tensor) -> bool:
    """Whether all sequences share `dense`. Tracing never makes a size of 1 symbolic."""
    return isinstance(dense.shape[0], int) and dense.shape[0] == 1


def _check_combine(values: Tensor, offsets: Tensor, dense: Tensor, op: str) -> None:
    if op not in ("add", "mul"):
        raise ValueError(f'combine: op must be "add" or "mul", got {op!r}')
    checks.check_segments("combine", values, offsets)
    if dense.dim() != values.dim() + 1 or dense.dtype != values.dtype or dense.device != values.device:
        raise ValueError(
            f"combine: dense must be {values.dim() + 1}-D {values.dtype} on {values.device} to match the "
            f"values, got {dense.dtype} of shape {tuple(dense.shape)} on {dense.device}"
        )
    if not _is_shared(dense):
        checks.check_equal("combine", "sequences (or 1) in dense", dense.shape[0], offsets.shape[0] - 1)
    for found, expected in zip(dense.shape[2:], values.shape[1:], strict=True):
        checks.check_equal("combine", "elements in a trailing dim of dense", found, expected)


@primitive("(Tensor values, Tensor offsets, Tensor dense, str op) -> Tensor", check=_check_combine)
def combine(values: Tensor, offsets: Tensor, dense: Tensor, op: str) -> Tensor:
    """`values` plus ("add") or times ("mul") `unpad(dense)`, for dense `(B, L, ...)` or `(1, L, ...)`."""
    return values.new_empty(values.shape)


def _check_position_sum(values: Tensor, offsets: Tensor, length: int) -> None:
    checks.check_segments("position_sum", values, offsets)
    checks.check_size("position_sum", "length", length)


@primitive("(Tensor values, Tensor offsets, SymInt length) -> Tensor", check=_check_position_sum)
def position_sum(values: Tensor, offsets: Tensor, length: int) -> Tensor:
    """`(length, ...)`: `pad(values, offsets, length).sum(0)`, without the padded tensor.

    On a GPU the order of the sum varies, unless `torch.use_deterministic_algorithms` is on.
    """
    return values.new_empty((length, *values.shape[1:]))


def _save_pad(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, offsets, _, _, ctx.left = inputs
    ctx.rows = values.shape[0]
    ctx.save_for_backward(offsets)


def _pad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return unpad(grad, *ctx.saved_tensors, ctx.rows, 0, ctx.left), None, None, None, None


def _save_unpad(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    dense, offsets, _, _, ctx.left = inputs
    ctx.length = dense.shape[1]
    ctx.save_for_backward(offsets)


def _unpad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return pad(grad, *ctx.saved_tensors, ctx.length, 0, ctx.left), None, None, None, None


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, offsets, dense, op = inputs
    ctx.product, ctx.shared, ctx.length = op == "mul", _is_shared(dense), dense.shape[1]
    ctx.save_for_backward(
        offsets,
        values if ctx.product and dense.requires_grad else None,
        dense if ctx.product and values.requires_grad else None,
    )


def _combine_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    offsets, values, dense = ctx.saved_tensors
    grad_values = grad_dense = None
    if ctx.needs_input_grad[0]:
        grad_values = combine(grad, offsets, dense.conj(), "mul") if ctx.product else grad
    if ctx.needs_input_grad[2]:
        rows = grad * values.conj() if ctx.product else grad
        if ctx.shared:
            grad_dense = position_sum(rows, offsets, ctx.length).unsqueeze(0)
        else:
            grad_dense = pad(rows, offsets, ctx.length)
    return grad_values, None, grad_dense, None


def _save_position_sum(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, offsets, _ = inputs
    ctx.rows = values.shape[0]
    ctx.save_for_backward(offsets)


def _position_sum_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (offsets,) = ctx.saved_tensors
    return unpad(grad.expand(offsets.shape[0] - 1, *grad.shape), offsets, ctx.rows), None, None


gradient(pad, _pad_backward, save=_save_pad)
gradient(unpad, _unpad_backward, save=_save_unpad)
gradient(combine, _combine_backward, save=_save_combine)
gradient(position_sum, _position_sum_backward, save=_save_position_sum)
