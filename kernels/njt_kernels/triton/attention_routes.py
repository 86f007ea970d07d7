"""Hands long 16-bit attention to torch's own FlashAttention.

Not to cuDNN, for which torch builds a new graph whenever the number of rows changes.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from njt_kernels import internals, metadata
from njt_kernels.attention_terms import Terms

# Flash starts tiles for the longest length in every sequence, so it is the mean length that must be long.
MEAN_LENGTH = 512


def suits_flash(terms: Terms, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> bool:
    rows, heads, width = q.shape
    batch = terms.q_offsets.shape[0] - 1
    if min(rows, k.shape[0]) < MEAN_LENGTH * batch or terms.bias is not None or terms.dropout:
        return False
    return (
        q.itemsize == 2
        and terms.scale > 0
        and width == v.shape[2] <= 128
        and max(batch, heads) < 2**16
        and _has_flash(q.device)
        and torch.backends.cuda.flash_sdp_enabled()
        and all(_is_aligned(values) for values in (q, k, v, *others))
        and terms.cached("suits flash", lambda: _suits_lengths(terms))
    )


def flash(q: Tensor, k: Tensor, v: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
    out, logsumexp, *_ = internals.flash_attention(
        q, k, v, *_sizes(terms), 0.0, terms.right == 0, False, scale=terms.scale
    )
    return out.contiguous(), logsumexp


def flash_backward(
    grad: Tensor, out: Tensor, logsumexp: Tensor, q: Tensor, k: Tensor, v: Tensor, terms: Terms
) -> tuple[Tensor, ...]:
    no_random_state = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
    grads = internals.flash_attention_backward(
        grad,
        q,
        k,
        v,
        out,
        logsumexp,
        *_sizes(terms),
        0.0,
        terms.right == 0,
        *no_random_state,
        scale=terms.scale,
    )
    return tuple(each.contiguous() for each in grads)


@functools.cache
def _has_flash(device: torch.device) -> bool:
    nvidia = device.type == "cuda" and not torch.version.hip
    return (
        nvidia
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def _is_aligned(values: Tensor) -> bool:
    """Flash moves 16 bytes at a time, and lays out its results like its arguments."""
    row_stride, head_stride, _ = values.stride()
    return (
        values.data_ptr() % 16 == 0
        and (row_stride | head_stride | values.shape[2]) % 8 == 0
        and row_stride >= head_stride > 0
    )


def _suits_lengths(terms: Terms) -> bool:
    """Flash trusts its offsets, aligns windows to the end, and marks a query with no key in its own way."""
    queries, keys = map(metadata.known_host_offsets, (terms.q_offsets, terms.k_offsets))
    if queries is None or keys is None:
        return False
    causal = terms.right == 0 and np.array_equal(queries, keys)
    filled = bool(np.diff(queries).all() and np.diff(keys).all())
    return filled and terms.left is None and (terms.right is None or causal)


def _sizes(terms: Terms) -> tuple[Any, ...]:
    sides = terms.q_offsets, terms.k_offsets
    return *(metadata.cached(side, "int32", side.int) for side in sides), *map(metadata.known_longest, sides)
