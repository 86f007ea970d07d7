"""Catches in-place changes whose effect would differ from that on a dense tensor."""

import weakref
from typing import Any

from torch import Tensor

from njt import internals
from njt.errors import Unsupported

_WATCHED = 32
_LOST_VIEW = (
    "this JaggedTensor shares its memory with another across the edge of a compiled graph, where an in-place "
    "change cannot be followed. Use the out-of-place op, or clone() it first."
)


class Aliases:
    """Shared by a JaggedTensor and its views, and verified whenever their values are read."""

    __slots__ = ("copies", "history", "source")

    def __init__(self, source: Tensor | None = None) -> None:
        # Selections along the ragged dim, which are views of a dense tensor but copies here.
        self.copies: dict[str, tuple[Tensor, int | None, int | None]] = {}
        # The user's tensor that the values share their memory with.
        self.source = source
        self.history: Any = None if source is None else source.grad_fn

    def note_copy(self, description: str, copy: Tensor, values: Tensor) -> None:
        """Only the latest are watched, so that a loop over positions stays linear."""
        if type(copy) is Tensor:
            copy.untyped_storage().__dict__["_njt_selection"] = True
        self.copies[description] = (
            internals.version_counter(copy),
            internals.version(copy),
            internals.version(values),
        )
        if len(self.copies) > _WATCHED:
            del self.copies[next(iter(self.copies))]

    def note_change(self, values: Tensor) -> None:
        """An in-place op, which is no assignment of a copy, has changed the values."""
        now = internals.version(values)
        self.copies = {key: (copy, version, now) for key, (copy, version, _) in self.copies.items()}

    def forget_changed_copies(self) -> None:
        """`x[:, 0] += 1` changes a copy and then assigns it."""
        self.copies = {key: each for key, each in self.copies.items() if not _changed(*each[:2])}

    def verify(self, values: Tensor) -> None:
        for description, (copy, version, own_version) in self.copies.items():
            # Values that have changed too were assigned to, perhaps in compiled code.
            if _changed(copy, version) and not _changed(values, own_version):
                raise RuntimeError(
                    f"{description} of a JaggedTensor is a copy, so changing it in place has not changed the "
                    "JaggedTensor. Assign instead, as in x[:, 0] = y, or clone() the selection first."
                )
        if self.source is not None and self._history_changed(self.source):
            raise RuntimeError(
                "the values of this JaggedTensor were changed in place, through the tensor that it was built "
                "from, by an op that needs a gradient. Change the JaggedTensor instead, or build it again."
            )

    def _history_changed(self, source: Tensor) -> bool:
        base = internals.view_base(source)
        # A view of a parameter gets a new, equivalent history after each optimiser step.
        return source.grad_fn is not self.history and not (base is not None and base.is_leaf)


def _changed(values: Tensor, version: int | None) -> bool:
    return internals.version(values) != version


def note_compiled_boundary(x: Tensor, values: Tensor) -> None:
    """x enters or leaves a compiled function, which does not keep track of which subclasses are views."""
    root = _root(x)
    notes = values.untyped_storage().__dict__
    notes.setdefault("_njt_roots", weakref.WeakValueDictionary())[id(root)] = root


def require_known_views(x: Tensor, values: Tensor) -> None:
    """Before an in-place change that needs a gradient, which autograd must apply to every view."""
    roots = values.untyped_storage().__dict__.get("_njt_roots", {})
    if any(each is not _root(x) and each.requires_grad for each in roots.values()):
        raise RuntimeError(_LOST_VIEW)


def is_selection(values: Tensor) -> bool:
    """Whether these are the values of a copy that an `Aliases` has noted."""
    return type(values) is Tensor and "_njt_selection" in values.untyped_storage().__dict__


def note_graph_input(values: Tensor) -> None:
    """On the stand-in that Dynamo has for the values."""
    values.untyped_storage().__dict__["_njt_input"] = True


def refuse_change_to_graph_input(values: Tensor) -> None:
    """Under Inductor, AOTAutograd miscounts the outputs after one that needs a gradient (seen on 2.13)."""
    if "_njt_input" in values.untyped_storage().__dict__:
        raise Unsupported("it is an input of the compiled graph and needs a gradient; clone() it first")


def _root(x: Tensor) -> Tensor:
    base = internals.view_base(x)
    return x if base is None else base
