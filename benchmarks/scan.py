"""Running sums within segments."""

from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.batches import FOLDS, Batch, batches
from benchmarks.harness import Case
from njt_kernels.ops.scan import segment_cumsum


def cases(device: torch.device) -> Iterator[Case]:
    return map(_case, batches(FOLDS, device))


def _case(batch: Batch) -> Case:
    starts = batch.offsets[batch.sequence]

    def less_start(x: Tensor) -> Tensor:
        """One scan of all rows, which lets a NaN and rounding errors cross segments."""
        sums = x.T.cumsum(1, dtype=torch.float32).T
        return (sums - (sums - x)[starts]).to(x.dtype)

    peers = {
        "one scan": less_start,
        "padded": batch.can_pad and (lambda x: batch.unpad(batch.pad(x).cumsum(1))),
        "loop": batch.can_loop and (lambda x: batch.each(lambda rows: rows.cumsum(0), x)),
    }
    return batch.fold_case("cumsum", lambda x: segment_cumsum(x, batch.offsets), peers, 2, backward=False)
