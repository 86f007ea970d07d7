"""Writes supported-ops.md from the rule tables."""

import collections
import inspect
import textwrap
from pathlib import Path

from njt import routing
from njt.rules import independent

PAGE = Path(__file__).with_name("supported-ops.md")
_INTRODUCTION = """\
# Supported ops

`python docs/list_ops.py` writes this page from the rule tables. The names are ATen's: the functions, methods
and modules built on them work too. So do all ops that torch tags as pointwise, and the in-place, `out=` and
`_copy` forms of any op here. An op raises where it would mix different sequences, as `cumsum(0)` would.
"""


def text() -> str:
    names = collections.defaultdict(set)
    # Of the function rules, only these add an op. The others are short cuts, or about metadata.
    functions = {
        name: independent.by_length for each in independent.SIZED_IN_PYTHON.values() for name in each.split()
    }
    for name, rule in {**functions, **routing.RULES}.items():
        if not name.startswith(("_", "njt::", "sym_")) and not name.endswith("_backward"):
            names[inspect.getmodule(getattr(rule, "func", rule))].add(name.partition(".")[0])
    sections = [_INTRODUCTION]
    for module in sorted(names, key=lambda module: module.__name__):
        title = module.__name__.rpartition(".")[2].capitalize()
        listed = textwrap.fill(", ".join(f"`{name}`" for name in sorted(names[module])), 110)
        sections.append(f"## {title}\n\n{inspect.getdoc(module)}\n\n{listed}\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
