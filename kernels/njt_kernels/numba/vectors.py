"""Adding and multiplying runs of elements at raw addresses, a vector at a time.

LLVM's own vector loops start at about 64 elements, more than most runs of narrow rows hold.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic, register_jitable

LANES = 32
# Zeros that carry an element type into a loop. bfloat16 travels as uint16.
KINDS = {
    torch.float32: np.zeros(LANES, np.float32),
    torch.float64: np.zeros(LANES, np.float64),
    torch.int32: np.zeros(LANES, np.int32),
    torch.int64: np.zeros(LANES, np.int64),
    torch.bfloat16: np.zeros(LANES, np.uint16),
}


def _arithmetic(lanes: int) -> Any:
    @intrinsic
    def apply(typing: Any, out: Any, out_kind: Any, a: Any, b: Any, kind: Any, product: Any) -> Any:
        """`out = a * b if product else a + b` on `lanes` elements; `a` is of the kind of `out`."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            vectors = _Vectors(context, builder, lanes)
            x, y = vectors.load(args[2], out_kind.dtype), vectors.load(args[3], kind.dtype)
            is_integer = isinstance(x.type.element, ir.IntType)
            times, plus = (builder.mul, builder.add) if is_integer else (builder.fmul, builder.fadd)
            vectors.store(args[0], builder.select(args[5], times(x, y), plus(x, y)), out_kind.dtype)

        return numba.void(numba.int64, out_kind, numba.int64, numba.int64, kind, numba.boolean), emit

    return apply


class _Vectors:
    """Emits loads and stores of vectors. bfloat16 is widened to float32, and rounded to the nearest even."""

    def __init__(self, context: Any, builder: Any, lanes: int) -> None:
        self.context, self.builder, self.lanes = context, builder, lanes

    def load(self, address: Any, dtype: Any) -> Any:
        found = self.builder.load(self._pointer(address, dtype), align=1)
        if dtype != numba.uint16:
            return found
        bits = self.builder.shl(self.builder.zext(found, self._type(numba.uint32)), self._splat(16))
        return self.builder.bitcast(bits, self._type(numba.float32))

    def store(self, address: Any, value: Any, dtype: Any) -> None:
        builder = self.builder
        if dtype == numba.uint16:
            bits = builder.bitcast(value, self._type(numba.uint32))
            odd = builder.and_(builder.lshr(bits, self._splat(16)), self._splat(1))
            rounded = builder.lshr(builder.add(builder.add(bits, odd), self._splat(0x7FFF)), self._splat(16))
            rounded = builder.select(
                builder.fcmp_unordered("uno", value, value), self._splat(0x7FC0), rounded
            )
            value = builder.trunc(rounded, self._type(dtype))
        builder.store(value, self._pointer(address, dtype), align=1)

    def _type(self, dtype: Any) -> Any:
        return ir.VectorType(self.context.get_data_type(dtype), self.lanes)

    def _pointer(self, address: Any, dtype: Any) -> Any:
        return self.builder.inttoptr(address, self._type(dtype).as_pointer())

    def _splat(self, value: int) -> Any:
        return self._type(numba.uint32)([value] * self.lanes)


_apply_block, _apply_four, _apply_one = _arithmetic(LANES), _arithmetic(4), _arithmetic(1)


@register_jitable(forceinline=True)
def apply(
    out: int, out_kind: np.ndarray, a: int, b: int, kind: np.ndarray, product: bool, count: int, room: int
) -> None:
    """`out = a * b if product else a + b` on `count` elements, and perhaps on as many as `room`."""
    wide, narrow, done = out_kind.itemsize, kind.itemsize, 0
    while done < count and done + LANES <= room:
        _apply_block(out + done * wide, out_kind, a + done * wide, b + done * narrow, kind, product)
        done += LANES
    while done + 4 <= count:
        _apply_four(out + done * wide, out_kind, a + done * wide, b + done * narrow, kind, product)
        done += 4
    for at in range(done, count):
        _apply_one(out + at * wide, out_kind, a + at * wide, b + at * narrow, kind, product)
