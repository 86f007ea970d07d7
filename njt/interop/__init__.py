"""To and from other ways of holding sequences. Values are shared wherever the two store them alike."""

from njt.interop.arrow import from_arrow, to_arrow
from njt.interop.nested import from_nested, to_nested
from njt.interop.packed import from_packed, to_packed
from njt.interop.varlen import Varlen, to_varlen

__all__ = [
    "Varlen",
    "from_arrow",
    "from_nested",
    "from_packed",
    "to_arrow",
    "to_nested",
    "to_packed",
    "to_varlen",
]
