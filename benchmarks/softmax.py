"""Softmax down segments."""

import math
from collections.abc import Iterator

import torch

from benchmarks.batches import FOLDS, Batch, batches, softmax_in_torch
from benchmarks.harness import Case, fbgemm
from njt_kernels.ops.softmax import segment_softmax


def cases(device: torch.device) -> Iterator[Case]:
    for batch in batches(FOLDS, device):
        yield _case(batch, backward=False)
        yield _case(batch, backward=True)


def _case(batch: Batch, backward: bool) -> Case:
    ops, offsets = fbgemm(batch.device), batch.offsets
    # Both go through a pad that has no gradient, or one that disagrees with every other contender's.
    pads = batch.can_pad and not backward
    peers = {
        "FBGEMM": ops and (lambda x: ops.jagged_softmax(x, offsets, batch.longest)[0]),
        "torch.nested": pads and (lambda x: batch.nested(x).softmax(1).values()),
        "padded": pads and (lambda x: batch.unpad(batch.pad(x, -math.inf).softmax(1))),
        "loop": batch.can_loop and (lambda x: batch.each(lambda rows: rows.softmax(0), x)),
        **batch.by_scatters(softmax_in_torch),
    }
    return batch.fold_case(
        "softmax", lambda x: segment_softmax(x, offsets), peers, 2 + 3 * backward, backward
    )
