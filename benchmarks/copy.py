"""Selecting sequences, with repeats."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks.batches import Batch, batches, row_index_in_torch
from benchmarks.harness import Case, with_backward
from njt_kernels.ops.copy import select_segments


def _select(values: Tensor, offsets: Tensor, index: Tensor, rows: int) -> Tensor:
    starts = offsets[index]
    selected = torch.nn.functional.pad((offsets[index + 1] - starts).cumsum(0), (1, 0))
    sequence, position = row_index_in_torch(selected, rows)
    return values.index_select(0, starts.index_select(0, sequence) + position)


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

    peers = batch.in_torch(_select, values, offsets, index, rows)
    peers |= batch.in_fbgemm(fbgemm_permute if values.shape[1] == 1 else fbgemm_select)
    yield batch.case("select", lambda: ours(values), peers, 2 * rows * values[0].nbytes)

    if values.is_floating_point():
        peers = {"torch": with_backward(lambda source: _select(source, offsets, index, rows), values)}
        for name, ops in batch.in_fbgemm(lambda ops: ops).items():
            peers[name] = with_backward(lambda source, ops=ops: fbgemm_select(ops(), source), values)
        yield batch.case("select and backward", with_backward(ours, values), peers)


def cases(device: torch.device) -> Iterator[Case]:
    for batch in batches(device):
        yield from _cases(batch)
