"""Layers with weights: linear, embedding, norms and convolution."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from njt.boundary import like, rows_of, unwrap, wrap
from njt.errors import Unsupported
from njt.internals import Op
from njt.operands import align, common_frame, in_rows
from njt.projection import own_product, suits_own_product
from njt.routing import function_rule, rule, tensors_in
from njt.rules.independent import on_last_dims
from njt.sizes import holds
from njt.structure import Frame
from njt.tensor import JaggedTensor
from njt_kernels.ops.copy import segment_copy, segment_scatter


def _only_first_is_jagged(x: Tensor, *others: Any) -> bool:
    return type(x) is JaggedTensor and not any(type(each) is JaggedTensor for each in tensors_in(others))


@rule("linear")
def linear(op: Callable[..., Tensor], x: Any, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    plain = type(x) is JaggedTensor and type(weight) is not JaggedTensor and type(bias) is not JaggedTensor
    if plain and x._frame.layout.is_dense(-1) and weight.dim() == 2 and (bias is None or bias.dim() < 2):
        rows = rows_of(x)
        own = suits_own_product(rows, weight, bias)
        return like(x, own_product(rows, weight.T, bias) if own else op(rows, weight, bias))
    product = x @ weight.t()
    return product if bias is None else product + bias.to(product.dtype)


@rule("bilinear")
def bilinear(op: Op, a: Tensor, b: Tensor, *parameters: Any) -> Tensor:
    frame = common_frame([a, b])
    if frame.columns is not None or not frame.layout.is_dense(-1):
        raise Unsupported("the features are not dense")
    return wrap(op(*(in_rows(each, frame) for each in (a, b)), *parameters), frame)


@rule("embedding")
def embedding(op: Op, weight: Tensor, ids: JaggedTensor, *args: Any) -> Tensor:
    if not _only_first_is_jagged(ids, weight):
        return weight[ids]
    layout = ids._frame.layout
    return like(ids, op(weight, rows_of(ids), *args), layout.insert(layout.ndim))


@rule("embedding_renorm_")
def embedding_renorm_(op: Op, weight: Tensor, ids: JaggedTensor, *args: Any) -> Tensor:
    return op(weight, rows_of(ids).contiguous(), *args)


@rule("one_hot")
def one_hot(op: Op, ids: JaggedTensor, classes: int = -1) -> Tensor:
    layout = ids._frame.layout
    return like(ids, op(rows_of(ids), classes), layout.insert(layout.ndim))


@function_rule(F.embedding_bag)
def embedding_bag(
    function: Callable[..., Tensor], ids: JaggedTensor, weight: Tensor, **options: Any
) -> Tensor:
    """Each sequence is a bag."""
    plain = _only_first_is_jagged(ids, weight) and ids._frame.layout.dims == ("b", "t")
    if not plain or options["offsets"] is not None:
        raise NotImplementedError("embedding_bag takes jagged ids of shape (B, T), and then no offsets")
    weights = options["per_sample_weights"]
    weights = weights if weights is None else align(weights, common_frame([ids, weights]))
    offsets = ids._frame.rows.offsets
    options.update(offsets=offsets.to(ids.dtype), include_last_offset=True, per_sample_weights=weights)
    return function(unwrap(ids), weight, **options)


@rule("layer_norm rms_norm")
def layer_norm(op: Op, x: JaggedTensor, shape: Sequence[int], *args: Any) -> Tensor:
    if not (_only_first_is_jagged(x, args) and x._frame.layout.dense_from(x._frame.layout.ndim - len(shape))):
        raise Unsupported("the normalised dims must be dense, since their sizes are fixed")
    return like(x, op(rows_of(x), shape, *args))


@rule("batch_norm prelu")
def per_channel(op: Op, x: JaggedTensor, *args: Any) -> Tensor:
    """Dim 1 holds the channels. Batch statistics are over the real rows."""
    layout, _, columns = x._frame
    if op is torch.ops.aten.prelu.default and args[0].numel() == 1:
        return like(x, op(rows_of(x), *args))
    if not _only_first_is_jagged(x, args) or columns is not None or layout.ndim < 2 or not layout.is_dense(1):
        raise Unsupported("dim 1 must hold the channels, and be dense")
    channels = layout.value_dim(1)
    return like(x, op(unwrap(x).movedim(channels, 1), *args).movedim(1, channels))


@rule("conv1d")
def conv1d(
    op: Op,
    x: JaggedTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    """Along the ragged dim, one convolution runs over all sequences, end to end with their own padding."""
    along_rows = _only_first_is_jagged(x, weight, bias) and x._frame.layout.dims == ("b", "d", "t")
    if not along_rows or stride[0] != 1:
        return on_last_dims(2, op, x, weight, bias, stride, padding, dilation, groups)
    layout, rows, _ = x._frame
    reach = dilation[0] * (weight.shape[-1] - 1)
    if isinstance(padding, str):
        before, both = (reach // 2, reach) if padding == "same" else (0, 0)
    else:
        before, both = padding[0], 2 * padding[0]
    starts = rows.offsets[:-1] + both * torch.arange(rows.batch, device=rows.device)
    length = rows.rows + both * rows.batch + reach + 1
    line = segment_scatter(unwrap(x), starts + before, rows.offsets, length)
    result = F.conv1d(line.t()[None], weight, bias, 1, 0, dilation, groups)[0].t()
    if both != reach:
        if not holds(rows.max_length + both > reach):
            raise RuntimeError("conv1d: the kernel is larger than the padded input")
        total = rows.rows + (both - reach) * rows.batch if both > reach else None
        lengths = (rows.nearest_lengths() + both - reach).clamp(min=0)
        rows = rows.resized(lengths, rows.max_length + both - reach, total)
    values = segment_copy(result, starts, rows.offsets, rows.rows)
    return wrap(values, Frame(layout, rows))
