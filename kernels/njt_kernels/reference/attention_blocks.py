"""Cuts a batch into small dense blocks: sequences of similar length together, long ones in pieces."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from njt_kernels import metadata
from njt_kernels.attention_terms import Terms

# Costs are counted in scores of one head. Padding worth CALL_COST of them saves a block of its own, and
# copying a row in and out takes as long as ROW_COST.
CALL_COST = 4000
ROW_COST = 24
MAX_SCORES = 2**21


class Span:
    """The same positions of some sequences. A position beyond a sequence's end repeats its last row."""

    def __init__(
        self, starts: np.ndarray, lengths: np.ndarray, positions: slice, device: torch.device
    ) -> None:
        self.positions = positions
        index = np.arange(positions.start, positions.stop)
        rows = starts[:, None] + np.minimum(index, lengths[:, None] - 1)
        real = index < lengths[:, None]
        even = real.all()
        self.rows = torch.from_numpy(rows).to(device)
        self.real = None if even else torch.from_numpy(real).to(device)
        adjacent = even and rows[-1, -1] - rows[0, 0] + 1 == rows.size
        self.run = slice(int(rows[0, 0]), int(rows[-1, -1]) + 1) if adjacent else None

    def take(self, values: Tensor, fill: float | None = None) -> Tensor:
        """`(N, H, D)` values as `(sequences, H, positions, D)`, perhaps a view."""
        taken = values[self.run] if self.run else values.index_select(0, self.rows.view(-1))
        taken = taken.unflatten(0, self.rows.shape)
        if fill is not None and self.real is not None:
            taken.masked_fill_(~self.real[:, :, None, None], fill)
        return taken.transpose(1, 2)

    def add(self, values: Tensor, block: Tensor) -> None:
        """The adjoint of `take`, for the positions that exist."""
        block = block.transpose(1, 2).to(values.dtype)
        if self.run:
            values[self.run].unflatten(0, self.rows.shape).add_(block)
            return
        if self.real is not None:
            block = block.where(self.real[:, :, None, None], 0)
        values.index_add_(0, self.rows.view(-1), block.flatten(0, 1))


class Block(NamedTuple):
    sequences: Tensor
    queries: Span
    keys: Span
    shifts: Tensor
    # The window is the lower triangle, which the fused kernel applies with no mask.
    causal: bool
    windowed: bool


def blocks(terms: Terms, heads: int, dense_scores: bool) -> list[Block]:
    """Blocks that cover every query that sees a key. `dense_scores` says that each must be small."""
    key = "attention blocks", heads, dense_scores
    return terms.cached(key, lambda: list(_blocks(terms, heads, dense_scores)))


def _blocks(terms: Terms, heads: int, dense_scores: bool) -> Iterator[Block]:
    q_offsets, k_offsets = metadata.host_offsets(terms.q_offsets), metadata.host_offsets(terms.k_offsets)
    q_lengths, k_lengths = np.diff(q_offsets), np.diff(k_offsets)
    left, right = terms.window
    device = terms.q_offsets.device
    for group in _groups(q_lengths, k_lengths, heads):
        q_length, k_length = int(q_lengths[group].max()), int(k_lengths[group].max())
        shifts = (k_lengths[group] - q_lengths[group]) * terms.align_end
        low, high = int(shifts.min()) - left, int(shifts.max()) + right
        cuts_left = int(shifts.max()) - left + q_length > 1
        cuts_right = int(shifts.min()) + right < k_length - 1
        causal = not (dense_scores or cuts_left or (shifts + right).any())
        windowed = (cuts_left or cuts_right) and not causal
        step = q_length
        if dense_scores or windowed:
            step = max(MAX_SCORES // (len(group) * heads * k_length), 16)
        for start in range(0, q_length, step):
            queries = slice(start, min(start + step, q_length))
            keys = slice(max(start + low, 0), min(queries.stop + high, k_length))
            if keys.start < keys.stop:
                yield Block(
                    torch.from_numpy(group).to(device),
                    Span(q_offsets[group], q_lengths[group], queries, device),
                    Span(k_offsets[group], k_lengths[group], keys, device),
                    torch.from_numpy(shifts).to(device),
                    causal,
                    windowed,
                )


def _groups(q_lengths: np.ndarray, k_lengths: np.ndarray, heads: int) -> Iterator[np.ndarray]:
    """Sets of sequences, each grown until its padding would cost more than another block."""
    order = np.lexsort((q_lengths, k_lengths))
    order = order[(q_lengths[order] > 0) & (k_lengths[order] > 0)]
    while len(order):
        most = MAX_SCORES // (heads * _cost(q_lengths[order[0]], k_lengths[order[0]])) + 1
        queries, keys = q_lengths[order[:most]], k_lengths[order[:most]]
        padded = np.arange(1, len(keys) + 1) * _cost(np.maximum.accumulate(queries), keys)
        waste = padded - _cost(queries, keys).cumsum()
        count = int(np.searchsorted(waste * heads, CALL_COST, side="right"))
        yield np.sort(order[:count])
        order = order[count:]


def _cost(queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return queries * keys + ROW_COST * (queries + keys)
