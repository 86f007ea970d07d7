"""Arrow list columns. pyarrow loads on first use."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from njt.interop.checks import require_layout
from njt.tensor import JaggedTensor


def to_arrow(x: JaggedTensor) -> Any:
    """x as a `pyarrow.LargeListArray`, with a fixed-size list for each dense dim.

    Contiguous values on the CPU are shared, unless they are bool.
    """
    import pyarrow as pa

    require_layout("to_arrow", x, "b t( d)*", "(B, T, ...)")
    if x.is_complex() or (x.is_floating_point() and x.dtype not in (torch.half, torch.float, torch.double)):
        raise TypeError(f"Arrow has no type for {x.dtype}: use x.float() or torch.view_as_real(x)")
    values = x.values().numpy(force=True)
    rows = pa.array(values.ravel())
    for dim in reversed(range(1, values.ndim)):
        kind = pa.list_(rows.type, values.shape[dim])
        rows = pa.Array.from_buffers(kind, math.prod(values.shape[:dim]), [None], children=[rows])
    return pa.LargeListArray.from_arrays(x._frame.rows.host_offsets().copy(), rows)


def from_arrow(column: Any, *, share_read_only: bool = False) -> JaggedTensor:
    """A `pyarrow.Array` or `ChunkedArray` of lists of numbers as a JaggedTensor on the CPU.

    Lists inside the lists become dense dims. The values are shared if they lie in one chunk and are not bool.

    Args:
        share_read_only: Share even read-only memory, such as a mapped file. torch has no read-only tensors,
            so changing the result in place may then crash the process.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    if not isinstance(column, pa.Array | pa.ChunkedArray):
        raise TypeError(f"from_arrow takes one column of a pyarrow table, got {type(column).__name__}")
    items = _plain(pa.chunked_array([column]) if isinstance(column, pa.Array) else column)
    if not _is_list(items.type):
        raise TypeError(f"from_arrow takes a column of lists, got one of {column.type}")
    _refuse_nulls(items, np.arange(1, len(items) + 1))
    lengths = pc.list_value_length(items).to_numpy()
    ends, shape = lengths.cumsum(dtype=np.int64), [int(lengths.sum(dtype=np.int64))]
    while True:
        items = _plain(pc.list_flatten(items))
        _refuse_nulls(items, ends)
        if not _is_list(items.type):
            return JaggedTensor.from_lengths(_numbers(items, share_read_only).view(shape), lengths)
        shape.append(_common_size(items, ends))
        ends = ends * shape[-1]


def _plain(items: Any) -> Any:
    """Without the extension type that Hugging Face datasets gives its arrays."""
    import pyarrow as pa

    if not isinstance(items.type, pa.BaseExtensionType):
        return items
    return pa.chunked_array([each.storage for each in items.chunks], items.type.storage_type)


def _is_list(kind: Any) -> bool:
    import pyarrow as pa

    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    return isinstance(kind, lists) and not pa.types.is_map(kind)


def _first_row(faulty: np.ndarray, ends: np.ndarray) -> int:
    """`ends` is where each row of the column ends among the items."""
    return int(ends.searchsorted(faulty.argmax(), "right"))


def _refuse_nulls(items: Any, ends: np.ndarray) -> None:
    if items.null_count:
        row = _first_row(items.is_null().to_numpy(), ends)
        raise ValueError(f"from_arrow: row {row} holds a null. Fill or drop the nulls first.")


def _common_size(lists: Any, ends: np.ndarray) -> int:
    import pyarrow.compute as pc

    sizes = pc.list_value_length(lists).to_numpy()
    if len(sizes) == 0:
        return getattr(lists.type, "list_size", 0)
    if (differs := sizes != sizes[0]).any():
        raise ValueError(
            f"from_arrow: only the outer lists may differ in length, but row {_first_row(differs, ends)} "
            f"holds a list of {sizes[differs.argmax()]} after lists of {sizes[0]}"
        )
    return int(sizes[0])


def _numbers(items: Any, share_read_only: bool) -> Tensor:
    import pyarrow as pa

    # Arrow infers the null type for lists that are all empty.
    kind = pa.int64() if pa.types.is_null(items.type) else items.type
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        raise TypeError(f"from_arrow takes lists of numbers or bools, got lists of {kind}")
    dtype, chunks = np.dtype(kind.to_pandas_dtype()), [each for each in items.chunks if len(each)]
    if len(chunks) == 1 and not pa.types.is_boolean(kind):
        (chunk,) = chunks
        shared = np.frombuffer(chunk.buffers()[1], dtype, len(chunk), chunk.offset * dtype.itemsize)
        if shared.flags.aligned and (shared.flags.writeable or share_read_only):
            return torch.from_numpy(shared)
    arrays = [each.to_numpy(zero_copy_only=False) for each in chunks]
    return torch.from_numpy(np.concatenate([np.empty(0, dtype), *arrays]))
