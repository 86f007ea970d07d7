"""Making, comparing and inverting offsets.

Bad entries raise where they are on the host. On a GPU they fail a device-side assertion.
"""

import functools

import torch
from torch import Tensor

from njt_kernels import checks, elements, internals, metadata
from njt_kernels.library import primitive


def check_integers(op: str, name: str, tensor: Tensor) -> None:
    if tensor.dim() != 1 or not elements.is_integer(tensor.dtype):
        raise ValueError(
            f"{op}: {name} must be a 1-D tensor of integers, "
            f"got {tensor.dtype} of shape {tuple(tensor.shape)}"
        )


def check_level(op: str, offsets: Tensor) -> None:
    check_integers(op, "offsets", offsets)
    if (offsets.shape[0] > 0) is not True:
        message = f"{op}: offsets need one entry more than there are sequences, and got none"
        internals.require(offsets.shape[0] > 0, message)


def _check_hints(op: str, total: int | None, max_length: int | None) -> None:
    checks.check_size(op, "the number of rows", total)
    checks.check_size(op, "max_length", max_length)


def _check_lengths_to_offsets(lengths: Tensor, total: int | None, max_length: int | None) -> None:
    check_integers("lengths_to_offsets", "lengths", lengths)
    _check_hints("lengths_to_offsets", total, max_length)


@primitive(
    "(Tensor lengths, SymInt? total=None, SymInt? max_length=None) -> Tensor", check=_check_lengths_to_offsets
)
def lengths_to_offsets(lengths: Tensor, total: int | None = None, max_length: int | None = None) -> Tensor:
    """Owned int64 offsets: 0, then the running sums of `lengths`.

    The lengths must lie from 0 to `max_length` and sum to `total`.
    """
    return lengths.new_empty(lengths.shape[0] + 1, dtype=torch.int64)


def _check_copy_offsets(
    offsets: Tensor, device: torch.device | None, total: int | None, max_length: int | None
) -> None:
    check_level("copy_offsets", offsets)
    _check_hints("copy_offsets", total, max_length)


@primitive(
    "(Tensor offsets, Device? device=None, SymInt? total=None, SymInt? max_length=None) -> Tensor",
    check=_check_copy_offsets,
)
def copy_offsets(
    offsets: Tensor,
    device: torch.device | None = None,
    total: int | None = None,
    max_length: int | None = None,
) -> Tensor:
    """An owned int64 copy of `offsets` on `device`, which keeps their host copy and their identity.

    They must rise from 0 to `total` in steps of at most `max_length`.
    """
    return offsets.new_empty(offsets.shape, dtype=torch.int64, device=device or offsets.device)


def _check_select_offsets(
    offsets: Tensor, index: Tensor, source_rows: int, total: int | None, max_length: int | None
) -> None:
    checks.check_offsets("select_offsets", offsets, source_rows, offsets.device)
    check_integers("select_offsets", "index", index)
    _check_hints("select_offsets", total, max_length)
    if not index.is_cpu and index.device != offsets.device:
        raise ValueError(f"select_offsets: index is on {index.device}, not on the CPU or {offsets.device}")


@primitive(
    "(Tensor offsets, Tensor index, SymInt source_rows, SymInt? total=None, SymInt? max_length=None)"
    " -> (Tensor, Tensor)",
    check=_check_select_offsets,
)
def select_offsets(
    offsets: Tensor, index: Tensor, source_rows: int, total: int | None = None, max_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """Where the sequences `index` start among `source_rows` rows, and the owned offsets that pack them.

    `index` may be on the CPU. The chosen lengths must be at most `max_length` and sum to `total`.
    """
    return offsets.new_empty(index.shape[0]), offsets.new_empty(index.shape[0] + 1)


def _check_same_offsets(a: Tensor, b: Tensor) -> None:
    check_integers("same_offsets", "offsets", a)
    check_integers("same_offsets", "offsets", b)
    if (a.shape[0] == b.shape[0]) is not True:
        message = f"the batches hold {a.shape[0] - 1} and {b.shape[0] - 1} sequences"
        internals.require(a.shape[0] == b.shape[0], message)


@primitive("(Tensor a, Tensor b) -> Tensor", check=_check_same_offsets)
def same_offsets(a: Tensor, b: Tensor) -> Tensor:
    """A 0-d True on the CPU if the offsets are equal, else an error. An owned pair is compared once."""
    # For meta offsets this is a real tensor, which callers assert.
    return torch.ones((), dtype=torch.bool, device="cpu")


def _check_rows(op: str, offsets: Tensor, rows: int) -> None:
    checks.check_size(op, "rows", rows)
    checks.check_offsets(op, offsets, rows, offsets.device)


@primitive("(Tensor offsets, SymInt rows) -> Tensor", check=functools.partial(_check_rows, "checked_offsets"))
def checked_offsets(offsets: Tensor, rows: int) -> Tensor:
    """A plain copy of offsets that rise from 0 to `rows`, for generated code that checks nothing itself."""
    return offsets.new_empty(offsets.shape)


@primitive("(Tensor offsets, SymInt rows) -> Tensor", check=functools.partial(_check_rows, "row_index"))
def row_index(offsets: Tensor, rows: int) -> Tensor:
    """`(2, rows)` int64: each row's sequence, and its position in that sequence."""
    return offsets.new_empty((2, rows))


def cached_row_index(offsets: Tensor, rows: int) -> Tensor:
    """`row_index`, computed once for owned offsets. Neither modify it nor return it from an op."""
    if torch.compiler.is_compiling() or not checks.has_data(offsets):
        return row_index(offsets, rows)
    return metadata.cached(offsets, ("row index", rows), lambda: row_index(offsets, rows))
