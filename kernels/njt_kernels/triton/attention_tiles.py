"""The steps that the three passes of attention share.

`C` is the launch's `Config`. An operand is `(pointer, row stride, head stride)`.
"""

import triton
import triton.language as tl

from njt_kernels import attention_terms
from njt_kernels.triton.attention_spans import FIELDS, FIRST, OTHER_START, OWN_START, SEQUENCE, STOP

LOG2E = tl.constexpr(1.4426950408889634)
_MIX_0, _MIX_1 = map(tl.constexpr, attention_terms.MIX)


@triton.jit
def field(spans: tl.tensor, row: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(spans + row.to(tl.int64) * FIELDS + FIELD)


@triton.jit
def open_tile(spans: tl.tensor, begin: tl.tensor, end: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The tile's rows with the runs that they meet, and the run that covers all of those."""
    row = begin + tl.arange(0, C.OWN)
    known = tl.minimum(row, end - 1)
    first = field(spans, known, FIRST)
    count = tl.where(row < end, field(spans, known, STOP) - first, 0)
    return (known, first, count), field(spans, begin, FIRST), field(spans, end - 1, STOP)


@triton.jit
def _block(
    operand: tl.tuple,
    head: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    values, row_stride, head_stride = operand
    row, column = tl.arange(0, ROWS), tl.arange(0, padded(WIDTH))
    inside = (row < end - begin)[:, None]
    if padded(WIDTH) != WIDTH:
        inside &= (column < WIDTH)[None, :]
    corner = values + head * head_stride + tl.cast(begin, tl.int64) * row_stride
    return corner + (row[:, None] * row_stride + column[None, :]), inside


@triton.constexpr_function
def padded(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def load(
    operand: tl.tuple,
    head: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    pointers, inside = _block(operand, head, begin, end, ROWS, WIDTH)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store(
    values: tl.tensor,
    block: tl.tensor,
    head: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    pointers, inside = _block((values, HEADS * WIDTH, WIDTH), head, begin, end, block.shape[0], WIDTH)
    tl.store(pointers, block.to(values.dtype.element_ty), inside)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, total, input_precision=C.PRECISION)


@triton.jit
def visible(own: tl.tuple, start: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Which of the other side's rows from `start` each own row meets."""
    _, first, count = own
    distance = (start - first)[:, None] + tl.arange(0, C.OTHER)[None, :]
    return distance.to(tl.uint32) < count.to(tl.uint32)[:, None]


@triton.jit
def _plain(stride: tl.tensor) -> tl.tensor:
    """Undoes the launcher's `_disguised`."""
    return (stride.to(tl.int64) >> 1) - 1


@triton.jit
def locate_bias(
    bias: tl.tuple, spans: tl.tensor, own: tl.tuple, head: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """Pointers for each own row, and the stride that a row number of the other side multiplies."""
    if not C.BIAS:
        return 0, 0
    else:
        values, by_sequence, by_own_start, by_other_start, by_head, by_own, by_other = bias
        row = own[0]
        own_start, other_start = field(spans, row, OWN_START), field(spans, row, OTHER_START)
        offset = field(spans, row, SEQUENCE) * _plain(by_sequence) + head * _plain(by_head)
        offset += own_start * _plain(by_own_start) + (row - own_start) * _plain(by_own)
        offset += other_start * (_plain(by_other_start) - _plain(by_other))
        return values + offset, _plain(by_other)


@triton.jit
def bias_pointers(located: tl.tuple, start: tl.tensor, C: tl.constexpr) -> tl.tensor:
    rows, by_other = located
    return rows[:, None] + ((start + tl.arange(0, C.OTHER)) * by_other)[None, :]


@triton.jit
def _load_bias(
    bias: tl.tuple,
    located: tl.tuple,
    head: tl.tensor,
    own: tl.tuple,
    shown: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    if C.BIAS_PER_KEY:
        values, _, _, _, by_head, by_own, by_other = bias
        values += head * _plain(by_head)
        if C.OWNS_KEYS:
            return tl.load(values + own[0] * _plain(by_own))[:, None]
        else:
            key = start + tl.arange(0, C.OTHER)
            return tl.load(values + key * _plain(by_other), key < stop, 0)[None, :]
    elif C.OWNS_KEYS:
        # Neighbouring threads take the last dim, and keys are usually neighbours in memory.
        return tl.trans(tl.load(tl.trans(bias_pointers(located, start, C)), tl.trans(shown), 0))
    else:
        return tl.load(bias_pointers(located, start, C), shown, 0)


@triton.jit
def scores(
    a: tl.tensor,
    b: tl.tensor,
    scale: tl.tensor,
    bias: tl.tuple,
    located: tl.tuple,
    head: tl.tensor,
    own: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """The tile's scores in the units of `exp`, -inf where hidden, and where the window shows them."""
    shown = visible(own, start, C)
    result = dot(a, tl.trans(b), None, C) * to_units(scale, C)
    if C.BIAS:
        values = _load_bias(bias, located, head, own, shown, start, stop, C)
        if C.FLOAT_BIAS:
            result += values.to(tl.float32)
        else:
            shown &= values != 0
    return tl.where(shown, result, -float("inf")), shown


@triton.jit
def to_units(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Scores are powers of 2, except beside a floating bias, where `finfo.min` would overflow."""
    return x if C.FLOAT_BIAS else x * LOG2E


@triton.jit
def exp(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.exp2(x * LOG2E if C.FLOAT_BIAS else x)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32)
    x = (x ^ (x >> 16)) * _MIX_0
    x = (x ^ (x >> 13)) * _MIX_1
    return x ^ (x >> 16)


@triton.jit
def dropout_factors(
    dropout: tl.tuple, head: tl.tensor, own: tl.tuple, start: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """What dropout multiplies the tile's weights by."""
    query, key = own[0][:, None], start + tl.arange(0, C.OTHER)[None, :]
    if C.OWNS_KEYS:
        query, key = key, query
    seed_pointer, threshold, boost = dropout
    seed = tl.load(seed_pointer)
    draws = _mix(_mix(_mix(query ^ seed) + head) ^ _mix(key + (seed >> 32))) >> 8
    return tl.where(draws >= _plain(threshold).to(tl.uint32), boost, 0.0)
