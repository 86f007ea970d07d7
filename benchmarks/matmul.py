"""Products with one matrix for each sequence, alone and as attention written by hand."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.segments import Batch
from njt_kernels.ops.matmul import segment_matmul, segment_outer
from njt_kernels.ops.padding import pad

# Distribution, sequences, longest length, and the two sides of each matrix.
_PRODUCTS = {
    "cpu": [("lognormal", 256, 512, 64, 64), ("uniform", 4096, 20, 16, 32), ("giant", 1000, 100_000, 32, 32)],
    "cuda": [
        ("lognormal", 1024, 1024, 128, 128),
        ("uniform", 16384, 20, 64, 64),
        ("giant", 1000, 500_000, 64, 64),
        ("lognormal", 64, 2048, 1024, 1024),
    ],
}
# Sequences, longest length, heads and head size.
_ATTENTION = {
    "cpu": [(512, 32, 4, 16), (64, 128, 4, 64), (32, 301, 4, 32), (16, 512, 4, 64), (16, 2048, 1, 128)],
    "cuda": [(256, 512, 8, 64), (256, 301, 8, 64)],
}


def cases(device: torch.device) -> Iterator[harness.Case]:
    dtypes = [torch.float32] if device.type == "cpu" else [torch.bfloat16, torch.float32]
    for dtype in dtypes:
        for *shape, columns in _PRODUCTS[device.type]:
            yield from _products(Batch(device, *shape, dtype), columns)
        for size, longest, heads, head_size in _ATTENTION[device.type]:
            yield _attention(Batch(device, "lognormal", size, longest, heads * head_size, dtype), heads)


def _products(batch: Batch, columns: int) -> Iterator[harness.Case]:
    x, offsets, ops = batch.values, batch.offsets, harness.fbgemm(batch.device)
    y = harness.random((batch.rows, columns), x.dtype, x.device)
    matrices = harness.random((batch.size, x.shape[1], columns), x.dtype, x.device)
    ends = offsets[1:].int()
    grouped = x.is_cuda and x.dtype == torch.bfloat16 and batch.size < 1024
    matmul = {
        "FBGEMM": ops and (lambda: ops.jagged_dense_bmm(x, offsets, matrices, batch.longest)[0]),
        "padded": batch.can_pad and (lambda: batch.unpad(batch.pad(x) @ matrices)),
        "grouped_mm": grouped and (lambda: torch.ops.aten._grouped_mm(x, matrices, ends)),
    }
    outer = {
        "FBGEMM": ops and (lambda: ops.jagged_jagged_bmm(x, y, offsets, batch.longest)),
        "padded": batch.can_pad and (lambda: batch.pad(x).mT @ batch.pad(y)),
    }
    for work, ours, peers in [
        ("matmul", lambda: segment_matmul(x[:, None], offsets, matrices[:, None])[:, 0], matmul),
        ("outer product", lambda: segment_outer(x[:, None], y[:, None], offsets)[:, 0], outer),
    ]:
        limit = harness.copy_limit(x.nbytes + y.nbytes + matrices.nbytes, x.device)
        usable = {name: peer for name, peer in peers.items() if callable(peer)}
        yield harness.Case(work, f"{batch.name}, by {columns}", ours, usable, limit)


def _attention(batch: Batch, heads: int) -> harness.Case:
    """The padded step starts from, and ends with, padded tensors."""
    offsets, longest = batch.offsets, batch.longest
    q, k, v = (torch.randn_like(batch.values).view(batch.rows, heads, -1) / 2 for _ in range(3))
    absent = torch.arange(longest, device=batch.device) >= batch.lengths[:, None]
    bias = q.new_zeros(absent.shape).masked_fill(absent, -math.inf)[:, None]
    padded = functools.partial(pad, offsets=offsets, max_length=longest)

    def jagged_step(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = segment_matmul(q, offsets, padded(k).permute(0, 2, 3, 1)) + bias[batch.sequence]
        return segment_matmul(scores.softmax(-1), offsets, padded(v).transpose(1, 2))

    def padded_step(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (q @ k.mT + bias[:, None]).softmax(-1) @ v

    dense = [padded(tensor).transpose(1, 2).contiguous() for tensor in (q, k, v)]
    torch.testing.assert_close(
        jagged_step(q, k, v),
        padded_step(*dense).transpose(1, 2)[~absent],
        rtol=0,
        atol=0.1 if q.itemsize < 4 else 1e-4,
    )
    return harness.Case(
        "attention by hand, with backward",
        f"{batch.name}, {heads} heads, {batch.rows / absent.numel():.0%} real",
        harness.with_backward(jagged_step, q, k, v),
        {"padded": harness.with_backward(padded_step, *dense)},
        target=3 if batch.device.type == "cpu" else None,
        # The gradients are laid out differently, so only the outputs are compared, above.
        tolerance=math.inf,
    )
