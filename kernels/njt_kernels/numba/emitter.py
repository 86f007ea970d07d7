"""Writes LLVM's vector instructions, and makes them callable from Numba."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, register_model

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# The floats in one register.
LANES = 16 if "+avx512f" in _FEATURES else 8

INT64, INT32, _FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()


class Vector(numba.types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


VECTOR, INT = Vector(LANES), numba.int64
# A parameter that takes a NumPy dtype, and hands it on as a Numba type.
KIND = object()


def _element(dtype: Any) -> Any:
    return {numba.float32: _FLOAT, numba.float64: ir.DoubleType()}.get(dtype) or ir.IntType(dtype.bitwidth)


def pointer_to(builder: Any, element: Any, address: Any) -> Any:
    """The one way to turn an address in bytes into a pointer.

    LLVM's code generator may make one term of the address the pointer, and the others an offset. Numba
    optimises that code again in each caller, and would drop the paths on which the term is zero.
    """
    # llvmlite's own `add` does not know this attribute.
    set.add(builder.function.attributes, "null_pointer_is_valid")
    return builder.inttoptr(address, element.as_pointer())


class Emitter:
    """Writes the LLVM instructions for vectors of one length."""

    def __init__(self, builder: Any, lanes: int = LANES) -> None:
        self.builder, self.lanes = builder, lanes
        self.floats, self.ints = ir.VectorType(_FLOAT, lanes), ir.VectorType(INT32, lanes)

    def constant(self, value: float) -> Any:
        return self.floats([value] * self.lanes)

    def integer(self, value: int) -> Any:
        return self.ints([value] * self.lanes)

    def splat(self, scalar: Any) -> Any:
        empty = ir.VectorType(scalar.type, self.lanes)(ir.Undefined)
        first = self.builder.insert_element(empty, scalar, INT32(0))
        return self.builder.shuffle_vector(first, empty, self.integer(0))

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self.call(f"llvm.fmuladd.v{self.lanes}f32", self.floats, a, b, c)

    def least(self, a: Any, b: Any) -> Any:
        return self.call("llvm.smin.i64", INT64, a, b)

    def first_lanes(self, count: Any) -> Any:
        """For a count of at least -2**31."""
        counts = self.splat(self.builder.trunc(self.least(count, INT64(self.lanes)), INT32))
        return self.builder.icmp_signed("<", self.ints(list(range(self.lanes))), counts)

    def pointer(self, address: Any, dtype: Any = numba.float32) -> Any:
        byte_address = self.builder.mul(address, INT64(dtype.bitwidth // 8))
        return pointer_to(self.builder, _element(dtype), byte_address)

    def load(self, pointer: Any, dtype: Any = numba.float32, count: Any = None) -> Any:
        """A vector, with zeros after the first `count` lanes. bfloat16 becomes float32."""
        builder, vector = self.builder, ir.VectorType(_element(dtype), self.lanes)
        pointer = builder.bitcast(pointer, vector.as_pointer())
        slot = cgutils.alloca_once(builder, vector)

        def masked(mask: Any) -> None:
            operands = pointer, INT32(1), mask, vector(None)
            builder.store(self.call(self._masked("load", vector), vector, *operands), slot)

        self._access(count, lambda: builder.store(builder.load(pointer, align=1), slot), masked)
        found = builder.load(slot)
        return self._widen(found) if dtype == numba.uint16 else found

    def store(self, pointer: Any, value: Any, dtype: Any = numba.float32, count: Any = None) -> None:
        """Write a vector, or its first `count` lanes."""
        value = self._narrow(value) if dtype == numba.uint16 else value
        pointer = self.builder.bitcast(pointer, value.type.as_pointer())

        def masked(mask: Any) -> None:
            self.call(self._masked("store", value.type), ir.VoidType(), value, pointer, INT32(1), mask)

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
