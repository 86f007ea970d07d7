"""A collate function that keeps sequences jagged."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from njt import packing
from njt.tensor import JaggedTensor

Field = str | int
_Path = tuple[str, ...]


def collate(
    samples: Iterable[Any],
    *,
    dense: Field | Iterable[Field] = (),
    dtypes: Mapping[Field, torch.dtype] | None = None,
) -> Any:
    """Join samples into a batch of the same structure. For a DataLoader's `collate_fn`.

    Tensors, arrays and lists become JaggedTensors, even when they are equally long, and those of equal
    lengths share offsets. Scalars stack. Dicts, tuples and dataclasses are joined field by field. Text and
    other objects are gathered in a list.

    Args:
        dense: Fields to stack as dense tensors: a key, a position in a tuple, or a path such as "meta.box".
        dtypes: The dtype of each named field, in place of that of its data.
    """
    if isinstance(samples, Mapping):
        raise TypeError(
            "collate takes a list of samples: give the DataLoader a batch_size or a batch_sampler"
        )
    samples = list(samples)
    if not samples:
        raise ValueError("collate needs at least one sample to learn the fields from")
    collation = _Collation([dense] if isinstance(dense, str | int) else dense, dtypes or {})
    batch = collation.join(samples, ())
    collation.require_names_exist()
    return batch


class _Collation:
    """The making of one batch."""

    def __init__(self, dense: Iterable[Field], dtypes: Mapping[Field, torch.dtype]) -> None:
        self.dense = {str(name) for name in dense}
        self.dtypes = {str(name): dtype for name, dtype in dtypes.items()}
        self.names: set[str] = set()
        self.by_lengths: dict[tuple[int, ...], JaggedTensor] = {}

    def join(self, items: Sequence[Any], path: _Path) -> Any:
        # What is said of a record holds for all its fields.
        names = [".".join(path[:depth]) for depth in range(len(path), 0, -1)]
        self.names.update(names)
        where = f"field {names[0]!r}" if names else "the samples"
        kind = _common_kind(items, where)
        if kind == "a record":
            columns = _columns(items, where)
            return _like(items[0], {key: self.join(each, (*path, str(key))) for key, each in columns.items()})
        if kind == "an object":
            return list(items)
        dtype = next((self.dtypes[name] for name in names if name in self.dtypes), None)
        try:
            if kind == "a scalar":
                return _pack([_one_row(each) for each in items], dtype)[0]
            values, lengths = _pack(items, dtype)
            join = _stacked if self.dense.intersection(names) else self._jagged
            return join(values, lengths)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"cannot collate {where}: {error}") from error

    def _jagged(self, values: Tensor, lengths: list[int]) -> JaggedTensor:
        key = tuple(lengths)
        if key not in self.by_lengths:
            self.by_lengths[key] = JaggedTensor.from_lengths(values, lengths)
        return self.by_lengths[key].with_values(values)

    def require_names_exist(self) -> None:
        if unknown := (self.dense | self.dtypes.keys()) - self.names:
            raise ValueError(f"the samples have no field {min(unknown)!r}, only {sorted(self.names)}")


def _kind(item: Any) -> str | None:
    """None for an empty list, which may be one of numbers or of objects."""
    if isinstance(item, JaggedTensor):
        raise TypeError(
            "a sample holds a JaggedTensor, which is a batch already: join batches with torch.cat"
        )
    if isinstance(item, Tensor | np.ndarray | np.generic):
        if isinstance(item, Tensor) or item.dtype.kind in "biufc":
            return "a sequence" if item.ndim else "a scalar"
        return "an object"
    if isinstance(item, Number):
        return "a scalar"
    if isinstance(item, Mapping | tuple) or dataclasses.is_dataclass(item):
        return "a record"
    if isinstance(item, Sequence) and not isinstance(item, str | bytes):
        return ("a sequence" if _holds_numbers(item) else "an object") if len(item) else None
    return "an object"


def _holds_numbers(rows: Sequence[Any]) -> bool:
    if isinstance(rows[0], list | tuple):
        return not rows[0] or _holds_numbers(rows[0])
    return _kind(rows[0]) in ("a scalar", "a sequence")


def _common_kind(items: Sequence[Any], where: str) -> str:
    kinds = [_kind(each) for each in items]
    first, kind = next(((i, each) for i, each in enumerate(kinds) if each), (0, "a sequence"))
    for i, each in enumerate(kinds):
        if each != kind and not (each is None and kind in ("a sequence", "an object")):
            raise ValueError(
                f"cannot collate {where}: sample {first} has {kind} ({items[first]!r:.40}) "
                f"but sample {i} has {each or 'a sequence'} ({items[i]!r:.40})"
            )
    return kind


def _fields(record: Any) -> Mapping[Any, Any]:
    if isinstance(record, Mapping):
        return record
    if isinstance(record, tuple):
        return dict(zip(getattr(record, "_fields", range(len(record))), record, strict=True))
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _columns(records: Sequence[Any], where: str) -> dict[Any, list[Any]]:
    fields = [_fields(each) for each in records]
    for i, each in enumerate(fields):
        if each.keys() != fields[0].keys():
            raise ValueError(
                f"cannot collate {where}: sample 0 has the fields {list(fields[0])} but sample {i} has "
                f"{list(each)}. A tuple is a record of fields, and a list is a sequence."
            )
    return {key: [each[key] for each in fields] for key in fields[0]}


def _like(record: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(record, Mapping):
        return fields
    if isinstance(record, tuple):
        return type(record)(**fields) if hasattr(record, "_fields") else tuple(fields.values())
    # Its __post_init__ is written for one sample, and it may be frozen.
    batch = copy.copy(record)
    for name, value in fields.items():
        object.__setattr__(batch, name, value)
    return batch


def _one_row(scalar: Any) -> Any:
    return scalar.reshape(1) if isinstance(scalar, Tensor | np.ndarray | np.generic) else [scalar]


def _pack(sequences: Sequence[Any], dtype: torch.dtype | None) -> tuple[Tensor, list[int]]:
    if dtype is None and all(isinstance(each, list) and not each for each in sequences):
        # Ids must be integers, whereas numbers of any other dtype can take integers in their place.
        dtype = torch.int64
    return packing.pack(sequences, dtype, None)


def _stacked(values: Tensor, lengths: list[int]) -> Tensor:
    for i, length in enumerate(lengths):
        if length != lengths[0]:
            raise ValueError(
                f"it is named dense, but sample 0 has {lengths[0]} rows and sample {i} has {length}"
            )
    return values.view(len(lengths), lengths[0], *values.shape[1:])
