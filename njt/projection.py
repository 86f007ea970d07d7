"""Packed rows times a dense weight, by the fastest product that this machine has."""

import torch
from torch import Tensor, nn

from njt_kernels.ops import linear

# Multiplications below which torch's product is done before another has started.
_LEAST_WORK = 1 << 22
_LEAST_WEIGHT = 1 << 12


def suits_own_product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Quantised and sharded weights know only torch's ops, and so do the readers of exported graphs."""
    size = weight.numel()
    # A traced graph serves every number of rows.
    if size < _LEAST_WEIGHT or (type(rows) is Tensor and rows.shape[:-1].numel() * size < _LEAST_WORK):
        return False
    plain = all(
        type(each) in (Tensor, nn.Parameter, type(rows))
        and (each.dtype, each.is_cpu, each.layout) == (torch.float32, True, torch.strided)
        for each in (rows, weight, bias)
        if each is not None
    )
    left_to_torch = torch.is_autocast_enabled("cpu") or torch.compiler.is_exporting()
    return plain and not left_to_torch and linear.is_faster()


def own_product(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """`rows @ matrix + bias`."""
    bias = bias if bias is None else bias.expand(matrix.shape[1])
    if rows.dim() == 2:
        return linear.matrix_product(rows, matrix, bias)
    return linear.matrix_product(rows.flatten(0, -2), matrix, bias).unflatten(0, rows.shape[:-1])
