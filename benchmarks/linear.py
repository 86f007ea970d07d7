"""njt's product of rows and a weight beside torch's, on the CPUs where linear layers use it."""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import Case, with_backward
from njt_kernels.ops import linear

# Rows, inputs and outputs.
_SHAPES = [(100, 256, 256), (3000, 384, 1536), (1700, 688, 256), (40000, 64, 64), (900, 2048, 2048)]


def _ours(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return linear.matrix_product(x, weight.T, bias)


def cases(device: torch.device) -> Iterator[Case]:
    for rows, inputs, outputs in _SHAPES if device.type == "cpu" and linear.is_faster() else []:
        operands = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
        for work, bind in (("linear", functools.partial), ("linear and backward", with_backward)):
            peers = {"torch": bind(F.linear, *operands)}
            yield Case(work, f"{rows} x {inputs} by {outputs}", bind(_ours, *operands), peers, target=1)
