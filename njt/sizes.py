"""Comparisons of sizes that may be symbolic. The symbolic machinery is slow to import, so it loads on use."""

from typing import Any


def surely(condition: Any) -> bool:
    """True if the condition holds for every batch that the graph may see. Adds no guard."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def holds(condition: Any) -> bool:
    """True if the condition holds for this batch, under a guard. False if only the data could tell."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def is_one(size: Any) -> bool:
    """Graphs are specialised on sizes of 1, so a symbolic size is never 1."""
    return surely(size == 1)


def wrap_dim(dim: int, ndim: int) -> int:
    if not -ndim <= dim < ndim:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-ndim}, {ndim - 1}], but got {dim})"
        )
    return dim % ndim


def wrap_dims(dims: Any, ndim: int) -> list[int]:
    """One dim, several, or all of them for None or an empty list."""
    if isinstance(dims, int):
        return [wrap_dim(dims, ndim)]
    wrapped = [wrap_dim(dim, ndim) for dim in dims or range(ndim)]
    if len(set(wrapped)) < len(wrapped):
        raise RuntimeError(f"a dim appears multiple times in the list of dims {list(dims)}")
    return wrapped
