"""Raw addresses inside Numba loops: one compiled copy then serves every dtype and stride.

Nothing here checks bounds, and the caller keeps the tensors alive.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, overload, register_jitable
from torch import Tensor

from njt_kernels import elements

# Empty arrays that carry an element type into a loop. bfloat16 travels as uint16.
KINDS = {
    torch.float32: np.empty(0, np.float32),
    torch.float64: np.empty(0, np.float64),
    torch.int32: np.empty(0, np.int32),
    torch.int64: np.empty(0, np.int64),
    torch.bfloat16: np.empty(0, np.uint16),
}
_BYTES = ir.IntType(8).as_pointer()


def has_whole_rows(tensor: Tensor, first_dim: int) -> bool:
    """Whether the dims from `first_dim` on are contiguous."""
    if tensor.is_contiguous():
        return True
    layout = elements.row_layout(tensor, first_dim)
    return layout is not None and layout.runs == 1 and layout.element_stride == 1


def whole_rows(values: Tensor) -> tuple[Tensor, int, int]:
    """`values`, copied unless each row is contiguous; the bytes in a row; and the bytes from row to row."""
    values = values if has_whole_rows(values, 1) else values.contiguous()
    return values, values.shape[1:].numel() * values.itemsize, values.stride(0) * values.itemsize


@intrinsic
def pointer(typing: Any, address: Any, kind: Any) -> Any:
    """`address` as a pointer to the elements of the array `kind`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return numba.types.CPointer(kind.dtype)(numba.int64, kind), emit


@intrinsic
def _memcpy(typing: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.raw_memcpy(builder, *(builder.inttoptr(each, _BYTES) for each in args[:2]), args[2], 1)

    return numba.void(numba.int64, numba.int64, numba.int64), emit


@intrinsic
def clear(typing: Any, target: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(args[0], _BYTES), args[1], 0)

    return numba.void(numba.int64, numba.int64), emit


@register_jitable
def copy_rows(target: int, source: int, rows: int, size: int, stride: int) -> None:
    """Pack `rows` rows of `size` bytes that lie `stride` bytes apart."""
    if stride == size:
        _memcpy(target, source, rows * size)
    else:
        for row in range(rows):
            _memcpy(target + row * size, source + row * stride, size)


def filler(value: elements.Scalar, dtype: torch.dtype) -> np.ndarray:
    """The bits of `value`, for `fill`."""
    return np.array([elements.scalar_bits(value, dtype)], f"i{dtype.itemsize}")


@register_jitable
def fill(target: int, size: int, value: np.ndarray) -> None:
    """Set `size` bytes to copies of `value[0]`."""
    element, out = value[0], pointer(target, value)
    if element == 0:
        clear(target, size)
    else:
        for at in range(size // value.itemsize):
            out[at] = element


@register_jitable
def segment_of(offsets: np.ndarray, row: int) -> int:
    low, high = 0, len(offsets) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if offsets[middle] <= row else (low, middle)
    return low


def load(source: Any, at: int) -> Any:
    """`source[at]`, with bfloat16 widened to float32."""


def store(target: Any, at: int, value: Any) -> None:
    """`target[at] = value`, rounding to the nearest even bfloat16 where the target holds those."""


@overload(load)
def _load(source, at):  # type: ignore[no-untyped-def]
    if source.dtype == numba.uint16:
        return lambda source, at: np.uint32(source[at] << 16).view(np.float32)
    return lambda source, at: source[at]


@overload(store)
def _store(target, at, value):  # type: ignore[no-untyped-def]
    def plain(target, at, value):  # type: ignore[no-untyped-def]
        target[at] = value

    def rounded(target, at, value):  # type: ignore[no-untyped-def]
        bits = np.float32(value).view(np.uint32)
        target[at] = np.uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if value == value else 0x7FC0

    return rounded if target.dtype == numba.uint16 else plain
