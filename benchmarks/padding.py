"""Padding, unpadding and adding a dense tensor."""

from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.batches import COPIES, Batch, batches, row_index_in_torch
from benchmarks.harness import Case, fbgemm, random, with_backward
from njt_kernels.ops.offsets import lengths_to_offsets
from njt_kernels.ops.padding import combine, pad, unpad


def _pad_by_gather(values: Tensor, offsets: Tensor, length: int) -> Tensor:
    rows = offsets[:-1, None] + torch.arange(length, device=values.device)
    return torch.where((rows < offsets[1:, None])[..., None], values[rows.clamp(max=len(values) - 1)], 0)


def _pad_by_scatter(values: Tensor, offsets: Tensor, length: int) -> Tensor:
    sequence, position = row_index_in_torch(offsets, len(values))
    padded = values.new_zeros((len(offsets) - 1) * length, values.shape[1])
    return padded.index_copy_(0, sequence * length + position, values).unflatten(0, (-1, length))


def _unpad(dense: Tensor, offsets: Tensor, rows: int) -> Tensor:
    sequence, position = row_index_in_torch(offsets, rows)
    return dense.flatten(0, 1).index_select(0, sequence * dense.shape[1] + position)


def _add(values: Tensor, offsets: Tensor, dense: Tensor) -> Tensor:
    return _unpad(dense, offsets, values.shape[0]).add_(values)


def _add_table(values: Tensor, offsets: Tensor, table: Tensor) -> Tensor:
    return table[0].index_select(0, row_index_in_torch(offsets, len(values))[1]).add_(values)


def _forward(batch: Batch, dense: Tensor) -> Iterator[Case]:
    values, offsets, longest, rows = batch.values, batch.offsets, batch.longest, len(batch.values)
    aten = torch.ops.aten
    nested = torch.nested.nested_tensor_from_jagged(values, offsets, max_seqlen=longest)
    peers = {
        **batch.in_torch(_pad_by_gather if values.is_cuda else _pad_by_scatter, values, offsets, longest),
        **batch.in_fbgemm(lambda ops: ops.jagged_to_padded_dense(values, [offsets], [longest])),
        "aten": lambda: aten._jagged_to_padded_dense_forward(values, [offsets], [longest]),
        "torch.nested": lambda: nested.to_padded_tensor(0),
    }
    yield batch.case("pad", lambda: pad(values, offsets, longest), peers, values.nbytes + dense.nbytes)

    peers = {
        **batch.in_torch(_unpad, dense, offsets, rows),
        **batch.in_fbgemm(lambda ops: ops.dense_to_jagged(dense, [offsets], rows)[0]),
        "aten": lambda: aten._padded_dense_to_jagged_forward(dense, [offsets], rows),
    }
    yield batch.case("unpad", lambda: unpad(dense, offsets, rows), peers, 2 * values.nbytes)

    def from_lengths() -> Tensor:
        return torch.nn.functional.pad(batch.lengths.cumsum(0), (1, 0))

    peers = {
        **batch.in_fbgemm(
            lambda ops: ops.dense_to_jagged(dense, [ops.asynchronous_complete_cumsum(batch.lengths)], rows)[0]
        ),
        "torch": lambda: _unpad(dense, from_lengths(), rows),
        "aten": lambda: aten._padded_dense_to_jagged_forward(dense, [from_lengths()], rows),
    }
    yield batch.case(
        "unpad, fresh offsets", lambda: unpad(dense, lengths_to_offsets(batch.lengths, rows), rows), peers
    )

    peers = {
        **batch.in_torch(_add, values, offsets, dense),
        **batch.in_fbgemm(
            lambda ops: ops.jagged_dense_elementwise_add_jagged_output(values, [offsets], dense)[0]
        ),
        "aten": lambda: aten._padded_dense_to_jagged_forward(dense, [offsets], rows).add_(values),
    }
    yield batch.case("add dense", lambda: combine(values, offsets, dense, "add"), peers, 3 * values.nbytes)


def _backward(batch: Batch, dense: Tensor) -> Iterator[Case]:
    values, offsets, longest = batch.values, batch.offsets, batch.longest
    ours = with_backward(lambda rows: pad(rows, offsets, longest), values)
    peers = {"torch": with_backward(lambda rows: _pad_by_scatter(rows, offsets, longest), values)}
    if ops := fbgemm(batch.device):
        peers["FBGEMM"] = with_backward(lambda x: ops.jagged_to_padded_dense(x, [offsets], [longest]), values)
    yield batch.case("pad and backward", ours, peers)

    ours = with_backward(lambda rows, table: combine(rows, offsets, table, "add"), values, dense[:1])
    peers = {"torch": with_backward(lambda rows, table: _add_table(rows, offsets, table), values, dense[:1])}
    case = batch.case("add position table and backward", ours, peers)
    # The peer sums 16-bit gradients in 16 bits.
    case.tolerance = 0.2 if values.itemsize < 4 else None
    yield case


def cases(device: torch.device) -> Iterator[Case]:
    for batch in batches(COPIES, device):
        shape = len(batch.lengths), batch.longest, batch.values.shape[1]
        dense = random(shape, batch.values.dtype, device)
        yield from _forward(batch, dense)
        if dense.is_floating_point():
            yield from _backward(batch, dense)
