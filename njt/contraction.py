"""The product of two tensors with labelled dims, as in einsum, where either or both may be jagged."""

import math
import string
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from njt.boundary import rows_of, unwrap, wrap
from njt.cropping import crop, crop_gradient
from njt.errors import Unsupported
from njt.layout import layout
from njt.operands import in_frame, widened, with_rows_along
from njt.scores import mixed, scores
from njt.sizes import holds, is_one
from njt.structure import Frame, Ragged
from njt.tensor import JaggedTensor
from njt_kernels.ops.matmul import segment_matmul, segment_outer
from njt_kernels.ops.padding import pad

Labels = list[Hashable]
_ROWS = "rows"


class _Term(NamedTuple):
    """A plain tensor with a label for each dim."""

    tensor: Tensor
    labels: Labels

    def sizes(self, labels: Labels) -> list[Any]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def grouped(self, *groups: Labels) -> Tensor:
        """With one dim for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        return self.tensor.permute(order).reshape([math.prod(self.sizes(group)) for group in groups])

    def ordered(self, labels: Labels) -> Tensor:
        """With these dims, of size 1 where it lacks them."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return self.tensor.permute(order)[
            tuple(slice(None) if each in self.labels else None for each in labels)
        ]

    def only(self, labels: Labels) -> "_Term":
        """Summed over every other label."""
        extra = [dim for dim, label in enumerate(self.labels) if label not in labels]
        kept = [label for label in self.labels if label in labels]
        return _Term(self.tensor.sum(extra), kept) if extra else self

    def squeezed(self, keep: Labels) -> "_Term":
        """A dim of size 1 broadcasts, which is the same as not being there."""
        ones = [
            dim for dim, each in enumerate(self.labels) if each not in keep and is_one(self.tensor.shape[dim])
        ]
        return _Term(
            self.tensor.squeeze(ones), [each for dim, each in enumerate(self.labels) if dim not in ones]
        )


def contract(
    a: Tensor,
    a_labels: Sequence[Any],
    b: Tensor,
    b_labels: Sequence[Any],
    out: Sequence[Any],
    broadcast: Any = None,
) -> Tensor:
    """Multiply, and sum over the labels that `out` lacks. If given, only `broadcast` labels broadcast."""
    operands = [(a, list(a_labels)), (b, list(b_labels))]
    for label in set(a_labels) & set(b_labels):
        _require_same_size(
            a, a_labels.index(label), b, b_labels.index(label), broadcast is None or label in broadcast
        )
    if not any(isinstance(each, JaggedTensor) for each in (a, b)):
        return _einsum(_Term(*operands[0]), _Term(*operands[1]), list(out)).tensor
    parts = _merged_labels(operands)
    (x, x_labels), (y, y_labels) = sorted(
        (_unmerged(*each, parts) for each in operands),
        key=lambda each: _precedence(each[0], each[1], list(out)),
    )
    kept = [part for label in out for part in _parts(label, parts)]
    result = _as_attention(x, x_labels, y, y_labels, kept)
    if result is None:
        result = _contract(x, x_labels, y, y_labels, kept)
    for dim, label in enumerate(out):
        if label in parts:
            result = result.flatten(dim, dim + len(parts[label][0]) - 1)
    return result


def _require_same_size(a: Tensor, a_dim: int, b: Tensor, b_dim: int, may_broadcast: bool) -> None:
    sides = ((a, a_dim), (b, b_dim))
    dense = [not isinstance(x, JaggedTensor) or x._frame.layout.is_dense(dim) for x, dim in sides]
    ones = [is_one(x.shape[dim]) for x, dim in sides]
    if not any(dense) or (may_broadcast and (True, True) in zip(dense, ones, strict=True)):
        return
    if not holds(a.shape[a_dim] == b.shape[b_dim]):
        raise Unsupported("their sizes do not match")


def _merged_labels(operands: list[tuple[Tensor, Labels]]) -> dict[Hashable, tuple[str, list[Any]]]:
    """The axes and their sizes for each label of a merged dim."""
    parts: dict[Hashable, tuple[str, list[Any]]] = {}
    for x, labels in operands:
        if isinstance(x, JaggedTensor):
            own, sizes = x._frame.layout, x._frame.axis_sizes(x._values)
            for label, axes, slots in zip(labels, own.dims, own.slots, strict=True):
                if (
                    len(axes) > 1
                    and parts.setdefault(label, (axes, [sizes[each] for each in slots]))[0] != axes
                ):
                    raise Unsupported("their batch or ragged dims are merged in different ways")
    return parts


def _parts(label: Hashable, parts: dict[Hashable, tuple[str, list[Any]]]) -> Labels:
    return [(label, i) for i in range(len(parts[label][0]))] if label in parts else [label]


def _unmerged(x: Tensor, labels: Labels, parts: dict[Hashable, tuple[str, list[Any]]]) -> tuple[Any, Labels]:
    if not parts:
        return x, labels
    labels_of_axes = [part for label in labels for part in _parts(label, parts)]
    if isinstance(x, JaggedTensor):
        if len(labels_of_axes) != len(x._frame.layout.axes):
            raise Unsupported("their batch or ragged dims are merged in different ways")
        return wrap(unwrap(x), x._frame.laid_out(x._frame.layout.unmerged())), labels_of_axes
    for dim in reversed(range(len(labels))):
        if labels[dim] in parts:
            sizes = parts[labels[dim]][1]
            x = x.unflatten(dim, [1] * len(sizes) if is_one(x.shape[dim]) else sizes)
    return x, labels_of_axes


def _precedence(x: Tensor, labels: Labels, out: Labels) -> tuple[int, int]:
    """The operand whose rows the result is computed along comes first."""
    if not isinstance(x, JaggedTensor):
        return 2, 0
    ragged = labels[x._frame.layout.ragged]
    return x._frame.columns is None, out.index(ragged) if ragged in out else len(out)


def _stored(x: JaggedTensor, labels: Labels, values: Tensor) -> _Term:
    own = x._frame.layout
    term = _Term(
        values, [_ROWS, *(each for each, axis in zip(labels, own.dims, strict=True) if axis in "ds")]
    )
    return term.squeezed([_ROWS] if own.column is None else [_ROWS, labels[own.column]])


def _as_attention(
    x: JaggedTensor, x_labels: Labels, y: Tensor, y_labels: Labels, out: Labels
) -> Tensor | None:
    """`q @ k.mT` and `weights @ v`, for which `_contract` would keep a padded copy of y."""
    if not isinstance(y, JaggedTensor) or y._frame.columns is not None:
        return None
    (own, rows, columns), (theirs, keys, _) = x._frame, y._frame
    batch, ragged, key = x_labels[own.batch], x_labels[own.ragged], y_labels[theirs.ragged]
    if y_labels[theirs.batch] != batch or ragged in y_labels or not {batch, ragged} <= set(out):
        return None
    a, b = _stored(x, x_labels, unwrap(x)), _stored(y, y_labels, unwrap(y))
    heads = [label for label in out if label in a.labels and label in b.labels]
    a_rest, b_rest = ([label for label in term.labels[1:] if label not in heads] for term in (a, b))
    axes = {batch: "b", ragged: "t"}
    if (
        columns is None
        and key in out
        and key not in x_labels
        and set(a_rest) == set(b_rest)
        and holds(rows.batch == keys.batch)
    ):
        product = scores(a.grouped([_ROWS], heads, a_rest), b.grouped([_ROWS], heads, a_rest), rows, keys)
        added, sizes, axes[key] = [key], [keys.max_length], "s"
    elif columns is not None and a_rest == [key] and key not in out and set(b_rest) <= set(out):
        columns.joined(keys)
        product = mixed(a.grouped([_ROWS], heads, a_rest), b.grouped([_ROWS], heads, b_rest), rows, columns)
        added, sizes = b_rest, b.sizes(b_rest)
    else:
        return None
    term = _Term(product.reshape(rows.rows, *a.sizes(heads), *sizes), [_ROWS, *heads, *added])
    values = term.ordered([_ROWS, *(label for label in out if label not in (batch, ragged))])
    return wrap(
        values, Frame(layout(axes.get(label, "d") for label in out), rows, keys if key in out else None)
    )


def _contract(x: JaggedTensor, x_labels: Labels, y: Tensor, y_labels: Labels, out: Labels) -> Tensor:
    own, rows, _ = x._frame
    batch, ragged = x_labels[own.batch], x_labels[own.ragged]
    columns = {x_labels[own.column]: x._frame.columns} if own.column is not None and x._frame.columns else {}
    first = _stored(x, x_labels, rows_of(x))
    second, rows = _second(y, y_labels, batch, ragged, rows, columns)
    first, second = (_to_width(each, columns) for each in (first, second))
    dense = [label for label in out if label not in (batch, ragged) and label in first.labels + second.labels]
    kept_columns = [(label, each) for label, each in columns.items() if label in out]
    if len(kept_columns) > 1:
        raise Unsupported("the result would have three ragged dims")
    if _ROWS in second.labels and batch in out and ragged not in out:
        result = _sum_rows(first, second, rows, batch, dense).ordered(out)
        if not kept_columns:
            return result
        ((label, kept),) = kept_columns
        return in_frame(result, Frame(layout({batch: "b", label: "t"}.get(each, "d") for each in out), kept))
    if batch not in second.labels and batch not in out and ragged not in out:
        return _einsum(first, second, dense).ordered(out)
    product = (
        _by_sequence(first, second, rows, batch, dense)
        if batch in second.labels
        else _einsum(first, second, [_ROWS, *dense])
    )
    labels = [*(each for each in (batch, ragged) if each not in out), *out]
    axes = {batch: "b", ragged: "t", **{label: "s" for label, _ in kept_columns}}
    frame = Frame(layout(axes.get(each, "d") for each in labels), rows, *(each for _, each in kept_columns))
    values = product.ordered([_ROWS, *(each for each in labels if each not in (batch, ragged))])
    result = wrap(crop_gradient(values, frame), frame)
    return result.sum(list(range(len(labels) - len(out)))) if len(labels) > len(out) else result


def _second(
    y: Tensor,
    labels: Labels,
    batch: Hashable,
    ragged: Hashable,
    rows: Ragged,
    columns: dict[Hashable, Ragged],
) -> tuple[_Term, Ragged]:
    """The other operand: by row, by sequence or shared. Its own ragged dims are added to `columns`."""
    if not isinstance(y, JaggedTensor):
        term = _Term(y, labels).squeezed([])
        for label, each in columns.items():
            if label in term.labels and batch in term.labels:
                real = _Term(each.mask(), [batch, label]).ordered(term.labels)
                term = _Term(torch.where(real, term.tensor, term.tensor.new_zeros(())), term.labels)
        if ragged not in term.labels:
            return term, rows
        others = [label for label in term.labels if label not in (batch, ragged)]
        frame = Frame(layout("bt" + "d" * len(others)), rows)
        return _Term(crop(term.ordered([batch, ragged, *others]), frame), [_ROWS, *others]), rows
    if labels[y._frame.layout.batch] != batch:
        raise Unsupported("the product would pair rows of different sequences")
    if ragged in labels:
        y = with_rows_along(y, labels.index(ragged))
    own, y_rows, y_columns = y._frame
    if own.column is not None and y_columns is not None:
        _note_column(columns, labels[own.column], y_columns)
    term = _stored(y, labels, rows_of(y))
    if labels[own.ragged] == ragged:
        return term, rows.joined(y_rows)
    if ragged in term.labels:
        raise Unsupported("a dense dim of one operand meets the ragged dim of the other")
    if not holds(y_rows.batch == rows.batch):
        raise Unsupported("their batch sizes differ")
    width = _note_column(columns, labels[own.ragged], y_rows).max_length
    return _Term(pad(term.tensor, y_rows.offsets, width), [batch, labels[own.ragged], *term.labels[1:]]), rows


def _note_column(columns: dict[Hashable, Ragged], label: Hashable, ragged: Ragged) -> Ragged:
    columns[label] = columns[label].joined(ragged) if label in columns else ragged
    return columns[label]


def _to_width(term: _Term, columns: dict[Hashable, Ragged]) -> _Term:
    tensor = term.tensor
    for label in columns.keys() & set(term.labels):
        tensor = widened(tensor, term.labels.index(label), columns[label].max_length)
    return _Term(tensor, term.labels)


def _einsum(a: _Term, b: _Term, out: Labels) -> _Term:
    letters = dict(zip(dict.fromkeys(a.labels + b.labels), string.ascii_letters, strict=False))
    first, second, result = (
        "".join(letters[each] for each in labels) for labels in (a.labels, b.labels, out)
    )
    return _Term(torch.einsum(f"{first},{second}->{result}", a.tensor, b.tensor), out)


def _roles(a: _Term, b: _Term, out: Labels) -> tuple[Labels, Labels, Labels]:
    """The result's labels that both have, that only a has, and that only b has."""
    both = [label for label in out if label in a.labels and label in b.labels]
    return both, *([each for each in out if each in term.labels and each not in both] for term in (a, b))  # type: ignore[return-value]


def _by_sequence(x: _Term, matrices: _Term, rows: Ragged, batch: Hashable, out: Labels) -> _Term:
    """Each row times its own sequence's matrices."""
    inner = [label for label in x.labels if label in matrices.labels and label not in out]
    x, matrices = x.only([_ROWS, *out, *inner]), matrices.only([batch, *out, *inner])
    both, own, theirs = _roles(x, matrices, out)
    heads, sizes = both + own, x.sizes(both + own) + matrices.sizes(theirs)
    order = [batch, *heads, *inner, *theirs]
    spread = matrices.ordered(order).expand(-1, *x.sizes(heads), *[-1] * len(inner + theirs))
    product = segment_matmul(
        x.grouped([_ROWS], heads, inner),
        rows.offsets,
        _Term(spread, order).grouped([batch], heads, inner, theirs),
    )
    return _Term(product.reshape(rows.rows, *sizes), [_ROWS, *heads, *theirs])


def _sum_rows(a: _Term, b: _Term, rows: Ragged, batch: Hashable, out: Labels) -> _Term:
    """The sum of the products of each sequence's rows."""
    inner = [label for label in a.labels[1:] if label in b.labels and label not in out]
    a, b = a.only([_ROWS, *out, *inner]), b.only([_ROWS, *out, *inner])
    both, own, theirs = _roles(a, b, out + inner)
    product = segment_outer(a.grouped([_ROWS], both, own), b.grouped([_ROWS], both, theirs), rows.offsets)
    shape = (rows.batch, *a.sizes(both + own), *b.sizes(theirs))
    return _Term(product.reshape(shape), [batch, *both, *own, *theirs]).only([batch, *out])
