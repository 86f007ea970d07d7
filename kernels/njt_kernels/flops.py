"""FLOP formulas, which wait for the user to import `torch.utils.flop_counter`: it imports Triton."""

import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

_COUNTER = "torch.utils.flop_counter"
_waiting: list[tuple[list[Any], Callable[..., int], bool]] = []


def count_flops(ops: list[Any], formula: Callable[..., int], get_raw: bool = False) -> None:
    """`register_flop_formula(ops, get_raw)(formula)`, now or as soon as that function exists."""
    if _COUNTER in sys.modules:
        sys.modules[_COUNTER].register_flop_formula(ops, get_raw)(formula)
    else:
        _waiting.append((ops, formula, get_raw))


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        while _waiting:
            count_flops(*_waiting.pop())


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _COUNTER else None
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


if _COUNTER not in sys.modules:
    sys.meta_path.insert(0, _Finder())
