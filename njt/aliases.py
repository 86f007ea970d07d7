"""Catches in-place changes whose effect would differ from that on a dense tensor."""

from typing import Any

from torch import Tensor

from njt import internals

_WATCHED = 32


class Aliases:
    """Shared by a JaggedTensor and its views, and verified whenever their values are read."""

    __slots__ = ("copies", "history", "source")

    def __init__(self, source: Tensor | None = None) -> None:
        # Selections along the ragged dim, which are views of a dense tensor but copies here.
        self.copies: dict[str, tuple[Tensor, int | None]] = {}
        # The user's tensor that the values share their memory with.
        self.source = source
        self.history: Any = None if source is None else source.grad_fn

    def note_copy(self, description: str, values: Tensor) -> None:
        """Only the latest are watched, so that a loop over positions stays linear."""
        self.copies[description] = (internals.version_counter(values), internals.version(values))
        if len(self.copies) > _WATCHED:
            del self.copies[next(iter(self.copies))]

    def forget_changed_copies(self) -> None:
        """`x[:, 0] += 1` changes a copy and then assigns it."""
        self.copies = {key: each for key, each in self.copies.items() if not _changed(*each)}

    def verify(self) -> None:
        for description, each in self.copies.items():
            if _changed(*each):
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
