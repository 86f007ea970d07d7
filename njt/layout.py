"""Where the batch and ragged dims of a tensor sit. A layout is static: it holds no sizes.

A layout spells each dim with one letter for each of its axes:

    b   the batch
    t   the ragged axis. Together with b it is stored as the rows, dim 0 of `values`
    s   a second ragged axis (the keys of attention scores), stored at its padded size
    d   a dense axis

So `(B, T, D)` is "b t d", its `view(-1, D)` is "bt d", and `(B * H, T, T)` scores are "bd t s". The d and s
axes are dims 1, 2, ... of `values`, in order.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any


class Layout:
    """Made only by `layout`, so equal layouts are identical."""

    def __init__(self, dims: tuple[str, ...]) -> None:
        self.dims = dims
        self.ndim = len(dims)
        self.axes = "".join(dims)
        self.merged = len(self.axes) > self.ndim
        self.is_standard = dims[:2] == ("b", "t") and not self.merged
        self.batch, self.ragged = self._dim_of("b"), self._dim_of("t")
        # Whether the ragged dim is merged with dense axes after it, and so is like a longer one.
        self.is_interleaved = len(dims[self.ragged]) > 1 and dims[self.ragged].rstrip("d") == "t"
        self.column = self._dim_of("s") if "s" in self.axes else None
        # How many of the last dims are also the last dims of the values.
        self.trailing = self.ndim - 1 - max(self.batch, self.ragged)
        # For each dim, where its axes are in (B, T, *values.shape[1:]).
        stored = iter(range(2, len(self.axes)))
        self.slots = tuple(
            tuple("bt".index(axis) if axis in "bt" else next(stored) for axis in dim) for dim in dims
        )
        self.order = tuple(slot for slots in self.slots for slot in slots)

    def __repr__(self) -> str:
        return " ".join(self.dims)

    def _dim_of(self, axis: str) -> int:
        return next(i for i, dim in enumerate(self.dims) if axis in dim)

    def is_dense(self, dim: int) -> bool:
        return self.dims[dim] == "d"

    def dense_from(self, dim: int) -> bool:
        """Whether `dim` and all later dims are dense."""
        return dim >= 0 and all(each == "d" for each in self.dims[dim:])

    def value_dim(self, dim: int) -> int:
        """The dim of the values that stores a "d" or "s" dim."""
        return self.slots[dim][0] - 1

    @property
    def stored_column(self) -> int:
        """The dim of the values that stores the s axis, which there must be."""
        return self.value_dim(self.dims.index("s"))

    def value_dims(self, dims: Iterable[int]) -> list[int]:
        """The dims of the values that store the d and s axes of `dims`."""
        return [slot - 1 for dim in dims for slot in self.slots[dim] if slot > 1]

    def shape(self, sizes: Sequence[Any]) -> list[Any]:
        """The padded shape, from `(B, T, *values.shape[1:])`."""
        if not self.merged:
            return [sizes[slot] for slot in self.order]
        return [math.prod(sizes[slot] for slot in slots) for slots in self.slots]

    def unmerged(self) -> "Layout":
        return layout(self.axes)

    def replace(self, dim: int, *dims: str) -> "Layout":
        return layout((*self.dims[:dim], *dims, *self.dims[dim + 1 :]))

    def insert(self, dim: int) -> "Layout":
        return layout((*self.dims[:dim], "d", *self.dims[dim:]))

    def without(self, dims: Sequence[int]) -> "Layout":
        return layout(each for i, each in enumerate(self.dims) if i not in dims)

    @functools.cache  # noqa: B019  Layouts are few, and never freed.
    def permuted(self, order: tuple[int, ...]) -> tuple["Layout", tuple[int, ...]]:
        """With its dims in this order, and the order that the dims of the values then take."""
        return layout(self.dims[dim] for dim in order), (0, *self.value_dims(order))

    def with_rank(self, ndim: int) -> "Layout":
        """With dense dims added in front, as broadcasting adds them."""
        return self if ndim == self.ndim else layout(("d",) * (ndim - self.ndim) + self.dims)

    def with_value_rank(self, rank: int) -> "Layout":
        """With dense dims added to or taken from the end, to describe values of this rank."""
        extra = rank + 1 - len(self.axes)
        if extra == 0:
            return self
        if extra < 0 and not self.dense_from(self.ndim + extra):
            raise ValueError(f"values of {rank} dims do not fit a batch laid out as ({self})")
        return layout((self.dims + ("d",) * extra)[: self.ndim + extra])


_interned = functools.cache(Layout)


def layout(dims: Iterable[str]) -> Layout:
    return _interned(tuple(dims))


def standard(value_rank: int) -> Layout:
    """`(B, T, ...)`."""
    return layout("bt" + "d" * (value_rank - 1))
