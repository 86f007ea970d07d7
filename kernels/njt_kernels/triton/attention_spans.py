"""For each row on one side of attention, the run of rows on the other side that it meets."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from njt_kernels.attention_terms import Terms
from njt_kernels.triton.launch import launch

ROWS = 256

# The fields of a row's entry. It meets the other side's rows from FIRST up to STOP, which never fall from
# one row to the next. Its sequence lies from OWN_START up to OWN_END, and from OTHER_START on the other side.
FIRST = tl.constexpr(0)
STOP = tl.constexpr(1)
SEQUENCE = tl.constexpr(2)
OWN_START = tl.constexpr(3)
OWN_END = tl.constexpr(4)
OTHER_START = tl.constexpr(5)
FIELDS = tl.constexpr(6)


def query_spans(terms: Terms, q_rows: int, k_rows: int) -> Tensor:
    sides = (terms.q_offsets, q_rows, terms.max_q), (terms.k_offsets, k_rows, terms.max_k)
    key = "query spans", terms.max_q, terms.max_k
    return terms.cached(key, lambda: _build(*sides, *terms.window, terms.align_end))


def key_spans(terms: Terms, q_rows: int, k_rows: int) -> Tensor:
    sides = (terms.k_offsets, k_rows, terms.max_k), (terms.q_offsets, q_rows, terms.max_q)
    key = "key spans", terms.max_q, terms.max_k
    return terms.cached(key, lambda: _build(*sides, *reversed(terms.window), terms.align_end))


def _build(own: tuple[Tensor, int, int], other: tuple[Tensor, int, int], *window: int) -> Tensor:
    offsets, rows, _ = own
    spans = offsets.new_empty(rows, FIELDS.value, dtype=torch.int32)
    batch = offsets.shape[0] - 1
    before, after, align_end = window
    launch(
        _spans_kernel,
        -(-rows // ROWS),
        spans,
        *own,
        *other,
        before,
        after,
        int(align_end),
        batch,
        batch.bit_length(),
        ROWS,
    )
    return spans


@triton.jit
def _extent(offsets: tl.tensor, sequence: tl.tensor, rows: tl.tensor, bound: tl.tensor) -> tl.tuple:
    """A sequence's start and length, within the values and the bias whatever the offsets hold."""
    start = tl.minimum(tl.maximum(tl.load(offsets + sequence), 0), rows)
    end = tl.minimum(tl.maximum(tl.load(offsets + sequence + 1), start), rows)
    return start, tl.maximum(tl.minimum(end - start, bound), 0)


@triton.jit(do_not_specialize=range(1, 12))
def _spans_kernel(
    spans: tl.tensor,
    own_offsets: tl.tensor,
    own_rows: tl.tensor,
    own_bound: tl.tensor,
    other_offsets: tl.tensor,
    other_rows: tl.tensor,
    other_bound: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    align_end: tl.tensor,
    batch: tl.tensor,
    halvings: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    sequence = tl.zeros([ROWS], tl.int64)
    for done in range(halvings):
        probe = tl.minimum(sequence + (1 << (halvings - 1 - done)), batch - 1)
        sequence = tl.where(tl.load(own_offsets + probe) <= row, probe, sequence)
    own_start, own_length = _extent(own_offsets, sequence, own_rows, own_bound)
    other_start, other_length = _extent(other_offsets, sequence, other_rows, other_bound)
    position = row - own_start
    centre = position + (other_length - own_length) * align_end
    reach = tl.where((position >= 0) & (position < own_length), other_length, 0)
    first = tl.minimum(tl.maximum(centre - before, 0), reach)
    stop = tl.minimum(tl.maximum(centre + after + 1, first), reach)
    entry, real = spans + row * FIELDS, row < own_rows
    tl.store(entry + FIRST, other_start + first, real)
    tl.store(entry + STOP, other_start + stop, real)
    tl.store(entry + SEQUENCE, sequence, real)
    tl.store(entry + OWN_START, own_start, real)
    tl.store(entry + OWN_END, own_start + own_length, real)
    tl.store(entry + OTHER_START, other_start, real)
