"""The product of two tensors with labelled dims, as in einsum, where either or both may be jagged."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from njt import terms
from njt.boundary import rows_of, unwrap, wrap
from njt.cropping import crop, crop_gradient
from njt.errors import Unsupported
from njt.layout import layout
from njt.operands import autocast, in_frame, widened, with_rows_along
from njt.reshaping import padded_strides
from njt.sizes import holds, is_one
from njt.structure import Frame, Ragged, Size
from njt.tensor import JaggedTensor
from njt.terms import ROWS, Labels, Term, among, without
from njt_kernels.ops.padding import pad
from njt_kernels.ops.pairs import pair_scores, sum_over_keys

# By the label of a merged dim: its axes, and their sizes.
_Merged = dict[Hashable, tuple[str, list[Size]]]
# By label: the ragged dims that are stored at their padded size.
_Columns = dict[Hashable, Ragged]
_MERGED_DIFFERENTLY = "their batch or ragged dims are merged in different ways"


class _Jagged(NamedTuple):
    """An operand that has no merged dim."""

    tensor: JaggedTensor
    labels: Labels

    @property
    def batch(self) -> Hashable:
        return self.labels[self.tensor._frame.layout.batch]

    @property
    def ragged(self) -> Hashable:
        return self.labels[self.tensor._frame.layout.ragged]

    @property
    def columns(self) -> _Columns:
        own, _, columns = self.tensor._frame
        return {} if own.column is None or columns is None else {self.labels[own.column]: columns}

    def term(self, values: Tensor) -> Term:
        stored = without(self.labels, [self.batch, self.ragged])
        return Term(values, [ROWS, *stored]).squeezed([ROWS, *self.columns])


def contract(
    a: Tensor,
    a_labels: Sequence[Any],
    b: Tensor,
    b_labels: Sequence[Any],
    out: Sequence[Any],
    broadcast: Any = None,
) -> Tensor:
    """Multiply, and sum over the labels that `out` lacks. If given, only `broadcast` labels broadcast."""
    shared = among(list(a_labels), list(b_labels))
    for label in shared:
        may_broadcast = broadcast is None or label in broadcast
        _require_same_size(a, a_labels.index(label), b, b_labels.index(label), may_broadcast)
    if without(shared, list(out)):
        a, b = autocast(a, b)
    operands = Term(a, list(a_labels)), Term(b, list(b_labels))
    merged = _merged_labels(operands)
    kept = _axis_labels(out, merged)
    x, y = sorted((_unmerged(each, merged) for each in operands), key=lambda each: _precedence(each, kept))
    if isinstance(x, Term):
        return terms.einsum(*operands, list(out)).tensor
    result = _as_attention(x, y, kept) if isinstance(y, _Jagged) else None
    return _merged_again(_product(x, y, kept) if result is None else result, out, merged)


def _require_same_size(a: Tensor, a_dim: int, b: Tensor, b_dim: int, may_broadcast: bool) -> None:
    """Two ragged dims are left to compare their lengths."""
    sides = ((a, a_dim), (b, b_dim))
    dense = [x.shape[dim] for x, dim in sides if type(x) is not JaggedTensor or x._frame.layout.is_dense(dim)]
    if (
        dense
        and not (may_broadcast and any(map(is_one, dense)))
        and not holds(a.shape[a_dim] == b.shape[b_dim])
    ):
        raise Unsupported("their sizes do not match")


def _merged_labels(operands: Sequence[Term]) -> _Merged:
    merged: _Merged = {}
    for x, labels in operands:
        if isinstance(x, JaggedTensor):
            own, sizes = x._frame.layout, x._frame.axis_sizes(x._values)
            for label, axes, slots in zip(labels, own.dims, own.slots, strict=True):
                if len(axes) > 1 and merged.setdefault(label, (axes, [sizes[i] for i in slots]))[0] != axes:
                    raise Unsupported(_MERGED_DIFFERENTLY)
    return merged


def _axis_labels(labels: Sequence[Hashable], merged: _Merged) -> Labels:
    """With a label for each axis of a merged dim."""
    parts = {label: [(label, i) for i in range(len(axes))] for label, (axes, _) in merged.items()}
    return [part for label in labels for part in parts.get(label, [label])]


def _unmerged(operand: Term, merged: _Merged) -> Term | _Jagged:
    x, labels = operand.tensor, _axis_labels(operand.labels, merged)
    if isinstance(x, JaggedTensor):
        own = x._frame.layout
        if len(labels) != len(own.axes):
            raise Unsupported(_MERGED_DIFFERENTLY)
        return _Jagged(wrap(unwrap(x), x._frame.laid_out(own.unmerged())) if own.merged else x, labels)
    for dim, label in reversed(list(enumerate(operand.labels))):
        if label in merged:
            _, sizes = merged[label]
            x = x.unflatten(dim, [1] * len(sizes) if is_one(x.shape[dim]) else sizes)
    return Term(x, labels)


def _merged_again(result: Tensor, out: Sequence[Hashable], merged: _Merged) -> Tensor:
    counts = [len(merged[label][0]) if label in merged else 1 for label in out]
    if len(counts) == result.dim():
        return result
    if not isinstance(result, JaggedTensor):
        for dim, count in enumerate(counts):
            result = result.flatten(dim, dim + count - 1)
        return result
    axes = iter(result._frame.layout.dims)
    new = layout("".join(next(axes) for _ in range(count)) for count in counts)
    if new.column is not None and new.dims[new.column] != "s":
        raise Unsupported("the result would merge a second ragged dim with another dim")
    values = unwrap(result).contiguous()
    frame = result._frame.laid_out(new)
    return wrap(values, frame, padded_strides(frame, values))


def _precedence(x: Term | _Jagged, out: Labels) -> tuple[int, int]:
    """The operand whose rows the result is computed along comes first."""
    if isinstance(x, Term):
        return 2, 0
    return not x.columns, out.index(x.ragged) if x.ragged in out else len(out)


def _result(term: Term, x: _Jagged, labels: Labels, rows: Ragged, columns: _Columns) -> tuple[Tensor, Frame]:
    """The values and the frame of a result over the sequences of x."""
    axes = {x.batch: "b", x.ragged: "t", **dict.fromkeys(columns, "s")}
    frame = Frame(layout(axes.get(label, "d") for label in labels), rows, *columns.values())
    return term.ordered([ROWS, *without(labels, [x.batch, x.ragged])]), frame


def _as_attention(x: _Jagged, y: _Jagged, out: Labels) -> Tensor | None:
    """`q @ k.mT` and `weights @ v`, for which `_product` would pad y."""
    if y.columns or y.batch != x.batch or x.ragged in y.labels or not {x.batch, x.ragged} <= set(out):
        return None
    rows, keys, key = x.tensor._frame.rows, y.tensor._frame.rows, y.ragged
    a, b = x.term(unwrap(x.tensor)), y.term(unwrap(y.tensor))
    heads = among(among(out, a.labels), b.labels)
    a_rest, b_rest = without(a.labels[1:], heads), without(b.labels[1:], heads)
    is_scoring = not x.columns and key in without(out, x.labels) and set(a_rest) == set(b_rest)
    if is_scoring and holds(rows.batch == keys.batch):
        q, k = a.grouped([ROWS], heads, a_rest), b.grouped([ROWS], heads, a_rest)
        product = pair_scores(q, k, rows.offsets, keys.offsets, keys.max_length)
        added, sizes, columns = [key], [keys.max_length], {key: keys}
    elif list(x.columns) == a_rest == [key] and key not in out and set(b_rest) <= set(out):
        x.columns[key].joined(keys)
        weights, v = a.grouped([ROWS], heads, a_rest), b.grouped([ROWS], heads, b_rest)
        product = sum_over_keys(weights, v, rows.offsets, keys.offsets, rows.rows)
        added, sizes, columns = b_rest, b.sizes(b_rest), {}
    else:
        return None
    term = Term(product.reshape(rows.rows, *a.sizes(heads), *sizes), [ROWS, *heads, *added])
    return wrap(*_result(term, x, out, rows, columns))


def _product(x: _Jagged, y: Term | _Jagged, out: Labels) -> Tensor:
    batch, ragged, columns = x.batch, x.ragged, x.columns
    rows = x.tensor._frame.rows
    if isinstance(y, Term):
        second = _dense_operand(y, x, out)
    else:
        second, rows, columns = _jagged_operand(y, x)
    first, second = _to_width(x.term(rows_of(x.tensor)), columns), _to_width(second, columns)
    dense = among(without(out, [batch, ragged]), first.labels + second.labels)
    kept = {label: each for label, each in columns.items() if label in out}
    if len(kept) > 1:
        raise Unsupported("the result would have three ragged dims")
    if ROWS in second.labels and batch in out and ragged not in out:
        sums = terms.summed_over_rows(first, second, rows, batch, dense).ordered(out)
        axes = {batch: "b", **dict.fromkeys(kept, "t")}
        return (
            in_frame(sums, Frame(layout(axes.get(each, "d") for each in out), *kept.values()))
            if kept
            else sums
        )
    if batch in second.labels:
        product = terms.by_segment(first, second, rows.offsets, batch, dense)
    elif ragged in second.labels:
        product = terms.by_position(first, second, rows, ragged, dense)
    elif batch in out or ragged in out:
        product = terms.einsum(first, second, [ROWS, *dense])
    else:
        return terms.einsum(first, second, dense).ordered(out)
    summed = without([batch, ragged], out)
    values, frame = _result(product, x, summed + out, rows, kept)
    result = wrap(crop_gradient(values, frame), frame)
    return result.sum(list(range(len(summed)))) if summed else result


def _dense_operand(y: Term, x: _Jagged, out: Labels) -> Term:
    """By row, by sequence, by position or shared."""
    y = y.squeezed([])
    for label, columns in x.columns.items():
        if label in y.labels and x.batch in y.labels:
            real = Term(columns.mask(), [x.batch, label]).ordered(y.labels)
            y = y._replace(tensor=torch.where(real, y.tensor, y.tensor.new_zeros(())))
    others = without(y.labels, [x.batch, x.ragged])
    has_matrices = without(others, x.labels) and without(among(others, x.labels), out)
    if x.ragged not in y.labels or (has_matrices and x.batch not in y.labels and x.ragged in out):
        return y
    frame = Frame(layout("bt" + "d" * len(others)), x.tensor._frame.rows)
    return Term(crop(y.ordered([x.batch, x.ragged, *others]), frame), [ROWS, *others])


def _jagged_operand(y: _Jagged, x: _Jagged) -> tuple[Term, Ragged, _Columns]:
    """By row or by sequence; and the rows and columns of the two operands together."""
    if y.batch != x.batch:
        raise Unsupported("the product would pair rows of different sequences")
    if x.ragged in y.labels:
        y = y._replace(tensor=with_rows_along(y.tensor, y.labels.index(x.ragged)))
    rows, y_rows = x.tensor._frame.rows, y.tensor._frame.rows
    term, columns = y.term(rows_of(y.tensor)), _joined(x.columns, y.columns)
    if y.ragged == x.ragged:
        return term, rows.joined(y_rows), columns
    if x.ragged in term.labels:
        raise Unsupported("a dense dim of one operand meets the ragged dim of the other")
    if not holds(y_rows.batch == rows.batch):
        raise Unsupported("their batch sizes differ")
    columns = _joined(columns, {y.ragged: y_rows})
    padded = pad(term.tensor, y_rows.offsets, columns[y.ragged].max_length)
    return Term(padded, [x.batch, y.ragged, *term.labels[1:]]), rows, columns


def _joined(a: _Columns, b: _Columns) -> _Columns:
    return a | {label: a[label].joined(each) if label in a else each for label, each in b.items()}


def _to_width(term: Term, columns: _Columns) -> Term:
    tensor = term.tensor
    for label in among(term.labels, list(columns)):
        tensor = widened(tensor, term.labels.index(label), columns[label].max_length)
    return term._replace(tensor=tensor)
