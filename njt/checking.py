"""Tests that a function gives each sequence what it would give it alone."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from njt.boundary import unwrap, wrap
from njt.routing import map_tensors
from njt.tensor import JaggedTensor

# Batching changes the order of sums. These allow for that over a deep model, relative to an output's scale.
_TOLERANCE = {torch.float64: 1e-8, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 8e-2}


def check(function: Callable[..., Any], *inputs: Any, tolerance: float | None = None, **named: Any) -> Any:
    """Run `function` on the batch and on each sequence alone, and raise AssertionError where they differ.

    It finds code that uses T as a number, such as `x.sum(1) / x.size(1)`. Put models in eval mode first.

    Dense inputs whose first dim is B are split among the sequences. Their second dim is cropped if it is T,
    and so are the last two of a mask. Outputs are compared if they are jagged, or dense with a batch dim. If
    no dense input has two dims, scalar outputs are compared with those for a larger T. Empty sequences, which
    most dense ops refuse, are skipped. Returns the batch's result.

    Args:
        tolerance: The largest difference allowed, relative to each output's largest magnitude.
    """
    batches = [each for _, each in _leaves((inputs, named), "") if isinstance(each, JaggedTensor)]
    if not batches:
        raise TypeError("njt.check needs at least one JaggedTensor among the inputs")
    result = function(*inputs, **named)
    outputs, compared = dict(_leaves(result, "output")), False
    for i in batches[0].lengths().nonzero()[:, 0].tolist():
        with torch.no_grad():
            alone = function(*_alone(inputs, i, batches[0]), **_alone(named, i, batches[0]))
        for name, expected in _leaves(alone, "output"):
            found = _part(outputs[name], expected, i, batches[0])
            if found is not None:
                _compare(found, expected, f"{name} of sequence {i}", tolerance)
                compared = True
    _compare_with_larger_t(function, inputs, named, outputs, tolerance)
    if not compared:
        raise ValueError(
            "njt.check found no output with a part for each sequence: return one before it is reduced"
        )
    return result


@torch.no_grad()
def _compare_with_larger_t(
    function: Callable[..., Any], inputs: Any, named: Any, outputs: dict[str, Tensor], tolerance: float | None
) -> None:
    """A loss has no part for each sequence, but it must not change with T."""
    tensors = [each for _, each in _leaves((inputs, named), "")]
    scalars = [name for name, each in outputs.items() if each.dim() == 0]
    if not scalars or any(each.dim() > 1 and not isinstance(each, JaggedTensor) for each in tensors):
        return

    def widened(x: Tensor) -> Tensor:
        if not isinstance(x, JaggedTensor):
            return x
        return wrap(unwrap(x), x._frame._replace(rows=x._frame.rows.with_max_length(x.max_length + 1)))

    again = dict(_leaves(function(*map_tensors(widened, inputs), **map_tensors(widened, named)), "output"))
    for name in scalars:
        _compare(outputs[name].detach(), again[name], name, tolerance, "with a larger T")


def _leaves(tree: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(tree, Tensor):
        yield name, tree
    elif isinstance(tree, Mapping | list | tuple):
        for key, each in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _leaves(each, f"{name}[{key!r}]")


def _sequence(x: JaggedTensor, i: int) -> Tensor:
    """As a dense batch of one."""
    layout = x._frame.layout
    whole = wrap(unwrap(x).detach(), x._frame.laid_out(layout.unmerged()))
    batch = layout.axes.index("b")
    dense = whole.select(batch, i).unsqueeze(batch).clone(memory_format=torch.contiguous_format)
    for dim, axes in enumerate(layout.dims):
        dense = dense.flatten(dim, dim + len(axes) - 1)
    return dense


def _alone(tree: Any, i: int, model: JaggedTensor) -> Any:
    if isinstance(tree, JaggedTensor):
        return _sequence(tree, i)
    if isinstance(tree, Tensor):
        return _dense_alone(tree, i, model)
    if isinstance(tree, Mapping):
        return {key: _alone(each, i, model) for key, each in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(_alone(each, i, model) for each in tree)
    return tree


def _dense_alone(dense: Tensor, i: int, model: JaggedTensor) -> Tensor:
    rows, shape = model._frame.rows, dense.shape
    start, end = rows.host_offsets()[i : i + 2].tolist()
    # Only a mask's last dims can be told from features by their sizes, which must then differ.
    mask_dims = [] if rows.max_length in model._values.shape[1:] else list(range(dense.dim())[-2:])
    is_square = shape[-2:] == (rows.max_length,) * 2 and mask_dims
    if shape[:1] == (rows.batch,):
        dense, cropped = dense[i : i + 1], {1, *mask_dims} - {0}
    else:
        cropped = set(mask_dims if is_square else ())
    for dim in cropped:
        if shape[dim : dim + 1] == (rows.max_length,):
            dense = dense.narrow(dim, 0, end - start)
    return dense


def _part(output: Tensor, expected: Tensor, i: int, model: JaggedTensor) -> Tensor | None:
    """Sequence i's part of an output, or None if the output is about the whole batch."""
    if isinstance(output, JaggedTensor):
        return _sequence(output, i)
    batch = model._frame.rows.batch
    sizes = zip(output.shape, expected.shape, strict=False)
    dim = next((dim for dim, pair in enumerate(sizes) if pair == (batch, 1)), None)
    if dim is None:
        return None
    part = output.detach().narrow(dim, i, 1)
    return part[tuple(slice(size) for size in expected.shape)] if part.dim() == expected.dim() else part


def _compare(
    found: Tensor, expected: Tensor, where: str, tolerance: float | None, other: str = "alone"
) -> None:
    advice = "The function may use T as a number (take x.lengths() instead), mix sequences, or be random."
    if found.shape != expected.shape:
        raise AssertionError(
            f"{where} has shape {tuple(found.shape)} in the batch, {tuple(expected.shape)} {other}. {advice}"
        )
    relative = _TOLERANCE.get(expected.dtype.to_real(), 0.0) if tolerance is None else tolerance
    finite = expected[expected.isfinite()]
    allowed = relative * float(finite.abs().max()) if relative and finite.numel() else 0.0
    wrong = ~torch.isclose(found.to(expected.dtype), expected, rtol=0, atol=allowed, equal_nan=True)
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{where} is {found[at].item()} at {at} in the batch, but {expected[at].item()} {other}. {advice}"
        )
