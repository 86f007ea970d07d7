"""Flash attention on one head of one sequence at a time.

A tile of scores has a row for each key and a lane for each query, so softmax needs no sum across lanes.
"""

import math
from typing import NamedTuple

import numpy as np

from njt_kernels.attention_terms import MIX, BiasSteps
from njt_kernels.numba.emitter import LANES
from njt_kernels.numba.matrices import SLACK, Matrix, fill, gather, product, transpose, write_row
from njt_kernels.numba.routines import aligned, routine, whole_vectors
from njt_kernels.numba.runtime import loop
from njt_kernels.numba.simd import (
    LOWEST,
    byte,
    exp,
    floats,
    hide_outside,
    load,
    load_some,
    maximum,
    splat,
    store,
    words,
)

QUERIES = 64
NO_BIAS, BOOLEAN_BIAS, FLOAT_BIAS = range(3)

# The address of a tensor, and its strides along rows and heads.
Operand = tuple[int, int, int]


class Job(NamedTuple):
    heads: int
    group: int
    width: int
    v_width: int
    q_rows: int
    keys_in_tile: int
    scale: float
    left: int
    right: int
    align_end: bool
    bias_kind: int
    bias: int
    bias_steps: BiasSteps
    d_bias: int
    d_bias_steps: BiasSteps
    seed: int
    threshold: int
    boost: float
    logsumexp: int
    q: Operand
    k: Operand
    v: Operand
    out: Operand


class Place(NamedTuple):
    """One head of one sequence."""

    sequence: int
    head: int
    q_start: int
    q_length: int
    k_start: int
    k_length: int
    shift: int


@routine
def _place(job: Job, plan: np.ndarray, sequence: int, head: int) -> Place:
    q_start, k_start = plan[0, sequence], plan[1, sequence]
    q_length, k_length = plan[0, sequence + 1] - q_start, plan[1, sequence + 1] - k_start
    return Place(sequence, head, q_start, q_length, k_start, k_length, (k_length - q_length) * job.align_end)


@routine
def _share(plan: np.ndarray, sequence: int, tasks: int, begin: int, end: int) -> range:
    """Which of a sequence's equal tasks start between these costs."""
    start, stop = plan[2, sequence], plan[2, sequence + 1]
    each = max((stop - start) // max(tasks, 1), 1)
    return range(max(-((start - begin) // each), 0), min(-((start - end) // each), tasks))


@routine
def _sequences(plan: np.ndarray, begin: int, end: int) -> range:
    return range(_count_below(plan, begin + 1) - 1, _count_below(plan, end))


@routine
def _count_below(plan: np.ndarray, cost: int) -> int:
    low, high = 0, plan.shape[1]
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if plan[2, middle] < cost else (low, middle)
    return low


@routine
def _matrix(operand: Operand, row: int, head: int) -> Matrix:
    return operand[0] + row * operand[1] + head * operand[2], operand[1]


@routine
def _stride(columns: int) -> int:
    """Rows a multiple of 512 bytes apart would crowd into a few sets of the cache, so these skip a line."""
    return whole_vectors(columns) + (16 if whole_vectors(columns) % 128 == 0 else 0)


@routine
def _carve(free: int, rows: int, columns: int) -> tuple[Matrix, int]:
    """A matrix at the first free address of the scratch buffer, and the next free address."""
    stride = _stride(columns)
    return (free, stride), free + (rows + SLACK) * stride


@routine
def _scratch_size(job: Job, longest: int) -> int:
    """Enough for what either pass carves."""
    widths = _stride(job.width) + _stride(job.v_width)
    return (3 * QUERIES + job.keys_in_tile + 5 * SLACK) * (widths + 3 * QUERIES) + longest * widths


@routine
def _keys_seen(job: Job, at: Place, top: int, count: int) -> tuple[int, int]:
    return max(top + at.shift - job.left, 0), min(top + count + at.shift + job.right, at.k_length)


@routine
def _score(
    tile: int, queries: Matrix, job: Job, at: Place, top: int, count: int, start: int, keys: int
) -> None:
    """Scores of `count` queries from `top` and `keys` keys from `start`, -inf where hidden."""
    k = _matrix(job.k, at.k_start + start, at.head // job.group)
    product((tile, QUERIES), k, 1, queries, keys, job.width, whole_vectors(count), False)
    if job.bias_kind != NO_BIAS:
        _add_bias(tile, job, at, top, count, start, keys)
    diagonal = start - top - at.shift
    if diagonal + keys - 1 > job.right or diagonal + job.left < count - 1:
        for lane in range(0, count, LANES):
            for key in range(keys):
                cell, centre = tile + key * QUERIES + lane, diagonal + key - lane
                store(cell, hide_outside(load(cell), centre - job.right, centre + job.left + 1))


@routine
def _bias_offset(steps: BiasSteps, at: Place, query: int, key: int) -> int:
    rows = at.q_start * steps.first_query_row + at.k_start * steps.first_key_row
    return rows + at.sequence * steps.sequence + at.head * steps.head + query * steps.query + key * steps.key


@routine
def _add_bias_gradient(d_tile: int, job: Job, at: Place, top: int, count: int, start: int, keys: int) -> None:
    for query in range(count):
        row = floats(job.d_bias + _bias_offset(job.d_bias_steps, at, top + query, start))
        for key in range(keys):
            row[key * job.d_bias_steps.key] += floats(d_tile)[key * QUERIES + query]


@routine
def _add_bias(tile: int, job: Job, at: Place, top: int, count: int, start: int, keys: int) -> None:
    steps = job.bias_steps
    corner = job.bias + _bias_offset(steps, at, top, start)
    for key in range(keys):
        row, source = tile + key * QUERIES, corner + key * steps.key
        if steps.query == 0:
            value = splat(_bias_at(source, job.bias_kind))
            for cell in range(row, row + count, LANES):
                store(cell, load(cell) + value)
        else:
            for query in range(count):
                floats(row)[query] += _bias_at(source + query * steps.query, job.bias_kind)


@routine
def _bias_at(address: int, kind: int) -> np.float32:
    return floats(address)[0] if kind == FLOAT_BIAS else np.float32(0 if byte(address) else -math.inf)


@routine
def _mix(number: int) -> np.uint32:
    x = np.uint32(number)
    x = np.uint32(np.uint32(x ^ (x >> np.uint32(16))) * np.uint32(MIX[0]))
    x = np.uint32(np.uint32(x ^ (x >> np.uint32(13))) * np.uint32(MIX[1]))
    return np.uint32(x ^ (x >> np.uint32(16)))


@routine
def _draw_dropout(tile: int, job: Job, at: Place, top: int, count: int, start: int, keys: int) -> None:
    """Fill a tile with what dropout multiplies the weights by."""
    lanes = whole_vectors(count)
    hashes, threshold, boost = words(tile + keys * QUERIES), np.uint32(job.threshold), np.float32(job.boost)
    for query in range(lanes):
        hashes[query] = _mix(_mix((at.q_start + top + query) ^ job.seed) + at.head)
    for key in range(keys):
        column, row = _mix(at.k_start + start + key + (job.seed >> 32)), floats(tile + key * QUERIES)
        for query in range(lanes):
            row[query] = (
                boost
                if np.uint32(_mix(hashes[query] ^ column) >> np.uint32(8)) >= threshold
                else np.float32(0)
            )


@routine
def _multiply(tile: int, factors: int, count: int, keys: int) -> None:
    for key in range(keys):
        for cell in range(key * QUERIES, key * QUERIES + count, LANES):
            store(tile + cell, load(tile + cell) * load(factors + cell))


@routine
def _exponentiate(tile: int, peaks: int, totals: int, decays: int, count: int, keys: int) -> None:
    """One step of the running softmax: scores become weights, and earlier ones must shrink by `decays`."""
    for lane in range(0, count, LANES):
        cells = range(tile + lane, tile + lane + keys * QUERIES, QUERIES)
        peak = load(peaks + lane)
        for cell in cells:
            peak = maximum(load(cell), peak)
        total = splat(0.0)
        for cell in cells:
            weight = exp(load(cell) - peak)
            store(cell, weight)
            total = total + weight
        decay = exp(load(peaks + lane) - peak)
        store(decays + lane, decay)
        store(peaks + lane, peak)
        store(totals + lane, load(totals + lane) * decay + total)


@routine
def _forward_queries(free: int, job: Job, at: Place, top: int) -> None:
    count, row = min(QUERIES, at.q_length - top), at.q_start + top
    peaks, totals, decays = free, free + QUERIES, free + 2 * QUERIES
    queries, free = _carve(free + 3 * QUERIES, job.width, QUERIES)
    result, free = _carve(free, QUERIES, job.v_width)
    values, free = _carve(free, job.keys_in_tile, job.v_width)
    (tile, _), factors = _carve(free, job.keys_in_tile, QUERIES)
    transpose(queries, _matrix(job.q, row, at.head), count, job.width, job.scale)
    fill(peaks, count, LOWEST)
    fill(totals, count, 0.0)
    first, stop = _keys_seen(job, at, top, count)
    if first >= stop:
        fill(result[0], count * result[1], 0.0)
    for start in range(first, stop, job.keys_in_tile):
        keys = min(job.keys_in_tile, stop - start)
        gather(values, _matrix(job.v, at.k_start + start, at.head // job.group), keys, job.v_width)
        _score(tile, queries, job, at, top, count, start, keys)
        _exponentiate(tile, peaks, totals, decays, count, keys)
        if job.boost != 1:
            _draw_dropout(factors, job, at, top, count, start, keys)
            _multiply(tile, factors, count, keys)
        for query in range(count if start > first else 0):
            line = result[0] + query * result[1]
            write_row(line, line, job.v_width, floats(decays)[query])
        product(result, (tile, 1), QUERIES, values, count, keys, whole_vectors(job.v_width), start > first)
    out, logsumexp = _matrix(job.out, row, at.head), floats(job.logsumexp + at.head * job.q_rows + row)
    for query in range(count):
        total = floats(totals)[query]
        write_row(
            out[0] + query * out[1],
            result[0] + query * result[1],
            job.v_width,
            np.float32(1) / total if total else np.float32(0),
        )
        logsumexp[query] = floats(peaks)[query] + np.log(total) if total else np.float32(0)


@loop
def forward(begin: int, end: int, plan: np.ndarray, job: Job) -> None:
    scratch = np.empty(_scratch_size(job, 0), np.float32)
    for sequence in _sequences(plan, begin, end):
        tiles = -((plan[0, sequence] - plan[0, sequence + 1]) // QUERIES)
        for task in _share(plan, sequence, tiles * job.heads, begin, end):
            at = _place(job, plan, sequence, task // tiles)
            _forward_queries(aligned(scratch), job, at, task % tiles * QUERIES)


@routine
def _differentiate(tile: int, d_tile: int, logsumexp: int, deltas: int, count: int, keys: int) -> None:
    """Scores become weights, and the weights' gradients those of the scores."""
    for lane in range(0, count, LANES):
        base, delta = load_some(logsumexp + lane, count - lane, np.float32), load(deltas + lane)
        for cell in range(lane, lane + keys * QUERIES, QUERIES):
            weight = exp(load(tile + cell) - base)
            store(tile + cell, weight)
            store(d_tile + cell, weight * (load(d_tile + cell) - delta))


@routine
def _backward_queries(
    free: int, job: Job, at: Place, top: int, grad: Operand, dq: Operand, dk: Matrix, dv: Matrix
) -> None:
    """Write the gradients of a tile of queries, and add to those of the sequence's keys and values."""
    count, row, k_head = min(QUERIES, at.q_length - top), at.q_start + top, at.head // job.group
    width, v_width, deltas = job.width, job.v_width, free
    lanes, v_lanes = whole_vectors(width), whole_vectors(v_width)
    q_columns, free = _carve(free + QUERIES, width, QUERIES)
    grad_columns, free = _carve(free, v_width, QUERIES)
    q_rows, free = _carve(free, QUERIES, width)
    grad_rows, free = _carve(free, QUERIES, v_width)
    result, free = _carve(free, QUERIES, width)
    k_rows, free = _carve(free, job.keys_in_tile, width)
    (tile, _), free = _carve(free, job.keys_in_tile, QUERIES)
    (d_tile, _), factors = _carve(free, job.keys_in_tile, QUERIES)
    gather(q_rows, _matrix(job.q, row, at.head), count, width)
    gather(grad_rows, _matrix(grad, row, at.head), count, v_width)
    transpose(q_columns, q_rows, count, width, job.scale)
    transpose(grad_columns, grad_rows, count, v_width, 1.0)
    _row_dots(deltas, grad_columns, _matrix(job.out, row, at.head), count, v_width, tile)
    fill(result[0], count * result[1], 0.0)
    first, stop = _keys_seen(job, at, top, count)
    for start in range(first, stop, job.keys_in_tile):
        keys = min(job.keys_in_tile, stop - start)
        gather(k_rows, _matrix(job.k, at.k_start + start, k_head), keys, width)
        _score(tile, q_columns, job, at, top, count, start, keys)
        v = _matrix(job.v, at.k_start + start, k_head)
        product((d_tile, QUERIES), v, 1, grad_columns, keys, v_width, whole_vectors(count), False)
        if job.boost != 1:
            _draw_dropout(factors, job, at, top, count, start, keys)
            _multiply(d_tile, factors, count, keys)
        _differentiate(tile, d_tile, job.logsumexp + at.head * job.q_rows + row, deltas, count, keys)
        if job.d_bias:
            _add_bias_gradient(d_tile, job, at, top, count, start, keys)
        if job.boost != 1:
            _multiply(tile, factors, count, keys)
        product((dv[0] + start * dv[1], dv[1]), (tile, QUERIES), 1, grad_rows, keys, count, v_lanes, True)
        product((dk[0] + start * dk[1], dk[1]), (d_tile, QUERIES), 1, q_rows, keys, count, lanes, True)
        product(result, (d_tile, 1), QUERIES, k_rows, count, keys, lanes, True)
    _write(_matrix(dq, row, at.head), result, count, width, job.scale)


@routine
def _row_dots(to: int, columns: Matrix, rows: Matrix, count: int, width: int, spare: int) -> None:
    """The dot product of each column of one matrix with that row of another."""
    fill(to, count, 0.0)
    for at in range(0, width, LANES):
        transpose((spare, QUERIES), (rows[0] + at, rows[1]), count, min(LANES, width - at), 1.0)
        for lane in range(0, count, LANES):
            total = load(to + lane)
            for line in range(LANES):
                column = load(columns[0] + (at + line) * columns[1] + lane)
                total = total + load(spare + line * QUERIES + lane) * column
            store(to + lane, total)


@routine
def _write(to: Matrix, source: Matrix, rows: int, columns: int, factor: float) -> None:
    for row in range(rows):
        write_row(to[0] + row * to[1], source[0] + row * source[1], columns, factor)


@loop
def backward(
    begin: int,
    end: int,
    plan: np.ndarray,
    job: Job,
    longest: int,
    grad: Operand,
    dq: Operand,
    dk: Operand,
    dv: Operand,
) -> None:
    """Covers a range of costs or, since sequences may share a bias and its gradient, of key heads."""
    scratch = np.empty(_scratch_size(job, longest), np.float32)
    for sequence in range(plan.shape[1] - 1) if job.d_bias else _sequences(plan, begin, end):
        k_start, k_length = plan[1, sequence], plan[1, sequence + 1] - plan[1, sequence]
        tasks = job.heads // job.group
        k_heads = range(begin, end) if job.d_bias else _share(plan, sequence, tasks, begin, end)
        for k_head in k_heads:
            d_keys, free = _carve(aligned(scratch), k_length, job.width)
            d_values, free = _carve(free, k_length, job.v_width)
            fill(d_keys[0], k_length * d_keys[1], 0.0)
            fill(d_values[0], k_length * d_values[1], 0.0)
            for head in range(k_head * job.group, (k_head + 1) * job.group):
                at = _place(job, plan, sequence, head)
                for top in range(0, at.q_length, QUERIES):
                    _backward_queries(free, job, at, top, grad, dq, d_keys, d_values)
            _write(_matrix(dk, k_start, k_head), d_keys, k_length, job.width, job.scale)
            _write(_matrix(dv, k_start, k_head), d_values, k_length, job.v_width, 1.0)
