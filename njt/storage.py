"""Saving, pickling, copying and sharing between processes. docs/storage.md specifies the stored format."""

import copy
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from njt.boundary import unwrap
from njt.cropping import fill_absent
from njt.layout import Layout, layout
from njt.reshaping import contiguous_strides
from njt.routing import function_rule
from njt.structure import Frame, Ragged
from njt.tensor import JaggedTensor, make
from njt_kernels import entries, metadata, owned

VERSION = 1
_FIELDS = {
    "values": Tensor,
    "dims": str,
    "offsets": tuple,
    "max_lengths": tuple,
    "contiguous": bool,
    "requires_grad": bool,
    "parameter": bool,
}
_ENTRY = np.dtype("<i8")
_INVALID = "invalid stored JaggedTensor"


class _StoredOffsets:
    """One for each offsets tensor, so that pickle writes it once and its users share it again when loaded.

    It is written as bytes. A tensor would follow `map_location` off the host, and in torch's older file
    format would still be unfilled when it is checked.
    """

    def __init__(self, host: np.ndarray) -> None:
        self.host = host

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_offsets, (self.host.astype(_ENTRY).tobytes(),)


def _stored_offsets(ragged: Ragged) -> _StoredOffsets:
    return metadata.cached(ragged.offsets, "stored", lambda: _StoredOffsets(ragged.host_offsets()))


def _plain_values(x: JaggedTensor) -> Tensor:
    return unwrap(x).detach().resolve_conj().resolve_neg()


def _is_part_of_more(values: Tensor) -> bool:
    return values.untyped_storage().nbytes() > values.nbytes


def _reduced(x: JaggedTensor, values: Tensor) -> tuple[Any, ...]:
    if x.is_meta:
        raise ValueError("a JaggedTensor on the meta device has no lengths to store")
    raggeds = [each for each in (x._frame.rows, x._frame.columns) if each is not None]
    record = {
        "values": values,
        "dims": " ".join(x._frame.layout.dims),
        "offsets": tuple(_stored_offsets(each) for each in raggeds),
        "max_lengths": tuple(each.max_length for each in raggeds),
        "contiguous": x.is_contiguous(),
        "requires_grad": x.requires_grad,
        "parameter": isinstance(x, nn.Parameter),
    }
    return _rebuild_tensor, (VERSION, record)


@function_rule(Tensor.__reduce_ex__)
def reduce_for_file(function: Any, x: JaggedTensor, protocol: int) -> tuple[Any, ...]:
    """Writes x's own elements only, where torch would write all the memory behind them."""
    if type(x._values) is not Tensor:
        # torch 2.11 pickles a graph's stand-in inputs to make its cache key.
        return str, (x._stable_hash_for_caching(),)
    values = fill_absent(_plain_values(x), x._frame)
    return _reduced(x, values.clone() if _is_part_of_more(values) else values)


def reduce_for_process(x: JaggedTensor) -> tuple[Any, ...]:
    """The values go as they are, so that both processes see the same memory."""
    if not x.is_leaf:
        raise RuntimeError("a gradient cannot cross to another process: detach() the JaggedTensor first")
    return _reduced(x, _plain_values(x))


@function_rule(Tensor.share_memory_)
def share_memory(function: Any, x: JaggedTensor) -> JaggedTensor:
    x._values.share_memory_()
    return x


@function_rule(Tensor.__deepcopy__)
def deep_copy(function: Any, x: JaggedTensor, memo: dict[int, Any]) -> Tensor:
    """The copy shares x's offsets, which never change."""
    if not x.is_leaf:
        raise RuntimeError("only graph leaves support deepcopy: use clone(), or detach() the JaggedTensor")
    values = _plain_values(x)
    values = values.clone() if _is_part_of_more(values) else copy.deepcopy(values, memo)
    result = memo[id(x)] = make(values, x._frame, x._stride).requires_grad_(x.requires_grad)
    result.grad = copy.deepcopy(x.grad, memo)
    added = {name: each for name, each in vars(x).items() if name not in (*vars(result), "_aliases")}
    vars(result).update(copy.deepcopy(added, memo))
    return result


def _require(valid: bool, fault: str) -> None:
    if not valid:
        raise ValueError(f"{_INVALID}: {fault}")


def _rebuild_offsets(data: bytes) -> Tensor:
    _require(
        isinstance(data, bytes) and len(data) > 0 and len(data) % _ENTRY.itemsize == 0,
        "offsets must be the bytes of one or more int64 entries",
    )
    host = np.frombuffer(data, _ENTRY).astype(np.int64)
    entries.check_offsets(_INVALID, host, None, None)
    return owned.from_host(host, torch.device("cpu"))


def _rebuild_tensor(version: int, record: dict[str, Any]) -> Tensor:
    """Never reads the values, which torch.load may map, or fill in later."""
    if type(version) is not int or version != VERSION:
        raise ValueError(
            f"this JaggedTensor is stored in format {version!r}, but this njt reads only format {VERSION}: "
            "upgrade njt"
        )
    _check_fields(record)
    values = record["values"]
    frame = _checked_frame(values, record["dims"], record["offsets"], record["max_lengths"])
    x = make(values, frame.to(values.device))
    if record["contiguous"] and not x.is_contiguous():
        x = make(values, x._frame, contiguous_strides(x.shape))
    if record["parameter"]:
        return nn.Parameter(x, record["requires_grad"])
    return x.requires_grad_(record["requires_grad"])


def _check_fields(record: Any) -> None:
    _require(
        isinstance(record, dict) and record.keys() == _FIELDS.keys(),
        f"the record must have the fields {', '.join(_FIELDS)}",
    )
    for name, kind in _FIELDS.items():
        _require(type(record[name]) is kind, f"{name} must be a {kind.__name__}")
    values = record["values"]
    _require(
        values.layout == torch.strided and not (values.is_nested or values.is_quantized),
        "values must be a dense tensor",
    )
    _require(
        values.is_floating_point() or values.is_complex() or not record["requires_grad"],
        f"values of {values.dtype} cannot require a gradient",
    )


def _checked_layout(spelling: str, value_rank: int) -> Layout:
    dims = spelling.split(" ")
    axes = "".join(dims)
    _require(
        all(dims)
        and "".join(sorted(axes.replace("d", ""))) in ("bt", "bst")
        and axes.count("s") == dims.count("s"),
        f"dims {spelling!r} is not a layout",
    )
    _require(len(axes) == value_rank + 1, f"dims {spelling!r} does not fit values of {value_rank} dims")
    return layout(dims)


def _checked_frame(values: Tensor, dims: str, offsets: Any, max_lengths: Any) -> Frame:
    spelled = _checked_layout(dims, values.dim())
    count = 1 if spelled.column is None else 2
    _require(
        len(offsets) == len(max_lengths) == count,
        f"dims {dims!r} needs {count} of offsets and of max_lengths",
    )
    rows = _checked_ragged(offsets[0], max_lengths[0], values.shape[0])
    # The strides of the padded tensor must fit too.
    row_size = max(values.stride(0), values.shape[1:].numel(), 1)
    _require(max(rows.batch, 1) * rows.max_length * row_size < 2**63, "the padded size overflows int64")
    if spelled.column is None:
        return Frame(spelled, rows)
    columns = _checked_ragged(offsets[1], max_lengths[1], None)
    _require(columns.batch == rows.batch, f"its ragged dims hold {rows.batch} and {columns.batch} sequences")
    width = values.shape[spelled.stored_column]
    _require(columns.max_length == width, f"max_lengths[1] is {columns.max_length}, but values have {width}")
    return Frame(spelled, rows, columns)


def _checked_ragged(offsets: Any, max_length: Any, rows: int | None) -> Ragged:
    _require(
        type(offsets) is Tensor and offsets.layout == torch.strided and metadata.lookup(offsets) is not None,
        "offsets must come from njt._rebuild_offsets",
    )
    _require(type(max_length) is int and 0 <= max_length < 2**63, f"{max_length!r} is not a max_length")
    host = metadata.host_offsets(offsets)
    entries.check_offsets(_INVALID, host, rows, max_length)
    return Ragged.of(offsets, max_length, int(host[-1]))


# Files name these two as attributes of the package, so that this module is free to move.
_rebuild_offsets.__module__ = _rebuild_tensor.__module__ = "njt"
torch.serialization.add_safe_globals([_rebuild_offsets, _rebuild_tensor])
ForkingPickler.register(JaggedTensor, reduce_for_process)
