"""What the kernels that move rows share.

They cut the packed side into chunks, each a vector of up to 16 bytes within one row, and give every program
equally many. So neither the rows' width nor the segments' lengths idle a lane. A program finds its rows'
segments itself, which spares fresh offsets a launch to build a schedule.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from njt_kernels import elements
from njt_kernels.triton.launch import launch

BLOCK = 512
WARPS = 2
PROBES = 32
VECTOR_BYTES = 16
# Positions within a row, or within a padded sequence, are 32-bit.
LONGEST = 1 << 30
# The options that keep `tl.device_assert`, and add no checks of their own.
ASSERTING: dict[str, Any] = {"debug": True, "sanitize_overflow": False}


def launch_over(kernel: Any, chunks: int, *args: Any) -> None:
    """Run `kernel`, whose last parameter is BLOCK, over `chunks` chunks."""
    if chunks:
        launch(kernel, -(-chunks // BLOCK), *args, BLOCK, num_warps=WARPS, **ASSERTING)


def vector_length(run_length: int, itemsize: int) -> int:
    return math.gcd(run_length, VECTOR_BYTES // itemsize)


def as_rows(values: Tensor) -> tuple[Tensor, int, int]:
    """`values`, copied unless one stride steps along a row; the rows' width; and that stride."""
    layout = elements.row_layout(values, 1)
    if layout is None or layout.runs > 1:
        return values.contiguous(), math.prod(values.shape[1:]), 1
    return values, layout.run_length, layout.element_stride


def strides(vector: int, element_stride: int, *outer: int) -> tuple[Any, ...]:
    """The outer strides and the element stride for `addresses`.

    Where chunks are aligned, strides count vectors and the element stride is None. That shows the compiler
    the alignment, though it may not specialise on strides, which change with the batch.
    """
    if element_stride == 1 and math.gcd(vector, *outer) == vector:
        return *[stride // vector for stride in outer], None
    return *outer, element_stride


@triton.jit
def addresses(
    base: tl.tensor, start: tl.tensor, chunk: tl.tensor, step: tl.tensor, VECTOR: tl.constexpr
) -> tl.tensor:
    """Pointers to chunk `chunk` of the row at `start`, given the element stride `step` from `strides`."""
    lane = tl.arange(0, VECTOR)[None, :] if VECTOR > 1 else 0
    if step is None:
        pointers = base + column(start + chunk, VECTOR) * VECTOR + lane
    else:
        pointers = base + column(start, VECTOR) + (column(chunk, VECTOR) * VECTOR + lane).to(tl.int64) * step
    return pointers


@triton.jit
def column(each: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """A value for each chunk, shaped for its elements. A 2-D tile of width 1 would cost layout changes."""
    return each[:, None] if VECTOR > 1 else each


@triton.jit
def divide(first: tl.tensor, ahead: tl.tensor, divisor: tl.tensor) -> tuple[tl.tensor, ...]:
    """`divmod(first + ahead, divisor)` as (scalar, vector, remainder), with 32-bit division on the lanes."""
    quotient = first // divisor
    rest = ((first - quotient * divisor).to(tl.int32) + ahead).to(tl.uint32)
    more = (rest // tl.cast(divisor, tl.uint32)).to(tl.int32)
    return quotient, more, rest.to(tl.int32) - more * divisor


@triton.jit
def locate(
    offsets: tl.tensor, count: tl.tensor, per_row: tl.tensor, PROBES: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The row, chunk within the row, segment and position of each of this program's chunks.

    Segments are below `count` whatever the offsets hold; positions are not bounded.
    """
    first = tl.program_id(0).to(tl.int64) * BLOCK
    first_row, ahead, chunk = divide(first, tl.arange(0, BLOCK), per_row)
    last_row = (first + BLOCK - 1) // per_row
    low, high, span = count * 0, count * 0, count
    while span > 1:
        span = tl.cdiv(span, PROBES)
        low = _advance(offsets, count, low, span, first_row, PROBES)
        high = _advance(offsets, count, high, span, last_row, PROBES)

    row = first_row + ahead
    segment = low + tl.zeros_like(ahead)
    span = high - low + 1
    while span > 1:
        half = span // 2
        segment += tl.where(tl.load(offsets + segment + half) <= row, half, 0)
        span -= half
    return row, chunk, segment.to(tl.int64), row - tl.load(offsets + segment)


@triton.jit
def _advance(
    offsets: tl.tensor,
    count: tl.tensor,
    segment: tl.tensor,
    step: tl.tensor,
    row: tl.tensor,
    PROBES: tl.constexpr,
) -> tl.tensor:
    """`segment` plus as many steps as still start at or before `row`. The probes load at once."""
    probe = segment + tl.arange(1, PROBES + 1).to(tl.int64) * step
    passed = (probe < count) & (tl.load(offsets + probe, mask=probe < count, other=0) <= row)
    return segment + tl.sum(passed.to(tl.int32)) * step
