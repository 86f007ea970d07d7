"""The product of packed rows and a weight, for the CPUs on which torch's own is slow.

torch multiplies float32 with MKL, which leaves half of each AVX-512 register unused on AMD's CPUs. oneDNN
does not, but it compiles and keeps a kernel for each number of rows, and no two batches have the same.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from njt_kernels import backends, checks
from njt_kernels.flops import count_flops
from njt_kernels.library import gradient, primitive


def _check(a: Tensor, b: Tensor, bias: Tensor | None) -> None:
    op, operands = "matrix_product", (a, b) if bias is None else (a, b, bias)
    if [each.dim() for each in operands] != [2, 2, 1][: len(operands)]:
        raise ValueError(f"{op}: expected two matrices and a vector, got {[each.shape for each in operands]}")
    if len({(each.dtype, each.device) for each in operands}) > 1:
        raise TypeError(f"{op}: the operands must share a dtype and a device")
    checks.check_equal(op, "rows in the second matrix", b.shape[0], a.shape[1])
    if bias is not None:
        checks.check_equal(op, "entries in the bias", bias.shape[0], b.shape[1])


@primitive("(Tensor a, Tensor b, Tensor? bias) -> Tensor", check=_check)
def matrix_product(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """`a @ b + bias`."""
    return a.new_empty((a.shape[0], b.shape[1]))


def is_faster() -> bool:
    """Whether `matrix_product` beats torch's own on large float32 matrices on this CPU."""
    return _mkl_is_slow() and len(backends.kernels("linear", "matrix_product", "cpu")) > 1


@functools.cache
def _mkl_is_slow() -> bool:
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkl.is_available() and "AMD" in cpu["cpu_name"] and cpu.get("avx512_bw", False)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | None], output: Tensor) -> None:
    a, b, _ = inputs
    ctx.transposed = (b.stride(0) == 1) is True
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b), (for_a, for_b, for_bias) = ctx.saved_tensors, ctx.needs_input_grad[:3]
    grad_a = matrix_product(grad, b.mH, None) if for_a else None
    grad_b = None
    if for_b and ctx.transposed:
        # A weight gets a gradient of its own layout, which autograd need not copy.
        grad_b = matrix_product(grad.T, a.conj(), None).T
    elif for_b:
        grad_b = matrix_product(a.mH, grad, None)
    return grad_a, grad_b, grad.sum(0) if for_bias else None


def _flops(a: Sequence[int], b: Sequence[int], *_: Any, **__: Any) -> int:
    return 2 * a[0] * a[1] * b[1]


gradient(matrix_product, _backward, save=_save)
count_flops([torch.ops.njt.matrix_product], _flops)
