"""SIMD vectors of float32 for Numba, whose own vectoriser keeps no matrix tile in registers.

An address is an integer that counts floats, so a stride in elements adds to it. Nothing checks bounds.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, overload, register_model

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512f" in _FEATURES else 8

_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_FLOATS, _INTS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT32, LANES)
_LANE_NUMBERS = _INTS(list(range(LANES)))
# 2**x on [-0.5, 0.5] to 1e-7, highest power first.
_EXP2 = (0.0013218672, 0.0096716983, 0.05550893, 0.24022238, 0.69314688, 1.0)


class _Vector(numba.types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(_Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


_VECTOR, _INT, _SCALAR, _NONE = _Vector(), numba.int64, numba.float32, numba.void


def _instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from Numba, without the builder."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            given = zip(cgutils.unpack_tuple(builder, values[0]), signature.args[0], parameters, strict=True)
            value = emit(builder, *(context.cast(builder, *each) for each in given))
            return context.get_dummy_value() if result is _NONE else value

        def typed(typing: Any, *arguments: Any) -> Any:
            return result(numba.types.StarArgTuple.from_types(arguments)), generate

        return intrinsic(typed)

    return define


def _pointer(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(builder.shl(address, _INT64(2)), kind.as_pointer())


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _splat(builder: Any, value: Any) -> Any:
    empty = ir.VectorType(value.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, value, _INT32(0)), empty, _INTS([0] * LANES))


def _constant(value: float) -> Any:
    return _FLOATS([value] * LANES)


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, a, b, c)


def _least(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def _first_lanes(builder: Any, count: Any) -> Any:
    count = _least(
        builder, builder.select(builder.icmp_signed("<", count, _INT64(0)), _INT64(0), count), _INT64(LANES)
    )
    return builder.icmp_signed("<", _LANE_NUMBERS, _splat(builder, builder.trunc(count, _INT32)))


def _load(builder: Any, address: Any) -> Any:
    return builder.load(_pointer(builder, address, _FLOATS), align=4)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, _pointer(builder, address, _FLOATS), align=4)


def _load_some(builder: Any, address: Any, count: Any) -> Any:
    arguments = _pointer(builder, address, _FLOATS), _INT32(4), _first_lanes(builder, count), _constant(0)
    return _call(builder, f"llvm.masked.load.v{LANES}f32.p0", _FLOATS, *arguments)


def _step(builder: Any, address: Any, count: Any, stride: Any) -> Any:
    return builder.add(address, builder.mul(_INT64(count) if isinstance(count, int) else count, stride))


splat = _instruction(_VECTOR, _SCALAR)(_splat)
load = _instruction(_VECTOR, _INT)(_load)
store = _instruction(_NONE, _INT, _VECTOR)(_store)
load_some = _instruction(_VECTOR, _INT, _INT)(_load_some)


@_instruction(_NONE, _INT, _VECTOR, _INT)
def store_some(builder: Any, address: Any, value: Any, count: Any) -> None:
    arguments = value, _pointer(builder, address, _FLOATS), _INT32(4), _first_lanes(builder, count)
    _call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *arguments)


@_instruction(numba.types.CPointer(numba.float32), _INT)
def floats(builder: Any, address: Any) -> Any:
    return _pointer(builder, address, _FLOAT)


@_instruction(numba.types.CPointer(numba.uint32), _INT)
def words(builder: Any, address: Any) -> Any:
    return _pointer(builder, address, _INT32)


@_instruction(numba.uint8, _INT)
def byte(builder: Any, byte_address: Any) -> Any:
    return builder.load(builder.inttoptr(byte_address, ir.IntType(8).as_pointer()))


@_instruction(_VECTOR, _VECTOR, _VECTOR)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@_instruction(_VECTOR, _VECTOR, _INT, _INT)
def hide_outside(builder: Any, x: Any, first: Any, stop: Any) -> Any:
    """-inf in all lanes but those from `first` up to `stop`."""
    shown = builder.and_(_first_lanes(builder, stop), builder.not_(_first_lanes(builder, first)))
    return builder.select(shown, x, _constant(-math.inf))


@_instruction(_VECTOR, _VECTOR)
def exp(builder: Any, x: Any) -> Any:
    """For x below 88. Gives zero where the result would be subnormal."""
    # Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
    rounder, log2e = _constant(1.5 * 2**23 + 127), _constant(math.log2(math.e))
    rounded = _fma(builder, x, log2e, rounder)
    fraction = _fma(builder, x, log2e, builder.fsub(rounder, rounded))
    result = _constant(_EXP2[0])
    for coefficient in _EXP2[1:]:
        result = _fma(builder, result, fraction, _constant(coefficient))
    power = builder.bitcast(builder.shl(builder.bitcast(rounded, _INTS), _INTS([23] * LANES)), _FLOATS)
    return builder.select(
        builder.fcmp_ordered("<", x, _constant(-87)), _constant(0), builder.fmul(result, power)
    )


@_instruction(_NONE, *[_INT] * 6, _SCALAR)
def transpose_square(
    builder: Any, to: Any, to_stride: Any, source: Any, stride: Any, rows: Any, columns: Any, factor: Any
) -> None:
    """Write `LANES` columns, times `factor`, as rows. Missing rows repeat the last; missing columns are 0."""
    last = builder.sub(rows, _INT64(1))
    lines = [
        _load_some(builder, _step(builder, source, _least(builder, _INT64(row), last), stride), columns)
        for row in range(LANES)
    ]
    half = LANES // 2
    zips = [_INTS([start + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for start in (0, half)]
    for _ in range(half.bit_length()):
        lines = [
            builder.shuffle_vector(lines[row], lines[row + half], order)
            for row in range(half)
            for order in zips
        ]
    for row, line in enumerate(lines):
        _store(builder, _step(builder, to, row, to_stride), builder.fmul(line, _splat(builder, factor)))


def product_strip(height: int, vectors: int) -> Any:
    """`c = a @ b`, or `+=`, where b and c are `vectors` wide. It takes `height` rows at once."""

    @_instruction(_NONE, *[_INT] * 9, numba.boolean)
    def strip(
        builder: Any,
        c: Any,
        c_row: Any,
        a: Any,
        a_row: Any,
        a_column: Any,
        b: Any,
        b_row: Any,
        rows: Any,
        depth: Any,
        add: Any,
    ) -> None:
        sums = [[cgutils.alloca_once(builder, _FLOATS) for _ in range(vectors)] for _ in range(height)]
        with cgutils.for_range_slice(builder, _INT64(0), rows, _INT64(height)) as (top, _):
            # Rows beyond the last repeat it, and store the same sums again.
            last = builder.sub(rows, _INT64(1))
            numbers = [_least(builder, builder.add(top, _INT64(row)), last) for row in range(height)]
            starts = [_step(builder, a, row, a_row) for row in numbers]
            cells = [
                (total, _step(builder, _step(builder, c, row, c_row), column, _INT64(LANES)))
                for row, line in zip(numbers, sums, strict=True)
                for column, total in enumerate(line)
            ]
            for total, _ in cells:
                builder.store(_constant(0), total)
            with cgutils.for_range(builder, depth) as inner:
                _add_outer_product(
                    builder,
                    sums,
                    starts,
                    builder.mul(inner.index, a_column),
                    _step(builder, b, inner.index, b_row),
                )
            with builder.if_then(add):
                for total, address in cells:
                    builder.store(builder.fadd(builder.load(total), _load(builder, address)), total)
            for total, address in cells:
                _store(builder, address, builder.load(total))

    return strip


def _add_outer_product(builder: Any, sums: list[list[Any]], starts: list[Any], offset: Any, b: Any) -> None:
    def element(address: Any, index: Any, kind: Any) -> Any:
        return builder.load(builder.gep(_pointer(builder, address, kind), [index]), align=4)

    right = [element(b, _INT64(column), _FLOATS) for column in range(len(sums[0]))]
    for start, line in zip(starts, sums, strict=True):
        left = _splat(builder, element(start, offset, _FLOAT))
        for vector, total in zip(right, line, strict=True):
            builder.store(_fma(builder, left, vector, builder.load(total)), total)


def _define_operator(function: Any, name: str) -> None:
    apply = _instruction(_VECTOR, _VECTOR, _VECTOR)(lambda builder, a, b: getattr(builder, name)(a, b))
    overload(function)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _VECTOR else None)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
