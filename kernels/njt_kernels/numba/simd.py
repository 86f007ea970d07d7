"""Vectors of float32 for compiled loops. LLVM's vectoriser never keeps a row of running sums in registers.

Arrays are contiguous and indexed as if flat. They hold float32, or the bits of bfloat16 as uint16.
"""

from collections.abc import Sequence
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils, errors
from numba.extending import intrinsic, models, register_model

# Two registers.
LANES = 32 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16
# The side of the square that `transpose` takes.
SQUARE = 8

_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)


class _Vector(numba.types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


def _vector_of(lanes: Any) -> Any:
    if not isinstance(lanes, numba.types.IntegerLiteral):
        raise errors.RequireLiteralValue("the number of lanes must be a constant")
    return _Vector(lanes.literal_value)


def _indices(lanes: Sequence[int]) -> Any:
    return ir.Constant(ir.VectorType(_INT32, len(lanes)), list(lanes))


def _splat(builder: Any, scalar: Any, lanes: int) -> Any:
    zero = ir.VectorType(scalar.type, lanes)(None)
    return builder.shuffle_vector(
        builder.insert_element(zero, scalar, _INT32(0)), zero, _indices([0] * lanes)
    )


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


class _Memory:
    """Emits accesses to `lanes` elements of an array, or to the first `count` of them."""

    def __init__(self, context: Any, builder: Any, kind: Any, array: Any, lanes: int) -> None:
        self.builder, self.lanes, self.narrow = builder, lanes, kind.dtype == numba.uint16
        self.array = context.make_array(kind)(context, builder, array)
        self.vector = ir.VectorType(context.get_data_type(kind.dtype), lanes)

    def load(self, index: Any, count: Any = None) -> Any:
        if count is None:
            loaded = self.builder.load(self._at(index), align=1)
        else:
            name = f"llvm.masked.load.v{self.lanes}{'i16' if self.narrow else 'f32'}.p0"
            operands = self._at(index), _INT32(1), self._mask(count), self.vector(None)
            loaded = _call(self.builder, name, self.vector, *operands)
        if not self.narrow:
            return loaded
        shift = _indices([16] * self.lanes)
        bits = self.builder.shl(self.builder.zext(loaded, shift.type), shift)
        return self.builder.bitcast(bits, ir.VectorType(_FLOAT, self.lanes))

    def store(self, index: Any, vector: Any, count: Any = None) -> None:
        if count is None:
            self.builder.store(vector, self._at(index), align=1)
        else:
            operands = vector, self._at(index), _INT32(1), self._mask(count)
            _call(self.builder, f"llvm.masked.store.v{self.lanes}f32.p0", ir.VoidType(), *operands)

    def branch_on(self, count: Any) -> Any:
        """Whole vectors, then partial ones: masks are slow on CPUs that lack them."""
        return self.builder.if_else(self.builder.icmp_signed(">=", count, _INT64(self.lanes)), likely=True)

    def _at(self, index: Any) -> Any:
        return self.builder.bitcast(self.builder.gep(self.array.data, [index]), self.vector.as_pointer())

    def _mask(self, count: Any) -> Any:
        counts = _splat(self.builder, self.builder.trunc(count, _INT32), self.lanes)
        return self.builder.icmp_signed("<", _indices(range(self.lanes)), counts)


@intrinsic(prefer_literal=True)
def zeros(typing: Any, lanes: Any) -> Any:
    return _vector_of(lanes)(lanes), lambda *_: ir.VectorType(_FLOAT, lanes.literal_value)(None)


@intrinsic
def add(typing: Any, left: Any, right: Any) -> Any:
    return left(left, left), lambda context, builder, signature, args: builder.fadd(*args)


@intrinsic
def add_scaled(typing: Any, total: Any, scale: Any, vector: Any) -> Any:
    """`total + scale * vector`, for a scalar `scale`."""

    def emit(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
        scales = _splat(builder, args[1], total.lanes)
        return _call(builder, f"llvm.fmuladd.v{total.lanes}f32", scales.type, scales, args[2], args[0])

    return total(total, numba.float32, total), emit


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, index: Any, lanes: Any) -> Any:
    """The elements from `index` on, all of which must exist."""

    def emit(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
        return _Memory(context, builder, array, args[0], lanes.literal_value).load(args[1])

    return _vector_of(lanes)(array, numba.int64, lanes), emit


@intrinsic(prefer_literal=True)
def load_any(typing: Any, array: Any, index: Any, lanes: Any) -> Any:
    """`load`, with zeros for the lanes past the end of the array."""

    def emit(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
        memory = _Memory(context, builder, array, args[0], lanes.literal_value)
        count = builder.sub(memory.array.nitems, args[1])
        result = cgutils.alloca_once(builder, ir.VectorType(_FLOAT, memory.lanes))
        with memory.branch_on(count) as (whole, part):
            with whole:
                builder.store(memory.load(args[1]), result)
            with part:
                builder.store(memory.load(args[1], count), result)
        return builder.load(result)

    return _vector_of(lanes)(array, numba.int64, lanes), emit


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any, count: Any) -> Any:
    """Write the first `count` lanes, or all if there are fewer, to a float32 array."""

    def emit(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> None:
        memory = _Memory(context, builder, array, args[0], vector.lanes)
        with memory.branch_on(args[3]) as (whole, part):
            with whole:
                memory.store(*args[1:3])
            with part:
                memory.store(*args[1:])

    return numba.void(array, numba.int64, vector, numba.int64), emit


@intrinsic
def transpose(typing: Any, source: Any, first: Any, stride: Any, target: Any, place: Any) -> Any:
    """`target[place + j * LANES + i] = source[first + i * stride + j]` for i and j below SQUARE."""

    def emit(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> None:
        reader = _Memory(context, builder, source, args[0], SQUARE)
        writer = _Memory(context, builder, target, args[3], SQUARE)
        rows = [reader.load(builder.add(args[1], builder.mul(args[2], _INT64(i)))) for i in range(SQUARE)]
        zipped = [lane // 2 + lane % 2 * SQUARE for lane in range(2 * SQUARE)]
        halves = _indices(zipped[:SQUARE]), _indices(zipped[SQUARE:])
        for _ in range(SQUARE.bit_length() - 1):
            pairs = zip(rows[: SQUARE // 2], rows[SQUARE // 2 :], strict=True)
            rows = [builder.shuffle_vector(*pair, half) for pair in pairs for half in halves]
        for j, row in enumerate(rows):
            writer.store(builder.add(args[4], _INT64(j * LANES)), row)

    return numba.void(source, numba.int64, numba.int64, target, numba.int64), emit
