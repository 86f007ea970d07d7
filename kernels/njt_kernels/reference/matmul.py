"""Products on the rows as they lie, one call for each large segment and one for each length of small ones.

Every product names its `out`, which keeps autocast away from it.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from njt_kernels import metadata

# Elements of a segment's operands and result below which gathering them costs less than a call of its own.
SMALL = 1 << 14


def _groups(
    offsets: Tensor, row_size: int, matrix_size: int
) -> Iterator[tuple[slice, slice] | tuple[Tensor, Tensor]]:
    """Indices of some equally long segments and of their rows: slices where there is one segment."""
    host = metadata.host_offsets(offsets)
    lengths = np.diff(host)
    order = np.argsort(lengths, kind="stable")
    distinct, firsts = np.unique(lengths[order], return_index=True)
    for length, members in zip(distinct.tolist(), np.split(order, firsts)[1:], strict=True):
        if length == 0:
            continue
        if len(members) > 2 and length * row_size + matrix_size < SMALL:
            rows = (host[members, None] + np.arange(length)).ravel()
            yield torch.from_numpy(members).to(offsets.device), torch.from_numpy(rows).to(offsets.device)
        else:
            for member in members.tolist():
                yield slice(member, member + 1), slice(host[member], host[member + 1])


def _by_head(rows: Tensor, segments: int) -> Tensor:
    """`(segments * L, H, D)` as `(segments, H, L, D)`."""
    return rows.view(segments, rows.shape[0] // segments, *rows.shape[1:]).transpose(1, 2)


def _product(left: Tensor, right: Tensor) -> Tensor:
    return torch.matmul(left, right, out=left.new_empty((*left.shape[:3], right.shape[3])))


def segment_matmul(x: Tensor, offsets: Tensor, matrices: Tensor) -> Tensor:
    _, heads, inner, columns = matrices.shape
    out = x.new_empty((x.shape[0], heads, columns))
    for segments, rows in _groups(offsets, heads * (inner + columns), heads * inner * columns):
        right = matrices[segments]
        out[rows] = _product(_by_head(x[rows], len(right)), right).transpose(1, 2).flatten(0, 1)
    return out


def segment_outer(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    (_, heads, inner), columns = x.shape, y.shape[2]
    out = x.new_zeros((offsets.shape[0] - 1, heads, inner, columns))
    for segments, rows in _groups(offsets, heads * (inner + columns), heads * inner * columns):
        count = 1 if isinstance(segments, slice) else len(segments)
        out[segments] = _product(_by_head(x[rows], count).mT, _by_head(y[rows], count))
    return out
