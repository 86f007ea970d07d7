"""The ops behind JaggedTensor's own methods."""

from typing import Any

from torch import Tensor

from njt.boundary import expose, unwrap, wrap, wrap_shared, wrap_view
from njt.construction import check_rank
from njt.cropping import arranged, fill_absent
from njt.errors import Unsupported
from njt.internals import Op
from njt.layout import standard
from njt.routing import rule
from njt.structure import Frame, longest
from njt.tensor import JaggedTensor
from njt_kernels.internals import require
from njt_kernels.library import LIBRARY
from njt_kernels.ops.padding import pad

for schema in (
    "values(Tensor(a) x) -> Tensor(a)",
    "offsets(Tensor x) -> Tensor",
    "with_values(Tensor x, Tensor(a) values) -> Tensor(a)",
    "to_padded(Tensor x, Scalar value, SymInt? max_length, bool left) -> Tensor",
    "trim(Tensor(a) x) -> Tensor(a)",
    "positions(Tensor x) -> Tensor",
):
    LIBRARY.define(schema)


def _require_one_ragged_dim(x: JaggedTensor) -> None:
    if x._frame.columns is not None:
        raise Unsupported("it has two ragged dims, so its elements do not form rows")


@rule("njt::values values")
def values(op: Op, x: JaggedTensor) -> Tensor:
    _require_one_ragged_dim(x)
    return expose(x)


@rule("njt::offsets")
def offsets(op: Op, x: JaggedTensor) -> Tensor:
    return x._frame.rows.offsets


@rule("njt::with_values")
def with_values(op: Op, x: JaggedTensor, values: Tensor) -> JaggedTensor:
    _require_one_ragged_dim(x)
    check_rank("values", values, 1)
    layout, rows, _ = x._frame
    count = values.shape[0]
    require(count == rows.rows, f"the sequences hold {rows.rows} rows, but the values {count}")
    if values.device != rows.device:
        rows = rows.to(values.device)
    return wrap_shared(values, Frame(layout.with_value_rank(values.dim()), rows))


@rule("njt::to_padded")
def to_padded(op: Op, x: JaggedTensor, value: Any, max_length: int | None, left: bool) -> Tensor:
    frame, rows = x._frame, x._frame.rows
    if max_length is not None or left:
        _require_one_ragged_dim(x)
    width = rows.max_length if max_length is None else max_length
    return arranged(pad(fill_absent(unwrap(x), frame, value), rows.offsets, width, value, left), frame)


@rule("njt::trim")
def trim(op: Op, x: JaggedTensor) -> JaggedTensor:
    layout, rows, columns = x._frame
    values = unwrap(x)
    if columns is not None:
        columns = columns.with_max_length(longest(columns.offsets))
        values = values.narrow(layout.stored_column, 0, columns.max_length)
    return wrap_view(x, values, Frame(layout, rows.with_max_length(longest(rows.offsets)), columns))


@rule("njt::positions")
def positions(op: Op, x: JaggedTensor) -> JaggedTensor:
    rows = x._frame.rows
    return wrap(rows.row_index()[1].clone(), Frame(standard(1), rows))
