"""Recurrent layers, and the packing that models do for them."""

from typing import Any

import torch
from torch import Tensor

from njt.assertions import require
from njt.errors import Unsupported
from njt.grouping import run_by_length
from njt.internals import Op
from njt.interop.packed import from_packed, to_packed
from njt.routing import bind, map_tensors, rule
from njt.tensor import JaggedTensor

aten = torch.ops.aten


def _require_order(x: Tensor, batch_first: bool) -> None:
    leading = ("b", "t") if batch_first else ("t", "b")
    if not isinstance(x, JaggedTensor) or x._frame.layout.dims[:2] != leading:
        raise Unsupported("its batch and ragged dims are not where batch_first says")


@rule("lstm.input gru.input rnn_tanh.input rnn_relu.input")
def recurrent(op: Op, *args: Any, **kwargs: Any) -> Any:
    given = bind(op, args, kwargs)
    x, batch_first = given["input"], given["batch_first"]
    _require_order(x, batch_first)
    require(x.lengths() > 0, RuntimeError, "a recurrent layer needs rows, but sequence {at} is empty")
    if op is aten.lstm.input and x.is_cpu:
        # torch's fused kernel for it takes only sequences of one length.
        return run_by_length(op, given, {"hx": (1, None)})
    packed = to_packed(x)
    state = map_tensors(lambda each: each.index_select(1, packed.sorted_indices), given["hx"])
    data, *last = op.overloadpacket.data(packed.data, packed.batch_sizes, state, *list(given.values())[2:-1])
    outputs = x.with_values(from_packed(packed._replace(data=data)).values())
    return outputs, *(each.index_select(1, packed.unsorted_indices) for each in last)


@rule("_pack_padded_sequence")
def pack_padded_sequence(
    op: Op, x: JaggedTensor, lengths: Tensor, batch_first: bool
) -> tuple[Tensor, Tensor]:
    _require_order(x, batch_first)
    if not torch.equal(lengths, x._frame.rows.nearest_lengths().cpu()):
        raise Unsupported("the lengths must be those of its sequences")
    if (lengths.diff() > 0).any():
        raise RuntimeError("pack_padded_sequence: the lengths must not rise, unless enforce_sorted is False")
    packed = to_packed(x)
    return packed.data, packed.batch_sizes
