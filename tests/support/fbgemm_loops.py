"""FBGEMM's ops as loops over sequences, which share no code with njt. Malformed input raises `Malformed`."""

import itertools
import math

import torch


class Malformed(Exception):
    pass


def _need(condition):
    if not condition:
        raise Malformed


def _integers(tensor):
    _need(tensor.dim() == 1 and not tensor.is_floating_point() and tensor.dtype != torch.bool)
    return tensor.tolist()


def _spans(offsets, rows, whole=False):
    entries = _integers(offsets)
    _need(entries and entries == sorted(entries) and entries[0] >= 0 and entries[-1] <= rows)
    _need(not whole or (entries[0], entries[-1]) == (0, rows))
    return [range(*pair) for pair in itertools.pairwise(entries)]


def _spans_of_lengths(lengths, rows):
    entries = _integers(lengths)
    _need(min(entries, default=0) >= 0 and rows in (None, sum(entries)))
    return [range(*pair) for pair in itertools.pairwise([0, *itertools.accumulate(entries)])]


def _indices(index, count):
    _need(all(0 <= each < count for each in _integers(index)))
    return index.tolist()


def _take(values, spans, hint=None):
    _need(hint in (None, sum(map(len, spans))))
    return None if values is None else values[[row for span in spans for row in span]]


def _like(model, entries):
    _need(all(torch.iinfo(model.dtype).min <= each <= torch.iinfo(model.dtype).max for each in entries))
    return torch.tensor(entries, dtype=model.dtype)


def _lengths(model, spans):
    return _like(model, [len(span) for span in spans])


def _slots(levels, rows, sizes):
    """The padded index of each row that has one, for a padded tensor that starts with `sizes`."""
    _need(min(sizes) >= 0 and sizes[0] == len(_integers(levels[0])) - 1)
    slots = {sequence: (sequence,) for sequence in range(sizes[0])}
    counts = [*(len(_integers(offsets)) - 1 for offsets in levels[1:]), rows]
    for offsets, count, size in zip(levels, counts, sizes[1:], strict=True):
        spans = _spans(offsets, count)
        slots = {row: (*slot, at) for i, slot in slots.items() for at, row in enumerate(spans[i][:size])}
    return slots


def asynchronous_complete_cumsum(t_in):
    if t_in.is_floating_point() or t_in.is_complex():
        return torch.stack([t_in[..., :end].sum(-1) for end in range(t_in.shape[-1] + 1)], -1)
    rows = [t_in.tolist()] if t_in.dim() == 1 else t_in.tolist()
    sums = [each for row in rows for each in (0, *itertools.accumulate(row))]
    return _like(t_in, sums).view(*t_in.shape[:-1], t_in.shape[-1] + 1)


def asynchronous_inclusive_cumsum(t_in):
    return asynchronous_complete_cumsum(t_in.flatten())[1:].view(t_in.shape)


def asynchronous_exclusive_cumsum(t_in):
    return asynchronous_complete_cumsum(t_in.flatten()[:-1])[: t_in.numel()].view(t_in.shape)


def offsets_range(offsets, range_size):
    spans = _spans(torch.tensor([*_integers(offsets), range_size]), range_size, whole=True)
    return _like(offsets, [at for span in spans for at in range(len(span))])


def lengths_range(t_in, shape=None):
    _need(min(shape or [0]) >= 0)
    spans = _spans_of_lengths(t_in, None if shape is None else math.prod(shape))
    return _like(t_in, [at for span in spans for at in range(len(span))])


def jagged_to_padded_dense(values, offsets, max_lengths, padding_value=0):
    sizes = (len(_integers(offsets[0])) - 1, *max_lengths)
    slots = _slots(offsets, len(values), sizes)
    out = values.new_full((*sizes, *values.shape[1:]), padding_value)
    for row, slot in slots.items():
        out[slot] = values[row]
    return out


def jagged_1d_to_dense(values, offsets, max_sequence_length, padding_value=0):
    return jagged_to_padded_dense(values, [offsets], [max_sequence_length], padding_value)


def dense_to_jagged_forward(dense, x_offsets, total_L=None):
    rows, dims = max(_integers(x_offsets[-1]), default=0) if total_L is None else total_L, len(x_offsets) + 1
    slots = _slots(x_offsets, rows, dense.shape[:dims])
    out = dense.new_zeros(rows, *dense.shape[dims:])
    for row, slot in slots.items():
        out[row] = dense[slot]
    return out


def dense_to_jagged(dense, x_offsets, total_L=None):
    return dense_to_jagged_forward(dense, x_offsets, total_L), x_offsets


jagged_to_padded_dense_forward = jagged_to_padded_dense
jagged_to_padded_dense_backward = dense_to_jagged_forward
jagged_2d_to_dense = jagged_1d_to_dense


def jagged_dense_elementwise_add_jagged_output(x, offsets, y):
    return x + dense_to_jagged_forward(y, offsets, len(x)), offsets


def jagged_dense_dense_elementwise_add_jagged_output(x, offsets, y_0, y_1):
    return jagged_dense_elementwise_add_jagged_output(
        x + dense_to_jagged_forward(y_0, offsets, len(x)), offsets, y_1
    )


def jagged_dense_elementwise_add(x, offsets, y):
    _need(len(y) == len(_integers(offsets[0])) - 1)
    return jagged_to_padded_dense(x, offsets, y.shape[1 : len(offsets) + 1]) + y


def jagged_dense_elementwise_mul(x, offsets, y):
    out = torch.zeros_like(x)
    for row, slot in _slots(offsets, len(x), y.shape[: len(offsets) + 1]).items():
        out[row] = x[row] * y[slot]
    return out, offsets


def permute_1D_sparse_data(permute, lengths, values, weights=None, hint=None):
    spans = _spans_of_lengths(lengths.flatten(), len(values))
    chosen = [spans[i] for i in _indices(permute, len(spans))]
    return _lengths(lengths, chosen), _take(values, chosen, hint), _take(weights, chosen)


def jagged_index_select(values, lengths, indices, hint=None):
    _integers(lengths)
    return list(permute_1D_sparse_data(indices, lengths, values, None, hint)[1::-1])


def permute_2D_sparse_data(permute, lengths, values, weights=None, hint=None):
    _need(lengths.dim() == 2)
    features, batch = lengths.shape
    index = [feature * batch + sample for feature in _indices(permute, features) for sample in range(batch)]
    found, *rest = permute_1D_sparse_data(
        torch.tensor(index, dtype=torch.int64), lengths, values, weights, hint
    )
    return found.view(len(permute), batch), *rest


def keyed_jagged_index_select_dim1(values, lengths, offsets, indices, batch_size, weights=None, hint=None):
    spans = _spans_of_lengths(lengths, len(values))
    _need(list(map(len, spans)) == list(map(len, _spans(offsets, len(values), whole=True))))
    _need(batch_size >= 0 and (len(spans) % batch_size if batch_size else len(spans)) == 0)
    samples = _indices(indices, batch_size)
    chosen = [spans[first + i] for first in range(0, len(spans), batch_size or 1) for i in samples]
    results = [_take(values, chosen, hint), _lengths(lengths, chosen), _take(weights, chosen)]
    return results[: 2 if weights is None else 3]


def jagged_slice(values, lengths, start, slice_length):
    spans, starts = _spans_of_lengths(lengths, len(values)), _integers(start)
    _need(slice_length >= 0 and len(starts) == len(spans))
    _need(all(0 <= first <= len(span) for span, first in zip(spans, starts, strict=True)))
    chosen = [span[first : first + slice_length] for span, first in zip(spans, starts, strict=True)]
    return _take(values, chosen), _lengths(lengths, chosen)


def masked_select_jagged_1d(values, lengths, mask, check_length=False):
    _need(mask.shape == (len(values),) and mask.dtype == torch.bool)
    chosen = [[row for row in span if mask[row]] for span in _spans_of_lengths(lengths, len(values))]
    return _take(values, chosen), _lengths(lengths, chosen)


def _ad_order(count, batch_offsets, ads, broadcast):
    """For each feature, the input slot of each ad."""
    requests = _spans(batch_offsets, ads, whole=True)
    owners = len(requests) if broadcast else ads
    features = count // max(owners, 1)
    _need(features * owners == count)
    return [
        [
            b * features + t if broadcast else features * span.start + t * len(span) + a
            for b, span in enumerate(requests)
            for a in range(len(span))
        ]
        for t in range(features)
    ]


def reorder_batched_ad_lengths(lengths, batch_offsets, ads, broadcast=False, max_batch_size=0):
    _need(lengths.dim() == 1 and (max_batch_size == 0 or max_batch_size >= max(ads, 0)))
    order = _ad_order(len(lengths), batch_offsets, ads, broadcast)
    zeros = lengths.new_zeros(max(max_batch_size - ads, 0))
    return torch.cat([lengths[:0], *(part for slots in order for part in (lengths[slots], zeros))])


def reorder_batched_ad_indices(offsets, indices, reordered, batch_offsets, ads, broadcast=False, hint=-1):
    spans = _spans(offsets, len(indices), whole=True)
    chosen = [spans[slot] for slots in _ad_order(len(spans), batch_offsets, ads, broadcast) for slot in slots]
    _need(_integers(reordered) == [0, *itertools.accumulate(map(len, chosen))])
    return _take(indices, chosen, hint if broadcast and hint != -1 else None)


def segment_sum_csr(batch_size, csr_seg, values):
    values = values.flatten()
    _need(batch_size >= 0)
    spans = _spans(csr_seg, len(values) // batch_size if batch_size else math.inf)
    out = values.new_zeros(len(spans))
    for i, span in enumerate(spans):
        out[i] = values[span.start * batch_size : span.stop * batch_size].sum()
    return out


def _first_rows(offsets, rows, max_L):
    _need(max_L >= 0)
    return [list(span[:max_L]) for span in _spans(offsets, rows)]


def jagged_softmax(values, offsets, max_L):
    out = torch.zeros_like(values)
    for rows in _first_rows(offsets, len(values), max_L):
        out[rows] = values[rows].softmax(0)
    return out, offsets


def jagged_dense_bmm(x, offsets, y, max_L):
    segments, out = _first_rows(offsets, len(x), max_L), x.new_zeros(len(x), y.shape[2])
    _need(len(segments) == len(y))
    for rows, matrix in zip(segments, y, strict=True):
        out[rows] = x[rows] @ matrix
    return out, offsets


def jagged_jagged_bmm(x, y, offsets, max_L):
    segments = _first_rows(offsets, len(x), max_L)
    out = x.new_zeros(len(segments), x.shape[1], y.shape[1])
    for i, rows in enumerate(segments):
        out[i] = x[rows].T @ y[rows]
    return out


def batched_dense_vec_jagged_2d_mul(v, a, offsets):
    segments = _first_rows(offsets, len(a), v.shape[1])
    heads = max(len(v) // max(len(segments), 1), 1)
    _need(len(segments) * heads == len(v) and a.shape[1] % heads == 0)
    width = a.shape[1] // heads
    out = a.new_zeros(len(v), width)
    for i, (rows, head) in enumerate(itertools.product(segments, range(heads))):
        out[i] = v[i, : len(rows)] @ a[rows, head * width : (head + 1) * width]
    return out
