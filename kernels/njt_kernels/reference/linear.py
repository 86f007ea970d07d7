"""torch's own product. Naming its `out` keeps autocast away from it."""

import torch
from torch import Tensor


def matrix_product(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    out = a.new_empty((a.shape[0], b.shape[1]))
    return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)
