"""Softmax down segments."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.harness import Case, fbgemm
from benchmarks.segments import Batch, batches
from njt_kernels.ops.softmax import segment_softmax


def cases(device: torch.device) -> Iterator[Case]:
    for batch in batches(device):
        yield _case(batch, backward=False)
        yield _case(batch, backward=True)


def _case(batch: Batch, backward: bool) -> Case:
    def scatter(x: Tensor) -> Tensor:
        weights = (x - batch.scatter(x.detach(), "amax").index_select(0, batch.sequence)).exp()
        return (weights / batch.scatter(weights, "sum").index_select(0, batch.sequence)).to(x.dtype)

    ops = fbgemm(batch.device)
    peers = {
        "FBGEMM": ops and (lambda x: ops.jagged_softmax(x, batch.offsets, batch.longest)[0]),
        "scatter": scatter,
        # Its gradient disagrees with every other contender's.
        "torch.nested": batch.can_pad and not backward and (lambda x: batch.nested(x).softmax(1).values()),
        "padded": batch.can_pad
        and not backward
        and (lambda x: batch.unpad(batch.pad(x, -math.inf).softmax(1))),
        "loop": batch.can_loop and (lambda x: batch.each(lambda rows: rows.softmax(0), x)),
    }
    return batch.case(
        "softmax",
        lambda x: segment_softmax(x, batch.offsets),
        peers,
        passes=5 if backward else 2,
        backward=backward,
    )
