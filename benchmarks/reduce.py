"""Sums and maxima of segments."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from benchmarks.harness import Case
from benchmarks.segments import Batch, batches
from njt_kernels.ops.reduce import segment_reduce


def cases(device: torch.device) -> Iterator[Case]:
    for batch in batches(device):
        yield _case(batch, "sum", backward=False)
        yield _case(batch, "sum", backward=True)
        if batch.lengths.all():
            yield _case(batch, "amax", backward=False)


def _case(batch: Batch, op: str, backward: bool) -> Case:
    every_row = torch.arange(batch.rows, device=batch.device)
    peers = {
        "segment_reduce": lambda x: torch.segment_reduce(
            x, op.lstrip("a"), offsets=batch.offsets, unsafe=True
        ),
        "embedding_bag": lambda x: F.embedding_bag(
            every_row, x, batch.offsets, mode=op.lstrip("a"), include_last_offset=True
        ),
        "scatter": lambda x: batch.scatter(x, op).to(x.dtype),
        "torch.nested": batch.can_pad and (lambda x: getattr(batch.nested(x), op)(1)),
    }
    return batch.case(
        op, lambda x: segment_reduce(x, batch.offsets, op), peers, passes=1 + backward, backward=backward
    )
