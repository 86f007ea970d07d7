"""Sums and maxima of segments."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from benchmarks.batches import FOLDS, Batch, batches, reduce_in_torch
from benchmarks.harness import Case
from njt_kernels.ops.reduce import segment_reduce


def cases(device: torch.device) -> Iterator[Case]:
    for batch in batches(FOLDS, device):
        yield _case(batch, "sum", backward=False)
        yield _case(batch, "sum", backward=True)
        if batch.lengths.all():
            yield _case(batch, "amax", backward=False)


def _case(batch: Batch, op: str, backward: bool) -> Case:
    rows, offsets, mode = torch.arange(batch.rows, device=batch.device), batch.offsets, op.lstrip("a")
    peers = {
        "segment_reduce": lambda x: torch.segment_reduce(x, mode, offsets=offsets, unsafe=True),
        "embedding_bag": lambda x: F.embedding_bag(rows, x, offsets, mode=mode, include_last_offset=True),
        "torch.nested": batch.can_pad and (lambda x: getattr(batch.nested(x), op)(1)),
        **batch.by_scatters(_scattered, op),
    }
    return batch.fold_case(op, lambda x: segment_reduce(x, offsets, op), peers, 1 + backward, backward)


def _scattered(values: torch.Tensor, sequence: torch.Tensor, size: int, op: str) -> torch.Tensor:
    return reduce_in_torch(values, sequence, size, op).to(values.dtype)
