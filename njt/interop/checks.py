"""What a JaggedTensor must be like to take another form."""

import re

from njt.formatting import describe
from njt.tensor import JaggedTensor


def require_jagged(name: str, x: object) -> None:
    if not isinstance(x, JaggedTensor):
        raise TypeError(f"{name} takes a JaggedTensor, got {type(x).__name__}")


def require_layout(name: str, x: JaggedTensor, pattern: str, shape: str) -> None:
    """`pattern` is a regular expression for the layout's spelling, and `shape` says the same to the user."""
    require_jagged(name, x)
    if not re.fullmatch(pattern, " ".join(x._frame.layout.dims)):
        raise ValueError(f"{name} needs a shape of {shape}, got {describe(x)}: permute or view it first")
