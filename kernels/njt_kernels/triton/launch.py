"""Starts a kernel on the device that holds its tensors."""

from typing import Any

import torch
import triton
from torch import Tensor


def launch(kernel: triton.JITFunction, programs: int, first: Tensor, *args: Any, **options: int) -> None:
    """Run `programs` programs of `kernel(first, *args)`. Triton itself would use the current device."""
    if first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.get_device()):
            kernel.run(first, *args, grid=(programs,), warmup=False, **options)
    else:
        kernel.run(first, *args, grid=(programs,), warmup=False, **options)
