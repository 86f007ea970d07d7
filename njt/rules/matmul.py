"""Matrix products, all as contractions of two operands."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeGuard

import torch.nn.functional as F
from torch import Tensor

from njt.boundary import like, rows_of, unwrap
from njt.contraction import contract
from njt.errors import Unsupported
from njt.internals import Op
from njt.projection import own_product, suits_own_product
from njt.routing import rule
from njt.sizes import wrap_dim
from njt.tensor import JaggedTensor


def _is_projection(a: Tensor, b: Tensor) -> TypeGuard[JaggedTensor]:
    """Whether one dense matrix multiplies every row."""
    return (
        type(a) is JaggedTensor
        and type(b) is not JaggedTensor
        and b.dim() == 2
        and a._frame.layout.is_dense(-1)
    )


def _projected(x: JaggedTensor, matrix: Tensor, bias: Tensor | None) -> JaggedTensor:
    rows = rows_of(x)
    if suits_own_product(rows, matrix, bias):
        return like(x, own_product(rows, matrix, bias))
    return like(x, rows @ matrix if bias is None else F.linear(rows, matrix.T, bias))


@rule("matmul mm bmm mv dot")
def matmul(op: Op, a: Tensor, b: Tensor) -> Tensor:
    if _is_projection(a, b):
        return _projected(a, b, None)
    if a.dim() == 0 or b.dim() == 0:
        raise RuntimeError("both arguments to matmul need to be at least 1D")
    leading = list(range(max(a.dim(), b.dim(), 2) - 2))
    rows, columns = ["m"][: a.dim() - 1], ["n"][: b.dim() - 1]
    a_labels = [*leading, *rows, "k"][-a.dim() :]
    b_labels = [*leading, "k", *columns][-b.dim() :]
    return contract(a, a_labels, b, b_labels, [*leading, *rows, *columns], broadcast=leading)


@rule("addmm baddbmm addmv")
def add_product(op: Op, bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if _is_projection(a, b) and type(bias) is not JaggedTensor and bias.dim() < 2 and alpha == beta == 1:
        return _projected(a, b, bias)
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@rule("outer ger")
def outer(op: Op, a: Tensor, b: Tensor) -> Tensor:
    return a[:, None] * b


@rule("inner")
def inner(op: Op, a: Tensor, b: Tensor) -> Tensor:
    return a * b if a.dim() == 0 or b.dim() == 0 else tensordot(op, a, b, [-1], [-1])


@rule("tensordot")
def tensordot(op: Op, a: Tensor, b: Tensor, a_dims: Sequence[int], b_dims: Sequence[int]) -> Tensor:
    a_labels, b_labels = list(range(a.dim())), list(range(a.dim(), a.dim() + b.dim()))
    for first, second in zip(a_dims, b_dims, strict=True):
        b_labels[wrap_dim(second, b.dim())] = wrap_dim(first, a.dim())
    kept = [label for label in a_labels + b_labels if (label in a_labels) != (label in b_labels)]
    return contract(a, a_labels, b, b_labels, kept)


@rule("einsum")
def einsum(op: Op, equation: str, operands: Sequence[Tensor], *, path: Any = None) -> Tensor:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(operands):
        raise RuntimeError(
            f"einsum(): the equation has {len(terms)} operands, but {len(operands)} were given"
        )
    labels = [_labels(term, each.dim() - len(term) + 3) for term, each in zip(terms, operands, strict=True)]
    if not arrow:
        lone = (each for each in set(inputs) if each.isalpha() and inputs.count(each) == 1)
        output = "..." + "".join(sorted(lone))
    kept = _labels(output, max(sum(isinstance(label, int) for label in each) for each in labels))
    if any(len(set(each)) < len(each) for each in labels):
        raise Unsupported("a subscript is repeated in one operand")
    result, result_labels = operands[0], labels[0]
    if len(operands) == 1:
        return contract(result, result_labels, result.new_ones(()), [], kept)
    for i in range(1, len(operands)):
        needed = set(itertools.chain(kept, *labels[i + 1 :]))
        between = [label for label in dict.fromkeys(result_labels + labels[i]) if label in needed]
        target = kept if i == len(operands) - 1 else between
        result, result_labels = contract(result, result_labels, operands[i], labels[i], target), target
    return result


def _labels(term: str, ellipsis: int) -> list[Any]:
    """The dims of an ellipsis are numbered from its end, so that they broadcast."""
    before, dots, after = term.partition("...")
    return [*before, *(range(-ellipsis, 0) if dots else ()), *after]


@rule("_grouped_mm")
def grouped_mm(op: Op, tokens: Tensor, weights: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Mixture-of-experts routing counts real tokens, so its group offsets cut the packed rows."""
    if (
        not isinstance(tokens, JaggedTensor)
        or weights.dim() != 3
        or tokens._frame.layout.dims not in (("bt", "d"), ("btd", "d"))
    ):
        raise Unsupported("it needs tokens of shape (B * T, D) and a dense matrix for each group")
    values = unwrap(tokens)
    return like(tokens, op(values.flatten(0, -2), weights, *args, **kwargs).unflatten(0, values.shape[:-1]))
