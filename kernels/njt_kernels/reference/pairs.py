"""Products with the padded keys, on the kernels of the segments' products."""

import torch
from torch import Tensor

from njt_kernels.ops.matmul import segment_matmul, segment_outer
from njt_kernels.ops.offsets import cached_row_index
from njt_kernels.ops.padding import pad, unpad


def pair_scores(q: Tensor, k: Tensor, q_offsets: Tensor, k_offsets: Tensor, size: int) -> Tensor:
    return segment_matmul(q, q_offsets, pad(k, k_offsets, size).permute(0, 2, 3, 1))


def sum_over_keys(weights: Tensor, v: Tensor, q_offsets: Tensor, k_offsets: Tensor, size: int) -> Tensor:
    places = weights.shape[2]
    keys = k_offsets.diff()[cached_row_index(q_offsets, size)[0]]
    absent = torch.arange(places, device=v.device) >= keys[:, None, None]
    return segment_matmul(
        weights.masked_fill(absent, 0), q_offsets, pad(v, k_offsets, places).transpose(1, 2)
    )


def sum_over_queries(weights: Tensor, x: Tensor, q_offsets: Tensor, k_offsets: Tensor, size: int) -> Tensor:
    # Absent places reach only the padding.
    return unpad(segment_outer(weights, x, q_offsets).transpose(1, 2), k_offsets, size)
