"""The rules, one module for each family of ops. Importing a module registers its rules."""

from njt.rules import (  # noqa: F401
    accessors,
    assignment,
    attention,
    composites,
    copies,
    extrema,
    functions,
    independent,
    indexing,
    joining,
    layers,
    losses,
    matmul,
    mutation,
    pointwise,
    reductions,
    scans,
    shortcuts,
    slicing,
    views,
)
