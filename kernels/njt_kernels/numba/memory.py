"""Raw addresses inside Numba loops: one compiled copy then serves every dtype and stride.

Nothing here checks bounds, and the caller keeps the tensors alive.
"""

import functools
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable
from torch import Tensor

from njt_kernels import elements

# Short runs go by whole blocks, past their end: the branches of an exact copy cost more than the excess.
BLOCK = 128
# glibc copies runs that outgrow a core's cache by another method, which is slower.
CHUNK = 1 << 16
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
    return values, values.shape[1:].numel() * values.itemsize, values.stride()[0] * values.itemsize


def end_of(tensor: Tensor) -> int:
    """An address after the tensor's elements, up to which its storage may be read."""
    if tensor.is_contiguous():
        return tensor.data_ptr() + tensor.nbytes
    storage = tensor.untyped_storage()
    return storage.data_ptr() + storage.nbytes()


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


@intrinsic
def _copy_block(typing: Any, target: Any, source: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.VectorType(ir.IntType(8), BLOCK).as_pointer()
        builder.store(
            builder.load(builder.inttoptr(args[1], kind), align=1), builder.inttoptr(args[0], kind), align=1
        )

    return numba.void(numba.int64, numba.int64), emit


@register_jitable(forceinline=True)
def _copy_run(target: int, source: int, size: int, ends: tuple[int, int]) -> None:
    if size + BLOCK > min(ends[0] - target, ends[1] - source, 5 * BLOCK):
        for done in range(0, size, CHUNK):
            _memcpy(target + done, source + done, min(CHUNK, size - done))
        return
    _copy_block(target, source)
    done = BLOCK
    while done < size:
        _copy_block(target + done, source + done)
        done += BLOCK


@register_jitable(forceinline=True)
def copy_rows(target: int, source: int, rows: int, size: int, stride: int, ends: tuple[int, int]) -> None:
    """Pack `rows` rows of `size` bytes that lie `stride` bytes apart.

    It may spoil the target up to `ends[0]`, and read the source up to `ends[1]`.
    """
    if stride == size:
        _copy_run(target, source, rows * size, ends)
    else:
        for row in range(rows):
            _copy_run(target + row * size, source + row * stride, size, ends)


def filler(value: elements.Scalar, dtype: torch.dtype) -> np.ndarray:
    """The bits of `value`, for `fill`."""
    return _filler(elements.scalar_bits(value, dtype), dtype.itemsize)


@functools.lru_cache(maxsize=256)
def _filler(bits: int, size: int) -> np.ndarray:
    return np.array([bits], f"i{size}")


@register_jitable
def fill(target: int, size: int, value: np.ndarray) -> None:
    """Set `size` bytes to copies of `value[0]`."""
    element, out = value[0], pointer(target, value)
    if element == 0:
        clear(target, size)
    else:
        for at in range(size // value.itemsize):
            out[at] = element


@register_jitable(forceinline=True)
def segment_of(offsets: np.ndarray, row: int) -> int:
    low, high = 0, len(offsets) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if offsets[middle] <= row else (low, middle)
    # An index that is known not to be negative spares each access the test for that.
    return max(low, 0)
