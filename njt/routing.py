"""Finds the rule for an op, and runs it.

A rule takes the op and its arguments. It unwraps the values, runs plain ops on them and wraps the result,
*above* autograd, so autograd differentiates the plain ops. No stock derivative sees the padded shape, where
it would count rows that do not exist, and so no rule needs a backward rule.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from njt import internals
from njt.errors import Unsupported
from njt.formatting import describe_all
from njt.internals import Op

Rule = Callable[..., Any]
_Rule = TypeVar("_Rule", bound=Rule)

# By "name" or "name.overload" of an ATen op.
RULES: dict[str, Rule] = {}
# By torch function, for those that are not one ATen op, and as short cuts for the commonest that are.
FUNCTIONS: dict[Any, Rule] = {}
# Each gives the rule for a kind of op that RULES does not list, or None.
FAMILIES: list[Callable[[Op], Rule | None]] = []
# Each is tried when a rule raises Unsupported, and answers or returns NotImplemented.
LAST_RESORTS: list[Rule] = []


def rule(names: str) -> Callable[[_Rule], _Rule]:
    """Register a rule for the ATen ops in a space-separated list."""

    def register(function: _Rule) -> _Rule:
        for name in names.split():
            if name in RULES:
                raise ValueError(f"{name} already has a rule")
            RULES[name] = function
        return function

    return register


def function_rule(*functions: Any) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        FUNCTIONS.update(dict.fromkeys(functions, function))
        return function

    return register


def family(find: Callable[[Op], Rule | None]) -> Callable[[Op], Rule | None]:
    FAMILIES.append(find)
    return find


def last_resort(function: _Rule) -> _Rule:
    LAST_RESORTS.append(function)
    return function


@functools.cache
def rule_for(op: Op) -> Rule:
    name, overload = internals.op_names(op)
    if not any(argument.is_out for argument in internals.schema(op).arguments):
        listed = RULES.get(f"{name}.{overload}") or RULES.get(name)
        if listed is not None:
            return listed
    return next(filter(None, (find(op) for find in FAMILIES)), _no_rule)


def _no_rule(op: Op, *args: Any, **kwargs: Any) -> None:
    raise Unsupported("it has no rule")


def run_op(op: Op, args: Any, kwargs: dict[str, Any], last_resorts: Iterable[Rule] = LAST_RESORTS) -> Any:
    try:
        return rule_for(op)(op, *args, **kwargs)
    except Unsupported as error:
        for attempt in last_resorts:
            if (result := attempt(op, *args, **kwargs)) is not NotImplemented:
                return result
        error.locate(internals.op_names(op)[0], describe_all(tensors_in((args, kwargs))))
        raise


@contextlib.contextmanager
def located(name: str, *operands: Any) -> Iterator[None]:
    """For a function rule, what `run_op` does for an op: names it in a refusal."""
    try:
        yield
    except Unsupported as error:
        error.locate(name, describe_all(tensors_in(operands)))
        raise


def tensors_in(tree: Any) -> Iterator[Tensor]:
    """The tensors in nested arguments."""
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, list | tuple | dict):
        for each in tree.values() if isinstance(tree, dict) else tree:
            yield from tensors_in(each)


def map_tensors(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return change(tree)
    if isinstance(tree, dict):
        return {name: map_tensors(change, each) for name, each in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(map_tensors(change, each) for each in tree)
    return tree


def natively(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Let torch run a function on the wrapper itself, with its own autograd."""
    with internals.without_torch_function():
        return function(*args, **kwargs)


def tracked_view(view: Rule) -> Rule:
    """For an op that views the same sequences. Autograd must know of it, to follow in-place changes.

    So the op goes on down through autograd, and comes back by __torch_dispatch__, with gradients off.
    """

    @functools.wraps(view)
    def run(op: Op, *args: Any, **kwargs: Any) -> Any:
        return natively(op, *args, **kwargs) if torch.is_grad_enabled() else view(op, *args, **kwargs)

    return run


def bind(op: Op, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of an op by name, defaults included."""
    names, defaults = _signature(op)
    return {**defaults, **dict(zip(names, args, strict=False)), **kwargs}


@functools.cache
def _signature(op: Op) -> tuple[list[str], dict[str, Any]]:
    arguments = internals.schema(op).arguments
    return [each.name for each in arguments], {each.name: each.default_value for each in arguments}
