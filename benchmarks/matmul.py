"""Products with one matrix for each sequence."""

from collections.abc import Iterator

import torch

from benchmarks import harness
from benchmarks.batches import Batch, Shape
from njt_kernels.ops.matmul import segment_matmul, segment_outer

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


def cases(device: torch.device) -> Iterator[harness.Case]:
    dtypes = [torch.float32] if device.type == "cpu" else [torch.bfloat16, torch.float32]
    for dtype in dtypes:
        for *shape, columns in _PRODUCTS[device.type]:
            yield from _products(Batch(Shape(*shape, dtype), device), columns)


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
