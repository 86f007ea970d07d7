"""A JaggedTensor in words, for its repr and for errors."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from njt.structure import Frame
from njt_kernels.checks import has_data

_PREFIX = "JaggedTensor("
_EDGE = 3  # How many sequences, lengths and elements to show at each end of a long run.


def describe(tensor: Tensor) -> str:
    """Such as "jagged (B=3, T=4, 8)"."""
    frame = getattr(tensor, "_frame", None)
    return f"dense {tuple(tensor.shape)}" if frame is None else f"jagged {_shape(tensor, frame)}"


def describe_all(tensors: Iterable[Tensor]) -> str:
    return " and ".join(describe(each) for each in tensors)


def _shape(x: Tensor, frame: Frame) -> str:
    names = ["" if axes == "d" else "*".join(axes.upper()) + "=" for axes in frame.layout.dims]
    return "(" + ", ".join(f"{name}{size}" for name, size in zip(names, x.shape, strict=True)) + ")"


def text(x: Tensor, values: Tensor, frame: Frame) -> str:
    """The sequences as they are stored, rows first, and then the shape and the lengths."""
    notes = [f"shape={_shape(x, frame)}"]
    data = "..."
    if has_data(values):
        offsets = frame.rows.host_offsets()
        shown = _ends(range(len(offsets) - 1), _EDGE)
        pieces = [
            "..." if i is None else _sequence(values[offsets[i] : offsets[i + 1]], frame, i) for i in shown
        ]
        data = "[" + ",\n".join(pieces).replace("\n", "\n" + " " * (len(_PREFIX) + 1)) + "]"
        lengths = ", ".join(
            "..." if each is None else str(each) for each in _ends(np.diff(offsets), 2 * _EDGE)
        )
        notes.append(f"lengths=[{lengths}]")
    if x.device.type != "cpu":
        notes.append(f"device='{x.device}'")
    if x.dtype not in (torch.get_default_dtype(), torch.int64, torch.bool):
        notes.append(f"dtype={x.dtype}")
    if x.requires_grad:
        notes.append("requires_grad=True")
    return f"{_PREFIX}{data},\n{' ' * len(_PREFIX)}{', '.join(notes)})"


def _ends(items: Sequence[Any] | np.ndarray, edge: int) -> list[Any]:
    return list(items) if len(items) <= 2 * edge else [*items[:edge], None, *items[-edge:]]


def _sequence(rows: Tensor, frame: Frame, i: int) -> str:
    if frame.columns is not None:
        start, end = frame.columns.host_offsets()[i : i + 2]
        rows = rows.narrow(frame.layout.stored_column, 0, int(end - start))
    if rows.shape[0] == 0:
        return "[]"
    # NumPy lacks the narrow floating dtypes.
    array = (rows.float() if rows.is_floating_point() and rows.element_size() < 4 else rows).numpy(force=True)
    edge = _EDGE if array.ndim == 1 else _EDGE - 1
    return np.array2string(array, precision=4, separator=", ", threshold=8 * _EDGE, edgeitems=edge)
