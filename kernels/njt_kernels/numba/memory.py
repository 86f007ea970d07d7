"""Raw addresses inside Numba loops: one compiled copy then serves every dtype and stride.

Nothing here checks bounds, and the caller keeps the tensors alive.
"""

import functools
import math
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable
from torch import Tensor

from njt_kernels import elements
from njt_kernels.numba.emitter import pointer_to

# Short runs go by whole blocks, past their end: the branches of an exact copy cost more than the excess.
BLOCK = 128
# glibc copies runs that outgrow a core's cache by another method, which is slower.
CHUNK = 1 << 16
_BYTE = ir.IntType(8)

# The address of the first row, the address up to which one may read, and the bytes in and between rows.
Rows = tuple[int, int, int, int]


def has_whole_rows(tensor: Tensor, first_dim: int) -> bool:
    """Whether the dims from `first_dim` on are contiguous."""
    if tensor.is_contiguous():
        return True
    layout = elements.row_layout(tensor, first_dim)
    return layout is not None and layout.runs == 1 and layout.element_stride == 1


def whole_rows(tensor: Tensor, first_dim: int) -> tuple[Tensor, tuple[int, ...], Rows]:
    """`tensor`, copied unless it `has_whole_rows`; the shape of a row; and where the rows lie."""
    row_shape = tuple(tensor.shape)[first_dim:]
    size = math.prod(row_shape) * tensor.itemsize
    if not has_whole_rows(tensor, first_dim):
        tensor = tensor.contiguous()
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return tensor, row_shape, (start, start + tensor.nbytes, size, size)
    storage, stride = tensor.untyped_storage(), tensor.stride(first_dim - 1) * tensor.itemsize
    return tensor, row_shape, (start, storage.data_ptr() + storage.nbytes(), size, stride)


@intrinsic
def pointer(typing: Any, address: Any, kind: Any) -> Any:
    """`address` as a pointer to the elements of the array `kind`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return pointer_to(builder, context.get_data_type(kind.dtype), args[0])

    return numba.types.CPointer(kind.dtype)(numba.int64, kind), emit


@intrinsic
def _memcpy(typing: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.raw_memcpy(builder, *(pointer_to(builder, _BYTE, each) for each in args[:2]), args[2], 1)

    return numba.void(numba.int64, numba.int64, numba.int64), emit


@intrinsic
def clear(typing: Any, target: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.memset(builder, pointer_to(builder, _BYTE, args[0]), args[1], 0)

    return numba.void(numba.int64, numba.int64), emit


@intrinsic
def _copy_block(typing: Any, target: Any, source: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, origin = (pointer_to(builder, ir.VectorType(_BYTE, BLOCK), each) for each in args)
        builder.store(builder.load(origin, align=1), to, align=1)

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


def _tiling(size: int) -> Any:
    """Fills blocks up to `stop`, or just past it, with copies of `size` bytes. `size` divides `target`."""

    @intrinsic
    def tile(typing: Any, target: Any, source: Any, stop: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            row_type, block_type = (ir.VectorType(_BYTE, each) for each in (size, BLOCK))
            row = builder.load(pointer_to(builder, row_type, args[1]), align=1)
            order = ir.VectorType(ir.IntType(32), BLOCK)([at % size for at in range(BLOCK)])
            block = builder.shuffle_vector(row, row, order)
            builder.store(block, pointer_to(builder, block_type, args[0]), align=1)
            line = builder.and_(builder.add(args[0], args[0].type(BLOCK)), args[0].type(-64))
            with cgutils.for_range_slice(builder, line, args[2], args[0].type(BLOCK)) as (at, _):
                builder.store(block, pointer_to(builder, block_type, at), align=64)

        return numba.void(numba.int64, numba.int64, numba.int64), emit

    return tile


_tile_2, _tile_4, _tile_8, _tile_16, _tile_32, _tile_64 = (_tiling(2 << power) for power in range(6))


@register_jitable(forceinline=True)
def repeat_row(target: int, source: int, rows: int, size: int, ends: tuple[int, int]) -> None:
    """`copy_rows` of one row, `rows` times."""
    stop = target + rows * size
    tiled = min(stop, ends[0] - BLOCK)
    if size > 1 and 64 % size == 0 and target < tiled:
        _tile(target, source, size, tiled)
        target = tiled
    while target < stop:
        _copy_run(target, source, size, ends)
        target += size


@register_jitable(forceinline=True)
def _tile(target: int, source: int, size: int, stop: int) -> None:
    if size == 2:
        _tile_2(target, source, stop)
    elif size == 4:
        _tile_4(target, source, stop)
    elif size == 8:
        _tile_8(target, source, stop)
    elif size == 16:
        _tile_16(target, source, stop)
    elif size == 32:
        _tile_32(target, source, stop)
    else:
        _tile_64(target, source, stop)


def filler(value: elements.Scalar, dtype: torch.dtype) -> np.ndarray:
    """The bits of `value`, for `fill`."""
    return _filler(value, dtype, repr(value))


@functools.lru_cache(maxsize=256)
def _filler(value: elements.Scalar, dtype: torch.dtype, spelling: str) -> np.ndarray:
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


@register_jitable(forceinline=True)
def segment_of(offsets: np.ndarray, row: int) -> int:
    low, high = 0, len(offsets) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if offsets[middle] <= row else (low, middle)
    # An index that is known not to be negative spares each access the test for that.
    return max(low, 0)
