"""Losses. A mean is over the real elements."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.boundary import wrap
from njt.errors import Unsupported
from njt.internals import Op
from njt.operands import common_frame, in_rows
from njt.routing import bind, function_rule, rule
from njt.rules.pointwise import pointwise
from njt.tensor import JaggedTensor, above_autograd

_NONE, _MEAN = 0, 1


@rule(
    "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits kl_div "
    "poisson_nll_loss soft_margin_loss hinge_embedding_loss margin_ranking_loss"
)
def elementwise_loss(op: Op, *args: Any, **kwargs: Any) -> Tensor:
    given = bind(op, args, kwargs)
    names, reduction = list(given), given["reduction"]
    given["reduction"] = _NONE

    def unreduced(*values: Any) -> Tensor:
        shape = torch.broadcast_shapes(*(each.shape for each in values[:2]))
        operands = values[0].expand(shape), values[1].expand(shape), *values[2:]
        return op(**dict(zip(names, operands, strict=True)))

    losses = pointwise(unreduced, *given.values())
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


@function_rule(F.kl_div)
def kl_div(function: Any, x: Tensor, target: Tensor, **options: Any) -> Tensor:
    """torch's "batchmean" divides by the size of dim 0, which counts the padding once B and T are merged."""
    frame = common_frame([x, target])
    first = frame.layout.dims[0]
    if options["reduction"] != "batchmean" or not {"t", "s"} & set(first):
        return above_autograd(function, x, target, **options)
    if "b" not in first:
        raise NotImplementedError('kl_div: "batchmean" needs the batch in dim 0, but that is the ragged dim')
    losses = function(x, target, **{**options, "reduction": "none"})
    return losses.sum() / (frame.rows.rows * math.prod(losses._values.shape[1 : first.count("d") + 1]))


@function_rule(F.multilabel_soft_margin_loss)
def multilabel_soft_margin_loss(function: Any, x: Tensor, target: Tensor, **options: Any) -> Tensor:
    """torch divides by the size of the last dim, which may be the ragged one."""
    if (options["size_average"], options["reduce"]) != (None, None):
        raise NotImplementedError("multilabel_soft_margin_loss: pass reduction, not size_average or reduce")
    losses = F.binary_cross_entropy_with_logits(x, target.to(x.dtype), reduction="none")
    losses = (losses if options["weight"] is None else losses * options["weight"]).mean(-1)
    return losses if options["reduction"] == "none" else getattr(losses, options["reduction"])()


@rule("cross_entropy_loss nll_loss_nd nll_loss multi_margin_loss multilabel_margin_loss")
def class_loss(op: Op, scores: Tensor, target: Tensor, *args: Any) -> Tensor:
    """Dim 1 holds the classes."""
    hard = target.dim() < scores.dim()
    if scores.dim() < 2:
        raise Unsupported("the classes must be a dense dim")
    target = target.unsqueeze(1) if hard else target
    frame = common_frame([scores, target])
    layout = frame.layout
    if frame.columns is not None or not layout.is_dense(1):
        return _over_ragged_classes(op, scores, target, hard, *args)
    classes = layout.value_dim(1)
    scores, target = (in_rows(each, frame).movedim(classes, 1) for each in (scores, target))
    loss = op(scores, target.squeeze(1) if hard else target, *args)
    return loss if loss.dim() == 0 else wrap(loss, frame.laid_out(layout.without([1])))


def _over_ragged_classes(op: Op, scores: Any, target: Tensor, hard: bool, *args: Any) -> Tensor:
    """Choosing one row of each sequence, as extractive question answering and ranking do."""
    given = bind(op, (scores, target, *args), {})
    smoothing, reduction = given.get("label_smoothing", 0), given["reduction"]
    if not isinstance(scores, JaggedTensor) or "ignore_index" not in given or given["weight"] is not None:
        raise Unsupported("classes along the ragged dim have no weights and no margins")
    logs = scores.log_softmax(1) if "label_smoothing" in given else scores
    if hard:
        counted = target != given["ignore_index"]
        losses = -logs.gather(1, torch.where(counted, target, 0))
    else:
        losses = -(logs * target).sum(1, keepdim=True)
        counted = torch.ones_like(losses, dtype=torch.bool)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * logs.mean(1, keepdim=True)
    losses = torch.where(counted, losses, 0).squeeze(1)
    if reduction == _NONE:
        return losses
    return losses.sum() / counted.sum() if reduction == _MEAN else losses.sum()
