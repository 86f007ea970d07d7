"""A ragged dim that is merged with dense ones is also a longer ragged dim, and the other way round.

Models that interleave tokens make the first, and those that stack frames the second. Each is tried only when
a rule has refused its operands as they are.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from njt import internals
from njt.assertions import require
from njt.boundary import unwrap, wrap_view
from njt.cropping import after_rows
from njt.internals import Op
from njt.routing import last_resort, map_tensors, tensors_in
from njt.sizes import holds, is_one, surely
from njt.structure import Frame, Size
from njt.tensor import JaggedTensor

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten.reshape.default)
# Along the ragged dim these give copies, so it does no harm that lengthening may copy too.
_SELECTIONS = (aten.slice, aten.select, aten.narrow, aten.split, aten.split_with_sizes)


def _is_interleaved(x: Tensor) -> TypeGuard[JaggedTensor]:
    return isinstance(x, JaggedTensor) and x._frame.layout.is_interleaved


def _lengthened(x: Tensor) -> Tensor:
    if not _is_interleaved(x):
        return x
    own, rows, columns = x._frame
    inner = own.value_dims([own.ragged])
    factor = math.prod(x._values.shape[dim] for dim in inner)
    values = after_rows(unwrap(x), inner).flatten(0, len(inner))
    longer = rows.resized(rows.nearest_lengths() * factor, rows.max_length * factor, rows.rows * factor)
    return wrap_view(x, values, Frame(own.replace(own.ragged, "t"), longer, columns))


@last_resort
def on_longer_sequences(op: Op, *args: Any, **kwargs: Any) -> Any:
    reads_only = op.overloadpacket in _SELECTIONS or not (op.is_view or internals.schema(op).is_mutable)
    if not (reads_only and any(map(_is_interleaved, tensors_in((args, kwargs))))):
        return NotImplemented
    return op(*map_tensors(_lengthened, args), **map_tensors(_lengthened, kwargs))


def _rows_in_group(x: JaggedTensor, shape: Sequence[Size]) -> Size | None:
    """k, if `shape` keeps the dims before the ragged one, and goes on with T / k."""
    own, sizes = x._frame.layout, x.shape
    dim, length = own.ragged, sizes[own.ragged]
    others = [*shape[:dim], *shape[dim + 1 :]]
    if own.dims[dim] != "t" or len(shape) <= dim or any(surely(size <= 0) for size in others):
        return None
    if not all(holds(new == old) for new, old in zip(shape[:dim], sizes, strict=False)):
        return None
    new_row, row = math.prod(shape[dim + 1 :]), torch.sym_max(math.prod(sizes[dim + 1 :]), 1)
    factor = new_row // row
    fits = holds(new_row % row == 0) and holds(factor > 1) and holds(length % factor == 0)
    return factor if fits and not is_one(length // factor) else None


@last_resort
def in_groups_of_rows(op: Op, *args: Any, **kwargs: Any) -> Any:
    """`x.view(B, T // k, k, D)` or `x.view(B, -1, k * D)`, where k divides every length."""
    if op not in _RESHAPES or (factor := _rows_in_group(*args)) is None:
        return NotImplemented
    x, shape = args
    own, rows, columns = x._frame
    lengths = rows.nearest_lengths()
    message = f"the view takes rows {factor} at a time, which does not divide the length of sequence {{at}}"
    require(lengths % factor == 0, RuntimeError, message)
    shorter = rows.resized(lengths // factor, rows.max_length // factor, rows.rows // factor)
    grouped = own.replace(own.ragged, "td")
    values = unwrap(x).unflatten(0, (shorter.rows, factor)).movedim(1, *grouped.value_dims([own.ragged]))
    return op(wrap_view(x, values, Frame(grouped, shorter, columns)), shape)
