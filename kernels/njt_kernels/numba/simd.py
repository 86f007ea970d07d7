"""SIMD vectors for Numba. Its own vectoriser keeps no running sums in registers, and skips short runs.

An address is an integer that counts elements, so a stride adds to it. Elements are float32 unless a `kind`
gives their dtype, and uint16 stands for bfloat16. Nothing checks bounds.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, overload, register_jitable, register_model

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# The floats in one register.
LANES = 16 if "+avx512f" in _FEATURES else 8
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

INT64, _INT32, _FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
# 2**x on [-0.5, 0.5] to 1e-7, highest power first.
_EXP2 = (0.0013218672, 0.0096716983, 0.05550893, 0.24022238, 0.69314688, 1.0)
_ROOT_OF_HALF = int(np.float32(math.sqrt(0.5)).view(np.int32))


class _Vector(numba.types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


_VECTOR, INT = _Vector(LANES), numba.int64
# A parameter that takes a NumPy dtype, and hands it on as a Numba type.
KIND = object()


def _element(dtype: Any) -> Any:
    return {numba.float32: _FLOAT, numba.float64: ir.DoubleType()}.get(dtype) or ir.IntType(dtype.bitwidth)


class Emitter:
    """Writes the LLVM instructions for vectors of one length."""

    def __init__(self, builder: Any, lanes: int = LANES) -> None:
        self.builder, self.lanes = builder, lanes
        self.floats, self.ints = ir.VectorType(_FLOAT, lanes), ir.VectorType(_INT32, lanes)

    def constant(self, value: float) -> Any:
        return self.floats([value] * self.lanes)

    def integer(self, value: int) -> Any:
        return self.ints([value] * self.lanes)

    def splat(self, scalar: Any) -> Any:
        empty = ir.VectorType(scalar.type, self.lanes)(ir.Undefined)
        first = self.builder.insert_element(empty, scalar, _INT32(0))
        return self.builder.shuffle_vector(first, empty, self.integer(0))

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self.call(f"llvm.fmuladd.v{self.lanes}f32", self.floats, a, b, c)

    def least(self, a: Any, b: Any) -> Any:
        return self.call("llvm.smin.i64", INT64, a, b)

    def first_lanes(self, count: Any) -> Any:
        """For a count of at least -2**31."""
        counts = self.splat(self.builder.trunc(self.least(count, INT64(self.lanes)), _INT32))
        return self.builder.icmp_signed("<", self.ints(list(range(self.lanes))), counts)

    def pointer(self, address: Any, dtype: Any = numba.float32) -> Any:
        byte_address = self.builder.mul(address, INT64(dtype.bitwidth // 8))
        return self.builder.inttoptr(byte_address, _element(dtype).as_pointer())

    def load(self, pointer: Any, dtype: Any = numba.float32, count: Any = None) -> Any:
        """A vector, with zeros after the first `count` lanes. bfloat16 becomes float32."""
        builder, vector = self.builder, ir.VectorType(_element(dtype), self.lanes)
        pointer = builder.bitcast(pointer, vector.as_pointer())
        slot = cgutils.alloca_once(builder, vector)

        def masked(mask: Any) -> None:
            operands = pointer, _INT32(1), mask, vector(None)
            builder.store(self.call(self._masked("load", vector), vector, *operands), slot)

        self._access(count, lambda: builder.store(builder.load(pointer, align=1), slot), masked)
        found = builder.load(slot)
        return self._widen(found) if dtype == numba.uint16 else found

    def store(self, pointer: Any, value: Any, dtype: Any = numba.float32, count: Any = None) -> None:
        """Write a vector, or its first `count` lanes."""
        value = self._narrow(value) if dtype == numba.uint16 else value
        pointer = self.builder.bitcast(pointer, value.type.as_pointer())

        def masked(mask: Any) -> None:
            self.call(self._masked("store", value.type), ir.VoidType(), value, pointer, _INT32(1), mask)

        self._access(count, lambda: self.builder.store(value, pointer, align=1), masked)

    def _access(self, count: Any, whole: Callable[[], None], masked: Callable[[Any], None]) -> None:
        """Whole vectors skip the mask, which is slow before AVX-512, and on AMD when the cache misses."""
        if count is None:
            whole()
            return
        is_whole = self.builder.icmp_signed(">=", count, INT64(self.lanes))
        with self.builder.if_else(is_whole, likely=True) as (then, otherwise):
            with then:
                whole()
            with otherwise:
                masked(self.first_lanes(count))

    def _masked(self, access: str, vector: Any) -> str:
        return f"llvm.masked.{access}.v{self.lanes}{vector.element.intrinsic_name}.p0"

    def _widen(self, halves: Any) -> Any:
        bits = self.builder.shl(self.builder.zext(halves, self.ints), self.integer(16))
        return self.builder.bitcast(bits, self.floats)

    def _narrow(self, value: Any) -> Any:
        """To bfloat16, rounding ties to even."""
        builder = self.builder
        bits = builder.bitcast(value, self.ints)
        odd = builder.and_(builder.lshr(bits, self.integer(16)), self.integer(1))
        rounded = builder.lshr(builder.add(builder.add(bits, odd), self.integer(0x7FFF)), self.integer(16))
        rounded = builder.select(builder.fcmp_unordered("uno", value, value), self.integer(0x7FC0), rounded)
        return builder.trunc(rounded, ir.VectorType(ir.IntType(16), self.lanes))

    def call(self, name: str, result: Any, *values: Any) -> Any:
        signature = ir.FunctionType(result, [value.type for value in values])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), values)


def instruction(result: Any, *parameters: Any, lanes: int = LANES) -> Callable[[Callable[..., Any]], Any]:
    """Make `function(emitter, *values)` callable from Numba, without the emitter."""

    def define(function: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            given = zip(cgutils.unpack_tuple(builder, values[0]), signature.args[0], parameters, strict=True)
            operands = [
                found.dtype if wanted is KIND else context.cast(builder, value, found, wanted)
                for value, found, wanted in given
            ]
            value = function(Emitter(builder, lanes), *operands)
            return context.get_dummy_value() if result is numba.void else value

        def typed(typing: Any, *arguments: Any) -> Any:
            return result(numba.types.StarArgTuple.from_types(arguments)), generate

        return intrinsic(typed)

    return define


splat = instruction(_VECTOR, numba.float32)(Emitter.splat)
floats = instruction(numba.types.CPointer(numba.float32), INT)(Emitter.pointer)


@instruction(numba.types.CPointer(numba.uint32), INT)
def words(emit: Emitter, address: Any) -> Any:
    return emit.pointer(address, numba.uint32)


@instruction(numba.uint8, INT)
def byte(emit: Emitter, address: Any) -> Any:
    return emit.builder.load(emit.pointer(address, numba.uint8))


@instruction(numba.float32, INT, KIND, lanes=1)
def load_one(emit: Emitter, address: Any, kind: Any) -> Any:
    return emit.builder.extract_element(emit.load(emit.pointer(address, kind), kind), _INT32(0))


@instruction(_VECTOR, INT)
def load(emit: Emitter, address: Any) -> Any:
    return emit.load(emit.pointer(address))


@instruction(_VECTOR, INT, INT, KIND)
def load_some(emit: Emitter, address: Any, count: Any, kind: Any) -> Any:
    return emit.load(emit.pointer(address, kind), kind, count)


@instruction(numba.void, INT, _VECTOR)
def store(emit: Emitter, address: Any, value: Any) -> None:
    emit.store(emit.pointer(address), value)


@instruction(numba.void, INT, _VECTOR, INT, KIND)
def store_some(emit: Emitter, address: Any, value: Any, count: Any, kind: Any) -> None:
    emit.store(emit.pointer(address, kind), value, kind, count)


@instruction(numba.void, INT, KIND)
def prefetch(emit: Emitter, address: Any, kind: Any) -> None:
    """Start to read a cache line. Any address is safe."""
    pointer = emit.builder.bitcast(emit.pointer(address, kind), ir.IntType(8).as_pointer())
    emit.call("llvm.prefetch.p0", ir.VoidType(), pointer, _INT32(0), _INT32(3), _INT32(1))


@instruction(_VECTOR, INT, _VECTOR, _VECTOR)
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


@instruction(_VECTOR, _VECTOR, _VECTOR)
def maximum(emit: Emitter, a: Any, b: Any) -> Any:
    """b where either is NaN."""
    return emit.builder.select(emit.builder.fcmp_ordered(">", a, b), a, b)


def _extreme(order: str) -> Any:
    """Of two vectors, the first in `order`, or NaN where either is."""

    @instruction(_VECTOR, _VECTOR, _VECTOR)
    def choose(emit: Emitter, a: Any, b: Any) -> Any:
        builder = emit.builder
        first = builder.select(builder.fcmp_ordered(order, b, a), b, a)
        return builder.select(builder.fcmp_unordered("uno", b, b), b, first)

    return choose


larger, smaller = _extreme(">"), _extreme("<")


@instruction(_VECTOR, _VECTOR, INT, INT)
def hide_outside(emit: Emitter, x: Any, first: Any, stop: Any) -> Any:
    """-inf in all lanes but those from `first` up to `stop`."""
    first, stop = (emit.call("llvm.smax.i64", INT64, each, INT64(0)) for each in (first, stop))
    shown = emit.builder.and_(emit.first_lanes(stop), emit.builder.not_(emit.first_lanes(first)))
    return emit.builder.select(shown, x, emit.constant(-math.inf))


@instruction(_VECTOR, _VECTOR)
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


@instruction(_VECTOR, _VECTOR)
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
        lambda a, b: (lambda a, b: combine(a, b)) if isinstance(a, _Vector) and a == b else None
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
