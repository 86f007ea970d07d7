"""SIMD vectors for Numba. Its own vectoriser keeps no running sums in registers, and skips short runs.

An address is an integer that counts elements, so a stride adds to it. Elements are float32 unless a `kind`
gives their dtype, and uint16 stands for bfloat16. Nothing checks bounds.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic, overload, register_jitable

from njt_kernels.numba.emitter import INT, INT32, INT64, KIND, LANES, VECTOR, Emitter, Vector, instruction

LOWEST = float(np.finfo(np.float32).min)

_BLOCK = 32
# Zeros that carry an element type into a loop.
KINDS: dict[torch.dtype, np.ndarray] = {
    torch.float32: np.zeros(_BLOCK, np.float32),
    torch.float64: np.zeros(_BLOCK, np.float64),
    torch.int32: np.zeros(_BLOCK, np.int32),
    torch.int64: np.zeros(_BLOCK, np.int64),
    torch.bfloat16: np.zeros(_BLOCK, np.uint16),
}

# 2**x on [-0.5, 0.5] to 1e-7, highest power first.
_EXP2 = (0.0013218672, 0.0096716983, 0.05550893, 0.24022238, 0.69314688, 1.0)
_ROOT_OF_HALF = int(np.float32(math.sqrt(0.5)).view(np.int32))


splat = instruction(VECTOR, numba.float32)(Emitter.splat)
floats = instruction(numba.types.CPointer(numba.float32), INT)(Emitter.pointer)


@instruction(numba.types.CPointer(numba.uint32), INT)
def words(emit: Emitter, address: Any) -> Any:
    return emit.pointer(address, numba.uint32)


@instruction(numba.uint8, INT)
def byte(emit: Emitter, address: Any) -> Any:
    return emit.builder.load(emit.pointer(address, numba.uint8))


@instruction(numba.float32, INT, KIND, lanes=1)
def load_one(emit: Emitter, address: Any, kind: Any) -> Any:
    return emit.builder.extract_element(emit.load(emit.pointer(address, kind), kind), INT32(0))


@instruction(VECTOR, INT)
def load(emit: Emitter, address: Any) -> Any:
    return emit.load(emit.pointer(address))


@instruction(VECTOR, INT, INT, KIND)
def load_some(emit: Emitter, address: Any, count: Any, kind: Any) -> Any:
    return emit.load(emit.pointer(address, kind), kind, count)


@instruction(numba.void, INT, VECTOR)
def store(emit: Emitter, address: Any, value: Any) -> None:
    emit.store(emit.pointer(address), value)


@instruction(numba.void, INT, VECTOR, INT, KIND)
def store_some(emit: Emitter, address: Any, value: Any, count: Any, kind: Any) -> None:
    emit.store(emit.pointer(address, kind), value, kind, count)


@instruction(numba.void, INT, KIND)
def prefetch(emit: Emitter, address: Any, kind: Any) -> None:
    """Start to read a cache line. Any address is safe."""
    pointer = emit.builder.bitcast(emit.pointer(address, kind), ir.IntType(8).as_pointer())
    emit.call("llvm.prefetch.p0", ir.VoidType(), pointer, INT32(0), INT32(3), INT32(1))


@instruction(VECTOR, INT, VECTOR, VECTOR)
def first_of(emit: Emitter, count: Any, a: Any, b: Any) -> Any:
    """The first `count` lanes of a, and the others of b."""
    return emit.builder.select(emit.first_lanes(count), a, b)


@intrinsic(prefer_literal=True)
def swapped(typing: Any, vector: Any, distance: Any) -> Any:
    """With each run of `distance` lanes, a constant power of two, in the place of its neighbour."""

    def generate(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
        order = [(lane ^ distance.literal_value) % LANES for lane in range(LANES)]
        return builder.shuffle_vector(args[0], args[0], Emitter(builder).ints(order))

    return vector(vector, distance), generate


@instruction(VECTOR, VECTOR, VECTOR)
def maximum(emit: Emitter, a: Any, b: Any) -> Any:
    """b where either is NaN."""
    return emit.builder.select(emit.builder.fcmp_ordered(">", a, b), a, b)


def _extreme(order: str) -> Any:
    """Of two vectors, the first in `order`, or NaN where either is."""

    @instruction(VECTOR, VECTOR, VECTOR)
    def choose(emit: Emitter, a: Any, b: Any) -> Any:
        builder = emit.builder
        first = builder.select(builder.fcmp_ordered(order, b, a), b, a)
        return builder.select(builder.fcmp_unordered("uno", b, b), b, first)

    return choose


larger, smaller = _extreme(">"), _extreme("<")


@instruction(VECTOR, VECTOR, INT, INT)
def hide_outside(emit: Emitter, x: Any, first: Any, stop: Any) -> Any:
    """-inf in all lanes but those from `first` up to `stop`."""
    first, stop = (emit.call("llvm.smax.i64", INT64, each, INT64(0)) for each in (first, stop))
    shown = emit.builder.and_(emit.first_lanes(stop), emit.builder.not_(emit.first_lanes(first)))
    return emit.builder.select(shown, x, emit.constant(-math.inf))


@instruction(VECTOR, VECTOR)
def exp(emit: Emitter, x: Any) -> Any:
    """For x below 88. Gives zero where the result would be subnormal."""
    builder = emit.builder
    # Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
    rounder, log2e = emit.constant(1.5 * 2**23 + 127), emit.constant(math.log2(math.e))
    rounded = emit.fma(x, log2e, rounder)
    fraction = emit.fma(x, log2e, builder.fsub(rounder, rounded))
    result = emit.constant(_EXP2[0])
    for coefficient in _EXP2[1:]:
        result = emit.fma(result, fraction, emit.constant(coefficient))
    power = builder.bitcast(builder.shl(builder.bitcast(rounded, emit.ints), emit.integer(23)), emit.floats)
    is_tiny = builder.fcmp_ordered("<", x, emit.constant(-87))
    return builder.select(is_tiny, emit.constant(0), builder.fmul(result, power))


@instruction(VECTOR, VECTOR)
def log(emit: Emitter, x: Any) -> Any:
    """For finite x that is not subnormal. Gives NaN unless it is positive."""
    builder = emit.builder
    # x is 2**power times a number within a factor of sqrt(2) of 1, whose logarithm is 2 * atanh(ratio).
    bits = builder.bitcast(x, emit.ints)
    power = builder.ashr(builder.sub(bits, emit.integer(_ROOT_OF_HALF)), emit.integer(23))
    rest = builder.bitcast(builder.sub(bits, builder.shl(power, emit.integer(23))), emit.floats)
    ratio = builder.fdiv(builder.fsub(rest, emit.constant(1)), builder.fadd(rest, emit.constant(1)))
    series = emit.constant(2 / 9)
    for odd in (7, 5, 3, 1):
        series = emit.fma(series, builder.fmul(ratio, ratio), emit.constant(2 / odd))
    of_rest = builder.fmul(series, ratio)
    result = emit.fma(builder.sitofp(power, emit.floats), emit.constant(math.log(2)), of_rest)
    return builder.select(builder.fcmp_ordered(">", x, emit.constant(0)), result, emit.constant(math.nan))


def _define_operator(function: Any, name: str) -> None:
    @intrinsic
    def combine(typing: Any, a: Any, b: Any) -> Any:
        return a(a, b), lambda context, builder, signature, args: getattr(builder, name)(*args)

    overload(function)(
        lambda a, b: (lambda a, b: combine(a, b)) if isinstance(a, Vector) and a == b else None
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _arithmetic(lanes: int) -> Any:
    @instruction(numba.void, INT, KIND, INT, INT, KIND, numba.boolean, lanes=lanes)
    def step(emit: Emitter, out: Any, out_kind: Any, a: Any, b: Any, kind: Any, product: Any) -> None:
        builder = emit.builder
        out, a, b = (emit.pointer(address, numba.uint8) for address in (out, a, b))
        x, y = emit.load(a, out_kind), emit.load(b, kind)
        is_integer = isinstance(x.type.element, ir.IntType)
        times, plus = (builder.mul, builder.add) if is_integer else (builder.fmul, builder.fadd)
        emit.store(out, builder.select(product, times(x, y), plus(x, y)), out_kind)

    return step


_apply_block, _apply_four, _apply_one = _arithmetic(_BLOCK), _arithmetic(4), _arithmetic(1)


@register_jitable(forceinline=True)
def apply(
    out: int, out_kind: np.ndarray, a: int, b: int, kind: np.ndarray, product: bool, count: int, room: int
) -> None:
    """`out = a * b if product else a + b` on `count` elements, and perhaps on as many as `room`.

    These addresses count bytes, and `a` is of the kind of `out`.
    """
    wide, narrow, done = out_kind.itemsize, kind.itemsize, 0
    out_type, b_type = out_kind.dtype, kind.dtype
    while done < count and done + _BLOCK <= room:
        _apply_block(out + done * wide, out_type, a + done * wide, b + done * narrow, b_type, product)
        done += _BLOCK
    while done + 4 <= count:
        _apply_four(out + done * wide, out_type, a + done * wide, b + done * narrow, b_type, product)
        done += 4
    for at in range(done, count):
        _apply_one(out + at * wide, out_type, a + at * wide, b + at * narrow, b_type, product)
