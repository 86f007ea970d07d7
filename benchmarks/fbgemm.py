"""Each of FBGEMM's ops through `torch.ops.njt`, beside FBGEMM, on offsets that njt has not seen before."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import njt  # noqa: F401
from benchmarks import harness
from benchmarks.batches import COPIES, Batch, batches

Arguments = dict[str, tuple[Any, ...]]
_FEATURES = 8
_WITH_BACKWARD = ("jagged_to_padded_dense", "jagged_index_select", "jagged_softmax")


def _on_rows(batch: Batch) -> Arguments:
    values, lengths, offsets, longest = batch.values, batch.lengths, batch.offsets.clone(), batch.longest
    (rows, width), size = values.shape, len(lengths)
    like = functools.partial(harness.random, dtype=values.dtype, device=values.device)
    dense, index = like((size, longest, width)), torch.randint_like(lengths, size)
    arguments: Arguments = {
        "jagged_to_padded_dense": (values, [offsets], [longest]),
        "dense_to_jagged": (dense, [offsets], rows),
        "jagged_dense_elementwise_add": (values, [offsets], dense),
        "jagged_dense_elementwise_add_jagged_output": (values, [offsets], dense),
        "jagged_dense_dense_elementwise_add_jagged_output": (values, [offsets], dense, dense),
        "jagged_dense_elementwise_mul": (values, [offsets], dense),
        "jagged_index_select": (values, lengths, index, int(lengths[index].sum())),
        "segment_sum_csr": (width, offsets, values.flatten()),
    }
    if values.dtype == torch.float32 and width <= 128:
        arguments |= {
            "jagged_softmax": (values, offsets, longest),
            "jagged_dense_bmm": (values, offsets, like((size, width, 16)), longest),
            "jagged_jagged_bmm": (values, like((rows, 16)), offsets, longest),
            "batched_dense_vec_jagged_2d_mul": (like((size, longest)), values, offsets),
        }
    return arguments


def _on_ids(batch: Batch) -> Arguments:
    ids, lengths, offsets = batch.values[:, 0].contiguous(), batch.lengths, batch.offsets.clone()
    rows, size, device = len(ids), len(lengths), ids.device
    ads = size // _FEATURES
    order, samples = (torch.randperm(count, device=device).int() for count in (size, ads))
    requests = torch.arange(0, ads + 1, 4, device=device, dtype=torch.int32)
    reordered = torch.ops.njt.reorder_batched_ad_lengths(lengths, requests, ads)
    reordered = torch.ops.njt.asynchronous_complete_cumsum(reordered)
    features = torch.randperm(_FEATURES, device=device).int()
    return {
        **{f"asynchronous_{kind}_cumsum": (lengths,) for kind in ("complete", "inclusive", "exclusive")},
        "offsets_range": (offsets[:-1], rows),
        "lengths_range": (lengths, [rows]),
        "permute_1D_sparse_data": (order, lengths, ids, None, rows),
        "permute_2D_sparse_data": (features, lengths.view(_FEATURES, ads), ids, None, rows),
        "keyed_jagged_index_select_dim1": (ids, lengths, offsets, samples, ads, None, rows),
        "reorder_batched_ad_lengths": (lengths, requests, ads),
        "reorder_batched_ad_indices": (offsets, ids, reordered, requests, ads),
        "jagged_slice": (ids, lengths, lengths // 4, batch.longest // 4),
        "masked_select_jagged_1d": (ids, lengths, torch.rand(rows, device=device) < 0.5),
    }


def _call(ops: Any, name: str, *arguments: Any) -> list[Tensor]:
    results = getattr(ops, name)(*arguments)
    if isinstance(results, Tensor):
        return [results]
    return [each for each in results if isinstance(each, Tensor)]


def _with_backward(ops: Any, name: str, values: Tensor, *rest: Any) -> harness.Call:
    return harness.with_backward(lambda source: _call(ops, name, source, *rest)[0], values)


def cases(device: torch.device) -> Iterator[harness.Case]:
    peer = harness.fbgemm(device)
    for batch in batches(COPIES, device):
        arguments = _on_rows(batch) | (_on_ids(batch) if batch.values.shape[1] in (1, 64) else {})
        for name, given in arguments.items():
            ours = functools.partial(_call, torch.ops.njt, name, *given)
            case = batch.case(name, ours, batch.in_fbgemm(lambda ops, n=name, g=given: _call(ops, n, *g)))
            # FBGEMM sums in the dtype of the values.
            case.tolerance = float("inf") if name == "segment_sum_csr" and given[2].itemsize < 4 else None
            yield case
            if name in _WITH_BACKWARD and batch.values.dtype == torch.float32:
                peers = {"FBGEMM": _with_backward(peer, name, *given)} if peer else {}
                yield batch.case(f"{name} and backward", _with_backward(torch.ops.njt, name, *given), peers)
