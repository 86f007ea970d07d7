"""Selecting sequences, with repeats."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks.batches import COPIES, Batch, batches, select_in_torch
from benchmarks.harness import Case, fbgemm, with_backward
from njt_kernels.ops.copy import select_segments


def _cases(batch: Batch) -> Iterator[Case]:
    values, offsets, lengths, size = batch.values, batch.offsets, batch.lengths, len(batch.lengths)
    index = torch.randint(0, size, (size,), device=values.device)
    index[0] = lengths.argmax()
    rows, narrow_index = int(lengths[index].sum()), index.int()

    def ours(source: Tensor) -> Tensor:
        return select_segments(source, offsets, index, rows)[0]

    def fbgemm_select(ops: Any, source: Tensor = values) -> Tensor:
        return ops.jagged_index_select(source, lengths, index, rows)[0]

    def fbgemm_permute(ops: Any) -> Tensor:
        return ops.permute_1D_sparse_data(narrow_index, lengths, values.view(-1), None, rows)[1].unsqueeze(1)

    peers = batch.in_torch(select_in_torch, values, offsets, index, rows)
    peers |= batch.in_fbgemm(fbgemm_permute if values.shape[1] == 1 else fbgemm_select)
    yield batch.case("select", lambda: ours(values), peers, 2 * rows * values[0].nbytes)

    if values.is_floating_point():
        peers = {"torch": with_backward(lambda source: select_in_torch(source, offsets, index, rows), values)}
        if ops := fbgemm(batch.device):
            peers["FBGEMM"] = with_backward(functools.partial(fbgemm_select, ops), values)
        yield batch.case("select and backward", with_backward(ours, values), peers)


def cases(device: torch.device) -> Iterator[Case]:
    for batch in batches(COPIES, device):
        yield from _cases(batch)
