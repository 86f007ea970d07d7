"""Batches of variable-length sequences for PyTorch, without the padding."""

from njt import construction, data, distributed, interop, rules  # noqa: F401
from njt.checking import check
from njt.decoding import append, attention
from njt.storage import _rebuild_offsets, _rebuild_tensor  # noqa: F401  Stored files name these.
from njt.tensor import JaggedTensor
from njt_kernels import fbgemm  # noqa: F401
from njt_kernels.backends import backend

__all__ = ["JaggedTensor", "append", "attention", "backend", "check", "data", "distributed", "interop"]
