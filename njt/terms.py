"""Plain tensors with a label for each dim, and their products over packed rows."""

import math
import string
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from njt.sizes import is_one
from njt.structure import Ragged, Size
from njt_kernels.ops.matmul import segment_matmul, segment_outer
from njt_kernels.ops.offsets import lengths_to_offsets
from njt_kernels.ops.padding import position_sum

Labels = list[Hashable]
# The label of dim 0 of a JaggedTensor's values.
ROWS = "rows"


class Term(NamedTuple):
    tensor: Tensor
    labels: Labels

    def sizes(self, labels: Labels) -> list[Size]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def grouped(self, *groups: Labels) -> Tensor:
        """With one dim for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        return self.tensor.permute(order).reshape([math.prod(self.sizes(group)) for group in groups])

    def ordered(self, labels: Labels) -> Tensor:
        """With these dims, of size 1 where it lacks them."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        missing = tuple(slice(None) if label in self.labels else None for label in labels)
        return self.tensor.permute(order)[missing]

    def only(self, labels: Labels) -> "Term":
        """Summed over every other label."""
        extra = [dim for dim, label in enumerate(self.labels) if label not in labels]
        return Term(self.tensor.sum(extra), among(self.labels, labels)) if extra else self

    def squeezed(self, keep: Labels) -> "Term":
        """A dim of size 1 broadcasts, which is the same as not being there."""
        ones = [label for label in without(self.labels, keep) if is_one(*self.sizes([label]))]
        dims = [self.labels.index(label) for label in ones]
        return Term(self.tensor.squeeze(dims), without(self.labels, ones))


def among(labels: Labels, wanted: Labels) -> Labels:
    return [label for label in labels if label in wanted]


def without(labels: Labels, unwanted: Labels) -> Labels:
    return [label for label in labels if label not in unwanted]


def einsum(a: Term, b: Term, out: Labels) -> Term:
    letters = dict(zip(dict.fromkeys(a.labels + b.labels), string.ascii_letters, strict=False))
    first, second, result = ("".join(map(letters.__getitem__, each)) for each in (a.labels, b.labels, out))
    return Term(torch.einsum(f"{first},{second}->{result}", a.tensor, b.tensor), out)


def _roles(a: Term, b: Term, out: Labels) -> tuple[Labels, Labels, Labels]:
    """The result's labels that both have, that only a has, and that only b has."""
    of_a, of_b = among(out, a.labels), among(out, b.labels)
    return among(of_a, of_b), without(of_a, of_b), without(of_b, of_a)


def by_segment(x: Term, matrices: Term, offsets: Tensor, segment: Hashable, out: Labels) -> Term:
    """Each row times the matrices of its own segment. The result has the rows, and then `out`."""
    inner = without(among(x.labels, matrices.labels), out)
    x, matrices = x.only([ROWS, *out, *inner]), matrices.only([segment, *out, *inner])
    both, own, theirs = _roles(x, matrices, out)
    heads = both + own
    order = [segment, *heads, *inner, *theirs]
    spread = Term(matrices.ordered(order).expand(-1, *x.sizes(heads), *[-1] * len(inner + theirs)), order)
    right = spread.grouped([segment], heads, inner, theirs)
    product = segment_matmul(x.grouped([ROWS], heads, inner), offsets, right)
    return Term(product.reshape(x.sizes([ROWS, *heads]) + matrices.sizes(theirs)), [ROWS, *heads, *theirs])


def by_position(x: Term, matrices: Term, rows: Ragged, position: Hashable, out: Labels) -> Term:
    """Each row times the matrices of its position. A copy of them for each row would dwarf the result."""
    positions = rows.row_index()[1]
    counts = position_sum(torch.ones_like(positions), rows.offsets, rows.max_length)
    order, offsets = positions.argsort(stable=True), lengths_to_offsets(counts, rows.rows)
    product = by_segment(x._replace(tensor=x.tensor.index_select(0, order)), matrices, offsets, position, out)
    return product._replace(tensor=product.tensor.index_select(0, order.argsort()))


def summed_over_rows(a: Term, b: Term, rows: Ragged, batch: Hashable, out: Labels) -> Term:
    """The sum of the products of each sequence's rows. The result has the batch, and then `out`."""
    inner = without(among(a.labels, b.labels), [ROWS, *out])
    a, b = a.only([ROWS, *out, *inner]), b.only([ROWS, *out, *inner])
    both, own, theirs = _roles(a, b, out + inner)
    product = segment_outer(a.grouped([ROWS], both, own), b.grouped([ROWS], both, theirs), rows.offsets)
    shape = (rows.batch, *a.sizes(both + own), *b.sizes(theirs))
    return Term(product.reshape(shape), [batch, *both, *own, *theirs]).only([batch, *out])
