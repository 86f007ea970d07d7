"""Products over the pairs that exist, with no padded copy of the keys."""

import torch
from numpy import ndarray
from torch import Tensor

from njt_kernels import metadata
from njt_kernels.numba import matmul, runtime
from njt_kernels.numba.matmul import Operand, head_of, multiply, transposed
from njt_kernels.numba.memory import clear, segment_of
from njt_kernels.numba.routines import address_of, aligned
from njt_kernels.numba.simd import KINDS

_SCORES, _OVER_KEYS, _OVER_QUERIES = range(3)


def pair_scores(q: Tensor, k: Tensor, q_offsets: Tensor, k_offsets: Tensor, size: int) -> Tensor:
    return _run(_SCORES, q, k, q_offsets, k_offsets, (*q.shape[:2], size), size)


def sum_over_keys(weights: Tensor, v: Tensor, q_offsets: Tensor, k_offsets: Tensor, size: int) -> Tensor:
    return _run(_OVER_KEYS, weights, v, q_offsets, k_offsets, (size, *v.shape[1:]), weights.shape[2])


def sum_over_queries(weights: Tensor, x: Tensor, q_offsets: Tensor, k_offsets: Tensor, size: int) -> Tensor:
    return _run(_OVER_QUERIES, weights, x, k_offsets, q_offsets, (size, *x.shape[1:]), weights.shape[2])


def _run(
    op: int, a: Tensor, b: Tensor, own: Tensor, other: Tensor, shape: tuple[int, ...], places: int
) -> Tensor:
    """`own` cuts the rows of the result."""
    if not matmul.covers(a, b) or places == 0:
        return NotImplemented
    out, (left, right) = runtime.empty(shape, torch.float32), matmul.readable(a, b)
    sides = metadata.host_offsets(own), metadata.host_offsets(other)
    operands = address_of(out), matmul.operand(left), matmul.operand(right), KINDS[right.dtype]
    sizes = *shape[1:], b.shape[2], places
    _pairs(shape[0], matmul.cost_of(out, a.shape[2]), op, *sides, *operands, sizes)
    return runtime.converted(out, a.dtype)


@runtime.loop
def _pairs(
    begin: int,
    end: int,
    op: int,
    own: ndarray,
    other: ndarray,
    out: int,
    a: Operand,
    b: Operand,
    kind: ndarray,
    sizes: tuple[int, int, int, int],
) -> None:
    (heads, width, features, places), scratch = sizes, matmul.new_scratch()
    for segment in range(segment_of(own, begin), segment_of(own, end - 1) + 1):
        row, stop = max(own[segment], begin), min(own[segment + 1], end)
        first, others = other[segment], other[segment + 1] - other[segment]
        clear((out + row * heads * width) * 4, (stop - row) * heads * width * 4)
        for head in range(heads if stop > row else 0):
            c, right = (out + (row * heads + head) * width, heads * width), head_of(b, first, head)
            if op == _SCORES:
                left, right = head_of(a, row, head), transposed(right)
                shape = stop - row, features, min(others, places)
            elif op == _OVER_KEYS:
                left, shape = head_of(a, row, head), (stop - row, min(others, places), width)
            else:
                start, by_query, by_key = head_of(a, first, head)
                keys = min(stop, own[segment] + places) - row
                left, shape = (start + (row - own[segment]) * by_key, by_key, by_query), (keys, others, width)
            multiply(c, left, right, kind.dtype, shape, aligned(scratch))
