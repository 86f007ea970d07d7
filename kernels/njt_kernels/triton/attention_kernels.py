"""Flash attention over packed rows: one kernel, and the three passes that it can run on a tile.

A program owns a tile of rows on one side, whatever sequences they belong to, and walks the rows that they
meet on the other. Each pass returns the sum of its results.
"""

import triton
import triton.language as tl

from njt_kernels.attention_terms import PRECISE_LOGSUMEXP
from njt_kernels.triton.attention_spans import OWN_END
from njt_kernels.triton.attention_tiles import (
    LOG2E,
    bias_pointers,
    dot,
    dropout_factors,
    exp,
    field,
    load,
    locate_bias,
    open_tile,
    padded,
    scores,
    store,
    to_units,
)

_PRECISE_LOGSUMEXP = tl.constexpr(PRECISE_LOGSUMEXP)


@triton.jit(do_not_specialize=["rows", "step", "q_rows"])
def attention_kernel(
    spans: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    q_rows: tl.tensor,
    inputs: tl.tuple,
    buffers: tl.tuple,
    PASS: tl.constexpr,
    C: tl.constexpr,
    RETRY: tl.constexpr,
) -> None:
    head = (tl.program_id(0) % C.OWN_HEADS).to(tl.int64)
    begin = tl.program_id(0) // C.OWN_HEADS * step
    end = tl.minimum(begin + step, rows)
    shared = field(spans, begin, OWN_END) < end
    total = PASS(spans, head, begin, end, q_rows, inputs, buffers, C)
    # A hidden weight is zero, but zero times NaN is NaN: do each sequence of a spoilt tile alone.
    if shared & (total != total):
        tl.debug_barrier()
        while begin < end:
            own_end = tl.maximum(field(spans, begin, OWN_END), begin + 1)
            stop = tl.minimum(own_end, tl.minimum(begin + RETRY.OWN, end))
            PASS(spans, head, begin, stop, q_rows, inputs, buffers, RETRY)
            begin = stop


@triton.jit
def forward(
    spans: tl.tensor,
    head: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    q_rows: tl.tensor,
    inputs: tl.tuple,
    buffers: tl.tuple,
    C: tl.constexpr,
) -> tl.tensor:
    q, k, v, scale, bias, dropout = inputs
    out, logsumexp = buffers
    own, first, stop = open_tile(spans, begin, end, C)
    located = locate_bias(bias, spans, own, head, C)
    queries = load(q, head, begin, end, C.OWN, C.WIDTH)
    peak = tl.full([C.OWN], -float("inf"), tl.float32)
    total = tl.zeros([C.OWN], tl.float32)
    result = tl.zeros([C.OWN, padded(C.V_WIDTH)], tl.float32)
    for start in tl.range(first, stop, C.OTHER, num_stages=C.STAGES):
        keys = load(k, head // C.GROUP, start, stop, C.OTHER, C.WIDTH)
        tile, _ = scores(queries, keys, scale, bias, located, head, own, start, stop, C)
        new_peak = tl.maximum(peak, tl.max(tile, 1))
        base = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        weights, decay = exp(tile - base[:, None], C), exp(peak - base, C)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        if C.DROPOUT:
            weights *= dropout_factors(dropout, head, own, start, C)
        values = load(v, head // C.GROUP, start, stop, C.OTHER, C.V_WIDTH)
        result = dot(weights, values, result * decay[:, None], C)
    blind = total == 0
    store(out, result * tl.where(blind, 0.0, 1 / total)[:, None], head, begin, end, C.OWN_HEADS, C.V_WIDTH)
    row = begin + tl.arange(0, C.OWN)
    log_total = (peak if C.FLOAT_BIAS else peak / LOG2E) + tl.log(total)
    tl.store(logsumexp + head * q_rows + row, tl.where(blind, 0.0, log_total), row < end)
    return tl.sum(tl.sum(result, 1))


@triton.jit
def backward_queries(
    spans: tl.tensor,
    head: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    q_rows: tl.tensor,
    inputs: tl.tuple,
    buffers: tl.tuple,
    C: tl.constexpr,
) -> tl.tensor:
    """Also writes, for `backward_keys`, each query's `grad . out` and the factor that mends its weights."""
    q, k, v, scale, bias, dropout = inputs
    grad, logsumexp, deltas, mends, out, dq, d_bias = buffers
    own, first, stop = open_tile(spans, begin, end, C)
    located = locate_bias(bias, spans, own, head, C)
    d_located = locate_bias(d_bias, spans, own, head, C) if C.BIAS_GRAD else located
    queries = load(q, head, begin, end, C.OWN, C.WIDTH)
    grads = load(grad, head, begin, end, C.OWN, C.V_WIDTH)
    delta = tl.sum(grads.to(tl.float32) * load(out, head, begin, end, C.OWN, C.V_WIDTH).to(tl.float32), 1)
    row = begin + tl.arange(0, C.OWN)
    at, real = head * q_rows + row, row < end
    base = to_units(tl.load(logsumexp + at, real, 0.0), C)[:, None]
    tl.store(deltas + at, delta, real)
    if C.FLOAT_BIAS:
        total = tl.zeros([C.OWN], tl.float32)
        if tl.max((tl.abs(base) > _PRECISE_LOGSUMEXP).to(tl.int32)) != 0:
            for start in tl.range(first, stop, C.OTHER, num_stages=1):
                keys = load(k, head // C.GROUP, start, stop, C.OTHER, C.WIDTH)
                tile, _ = scores(queries, keys, scale, bias, located, head, own, start, stop, C)
                total += tl.sum(exp(tile - base, C), 1)
        mend = tl.where(total == 0, 1.0, 1 / total)
        tl.store(mends + at, mend, real)
    result = tl.zeros([C.OWN, padded(C.WIDTH)], tl.float32)
    for start in tl.range(first, stop, C.OTHER, num_stages=C.STAGES):
        keys = load(k, head // C.GROUP, start, stop, C.OTHER, C.WIDTH)
        tile, shown = scores(queries, keys, scale, bias, located, head, own, start, stop, C)
        weights = exp(tile - base, C)
        if C.FLOAT_BIAS:
            weights *= mend[:, None]
        d_weights = dot(grads, tl.trans(load(v, head // C.GROUP, start, stop, C.OTHER, C.V_WIDTH)), None, C)
        if C.DROPOUT:
            d_weights *= dropout_factors(dropout, head, own, start, C)
        d_scores = weights * (d_weights - delta[:, None])
        if C.BIAS_GRAD:
            tl.atomic_add(bias_pointers(d_located, start, C), d_scores, shown, sem="relaxed")
        result = dot(d_scores, keys, result, C)
    store(dq, result * scale, head, begin, end, C.OWN_HEADS, C.WIDTH)
    return tl.sum(tl.sum(result, 1))


@triton.jit
def backward_keys(
    spans: tl.tensor,
    k_head: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    q_rows: tl.tensor,
    inputs: tl.tuple,
    buffers: tl.tuple,
    C: tl.constexpr,
) -> tl.tensor:
    q, k, v, scale, bias, dropout = inputs
    grad, logsumexp, deltas, mends, dk, dv = buffers
    own, first, stop = open_tile(spans, begin, end, C)
    keys = load(k, k_head, begin, end, C.OWN, C.WIDTH)
    values = load(v, k_head, begin, end, C.OWN, C.V_WIDTH)
    d_keys = tl.zeros([C.OWN, padded(C.WIDTH)], tl.float32)
    d_values = tl.zeros([C.OWN, padded(C.V_WIDTH)], tl.float32)
    for member in range(C.GROUP):
        head = k_head * C.GROUP + member
        located = locate_bias(bias, spans, own, head, C)
        for start in tl.range(first, stop, C.OTHER, num_stages=C.STAGES):
            row = start + tl.arange(0, C.OTHER)
            at, real = head * q_rows + row, row < stop
            queries = load(q, head, start, stop, C.OTHER, C.WIDTH)
            grads = load(grad, head, start, stop, C.OTHER, C.V_WIDTH)
            tile, _ = scores(keys, queries, scale, bias, located, head, own, start, stop, C)
            weights = exp(tile - to_units(tl.load(logsumexp + at, real, 0.0), C)[None, :], C)
            if C.FLOAT_BIAS:
                weights *= tl.load(mends + at, real, 0.0)[None, :]
            kept, d_weights = weights, dot(values, tl.trans(grads), None, C)
            if C.DROPOUT:
                factors = dropout_factors(dropout, head, own, start, C)
                kept, d_weights = weights * factors, d_weights * factors
            d_values = dot(kept, grads, d_values, C)
            d_keys = dot(weights * (d_weights - tl.load(deltas + at, real, 0.0)[None, :]), queries, d_keys, C)
    store(dk, d_keys * scale, k_head, begin, end, C.OWN_HEADS, C.WIDTH)
    store(dv, d_values, k_head, begin, end, C.OWN_HEADS, C.V_WIDTH)
    return tl.sum(tl.sum(d_keys, 1) + tl.sum(d_values, 1))
