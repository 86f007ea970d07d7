"""Composite ops that are right as torch defines them, given the rules for their parts.

The list is explicit because a definition may use T as a number, which is wrong for shorter sequences.
"""

from typing import Any

import torch
from torch import Tensor

from njt import internals
from njt.boundary import expose, unwrap, wrap
from njt.cropping import arranged, padded
from njt.internals import Op
from njt.operands import align, common_frame, with_single_rows_dense
from njt.routing import Rule, family, last_resort, map_tensors, rule, run_op, tensors_in
from njt.tensor import JaggedTensor

DECOMPOSED = """
    to type_as pin_memory chalf conj unflatten ravel broadcast_to movedim moveaxis swapaxes swapdims mT mH
    adjoint numpy_T matrix_H atleast_1d atleast_2d atleast_3d concat concatenate hstack vstack dstack
    row_stack column_stack fliplr flipud msort tile nonzero_numpy argwhere where.default special_softmax
    special_log_softmax special_logsumexp linalg_matmul linalg_vecdot cosine_similarity pairwise_distance
    sum_to_size result_type narrow.Tensor tensor_split.tensor_indices_or_sections cosine_embedding_loss
    triplet_margin_loss
"""


@rule(DECOMPOSED)
def decomposed(op: Op, *args: Any, **kwargs: Any) -> Any:
    return internals.AboveAutograd(JaggedTensor, run_op).run(internals.decompose, (op, *args), kwargs)


@rule("expand_as view_as reshape_as")
def shaped_as(op: Op, x: Tensor, model: Tensor) -> Tensor:
    """A dense tensor takes the lengths of a jagged one with its shape."""
    if op is torch.ops.aten.expand_as.default:
        x, _ = with_single_rows_dense([x, model])
    if isinstance(x, JaggedTensor) or not isinstance(model, JaggedTensor):
        return decomposed(op, x, model)
    source = x if op is torch.ops.aten.expand_as.default else decomposed(op, x, model)
    return wrap(align(source, model._frame).expand(model._values.shape), model._frame)


@rule("broadcast_tensors")
def broadcast_tensors(op: Op, tensors: list[Tensor]) -> Any:
    tensors = with_single_rows_dense(tensors)
    frame = common_frame(tensors)
    same = [x if isinstance(x, JaggedTensor) and x._frame == frame else None for x in tensors]
    rows = [align(x, frame) for x in tensors]
    shape = torch.broadcast_shapes(*(each.shape for each in rows))
    return [
        x if x is not None and x._values.shape == shape else wrap(each.expand(shape), frame)
        for x, each in zip(same, rows, strict=True)
    ]


@family
def view_copies(op: Op) -> Rule | None:
    name = internals.op_names(op)[0]
    view = getattr(torch.ops.aten, name.removesuffix("_copy"), None)

    def copy_view(op: Op, *args: Any, **kwargs: Any) -> Any:
        return map_tensors(torch.clone, view(*args, **kwargs))  # type: ignore[misc]

    return copy_view if name.endswith("_copy") and view is not None else None


@last_resort
def as_dense(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Where B or T is 1, a view cannot always tell which dim is which, and a rule may then be lost.

    With no padding the batch is a dense tensor, so the dense op is exact. It also is in the backward pass,
    where only the adjoints of views come here.
    """
    frames = [each._frame for each in tensors_in((args, kwargs)) if isinstance(each, JaggedTensor)]
    exact = all(frame.is_full() for frame in frames) or internals.in_backward()
    if not (exact and any(frame.is_degenerate() for frame in frames)) or internals.schema(op).is_mutable:
        return NotImplemented
    return op(*map_tensors(_dense, args), **map_tensors(_dense, kwargs))


def _dense(x: Any) -> Any:
    if not isinstance(x, JaggedTensor):
        return x
    frame = x._frame
    if not frame.is_full():
        return padded(unwrap(x), frame)
    return arranged(expose(x).unflatten(0, (frame.rows.batch, frame.rows.max_length)), frame)
