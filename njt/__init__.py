"""Batches of variable-length sequences for PyTorch, without the padding."""

from njt import construction, rules  # noqa: F401
from njt.checking import check
from njt.decoding import append, attention
from njt.tensor import JaggedTensor
from njt_kernels.backends import backend

__all__ = ["JaggedTensor", "append", "attention", "backend", "check"]
