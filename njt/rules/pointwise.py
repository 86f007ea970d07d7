"""Ops that treat each element by itself, with their operands broadcast."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt import internals
from njt.boundary import unwrap, wrap
from njt.cropping import batch_first
from njt.errors import Unsupported
from njt.internals import Op
from njt.masks import check_additive_mask, check_factor, check_fill_mask
from njt.operands import align_elementwise, common_frame, with_single_rows_dense
from njt.routing import Rule, family, rule
from njt.rules.mutation import pointwise_in_place
from njt.sizes import is_one, surely
from njt.structure import Frame
from njt.tensor import JaggedTensor
from njt_kernels.ops.padding import combine

# Those that torch does not tag as pointwise, in one release or another.
UNTAGGED = """
    absolute alpha_dropout arccos arccosh arcsin arcsinh arctan arctan2 arctanh bernoulli binomial complex
    conj_physical divide dropout fake_quantize_per_tensor_affine fill fix floor_divide greater greater_equal
    hardswish isclose isreal leaky_relu less less_equal log_sigmoid max.other min.other multiply
    native_dropout negative normal not_equal poisson polar resolve_conj resolve_neg special_digamma
    special_erf special_erfc special_erfinv special_exp2 special_expit special_expm1 special_gammainc
    special_gammaincc special_gammaln special_i0 special_log1p special_logit special_multigammaln
    special_ndtr special_polygamma special_psi special_round special_sinc special_xlogy subtract
    where.Scalar where.ScalarOther where.ScalarSelf __and__ __or__ __xor__ __lshift__ __rshift__
    _standard_gamma bitwise_and bitwise_or bitwise_xor ldexp copy
"""


@rule(UNTAGGED)
def pointwise(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    first = args[0]
    if type(first) is JaggedTensor and not kwargs and (operands := _ready(first._frame, args)) is not None:
        frame, result = first._frame, op(*operands)
    else:
        given = with_single_rows_dense(args)
        frame = common_frame([*given, *kwargs.values()])
        operands, named = align_elementwise(given, kwargs, frame)
        result = op(*operands, **named)
    return first if result is operands[0] and type(first) is JaggedTensor else _wrapped(result, frame, first)


def _ready(frame: Frame, args: Any) -> list[Any] | None:
    """The operands in the common case, where none needs aligning."""
    operands = []
    for each in args:
        if type(each) is JaggedTensor:
            if each._frame != frame:
                return None
            each = unwrap(each)
        elif isinstance(each, Tensor) and (each.dim() > frame.layout.trailing or frame.columns is not None):
            return None
        operands.append(each)
    return operands


def _wrapped(result: Any, frame: Frame, first: Any) -> Any:
    if not isinstance(result, Tensor):
        return result if result is NotImplemented else tuple(wrap(each, frame) for each in result)
    claims_strides = type(first) is JaggedTensor and first._stride is not None and first._frame == frame
    if claims_strides and _same_geometry(result, first._values):
        return wrap(result, frame, first._stride)
    return wrap(result, frame)


def _same_geometry(a: Tensor, b: Tensor) -> bool:
    return all(surely(m == n) for m, n in zip((*a.shape, *a.stride()), (*b.shape, *b.stride()), strict=True))


@family
def tagged(op: Op) -> Rule | None:
    # Some ops have the tag on only one of their overloads.
    packet = op.overloadpacket
    pointwise_tag = any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())
    return pointwise if pointwise_tag and not internals.schema(op).is_mutable else None


def add_or_multiply(kind: str, op: Callable[..., Any], a: Any, b: Any, *rest: Any, **kwargs: Any) -> Any:
    """With a dense operand that spans the ragged dim, one kernel crops it and combines."""
    if type(a) is type(b) or rest or kwargs or not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return pointwise(op, a, b, *rest, **kwargs)
    x, dense = (a, b) if isinstance(a, JaggedTensor) else (b, a)
    assert isinstance(x, JaggedTensor)
    layout, rows, columns = frame = x._frame
    if columns is not None and kind == "add":
        check_additive_mask(dense, frame)
    if columns is None and kind == "mul" and dense.dim() >= layout.ndim - layout.batch:
        check_factor(dense, frame)
    if columns is None and layout.trailing < dense.dim() <= layout.ndim and dense.dtype == x._values.dtype:
        table, values = batch_first(dense, frame), unwrap(x)
        sizes = zip(table.shape[2:], values.shape[1:], strict=True)
        if not is_one(table.shape[1]) and all(surely(m == n) for m, n in sizes):
            return _wrapped(combine(values, rows.offsets, table, kind), frame, a)
    return pointwise(op, a, b)


@rule("add.Tensor")
def add(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return add_or_multiply("add", op, *args, **kwargs)


@rule("mul.Tensor")
def mul(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return add_or_multiply("mul", op, *args, **kwargs)


@rule("add_.Tensor")
def add_(op: Callable[..., Any], x: JaggedTensor, other: Any, **kwargs: Any) -> JaggedTensor:
    if type(x) is JaggedTensor and x._frame.columns is not None and isinstance(other, Tensor):
        check_additive_mask(other, x._frame)
    return pointwise_in_place(op, x, other, **kwargs)


@rule("masked_fill masked_fill_")
def masked_fill(op: Op, x: Any, mask: Tensor, value: Any) -> Any:
    if type(x) is JaggedTensor:
        check_fill_mask(mask, x._frame, value)
    return (pointwise_in_place if internals.schema(op).is_mutable else pointwise)(op, x, mask, value)


rule("__iand__ __ior__ __ixor__ __ilshift__ __irshift__")(pointwise_in_place)


@rule("bucketize isin.Tensor_Tensor isin.Tensor_Scalar")
def look_up(op: Op, x: Tensor, table: Any, **kwargs: Any) -> JaggedTensor:
    if type(x) is not JaggedTensor or type(table) is JaggedTensor:
        raise Unsupported("only the first operand may be jagged")
    return wrap(op(unwrap(x), table, **kwargs), x._frame)
