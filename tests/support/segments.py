"""Inputs and comparisons for tests whose oracle is a dense op on each segment alone."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor

from njt_kernels import metadata

# Short, empty and, under shrunk tiles, long segments, each next to the others.
MIXED = [3, 0, 37, 1, 0, 0, 8, 16, 9, 70, 2, 0]
EDGE_LENGTHS = {"no_sequences": [], "all_empty": [0, 0], "one_row": [1], "one_long": [0, 50]}
# Sizes that Triton would specialise on: 1, multiples of 16 and others, with and without long segments.
CHANGING_BATCHES = [[1], [16] * 16, [3, 5000], [4096, 0, 4096]]
# Rows that share a vector, fill one, and end in the middle of one.
WIDTHS = [1, 2, 3, 4, 8, 16, 17, 32, 40]
_TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 2e-5, torch.complex64: 2e-5}


def shrink_pieces(tiles: Callable[..., None]) -> None:
    """Cut every segment of 16 rows or more, and walk its rows and its slots in several tiles."""
    tiles("triton.pieces", TILE=128, TILE_ROWS=4, TILE_BYTES=32, SERIAL_TILES=2, PIECE_TILES=2)
    tiles("triton.fold", SLOT_TILE=32, SLOT_COLUMNS=8)
    tiles("numba.pieces", PIECE=8, PIECES=16, SHORT_PIECE=1)


def restore_pieces(monkeypatch: pytest.MonkeyPatch, tiles: Callable[..., None], device: torch.device) -> None:
    """Tiles for a long input: the usual ones, but taller in the interpreter, which pays for each."""
    monkeypatch.undo()
    if device.type == "cpu":
        tiles("triton.pieces", TILE=4096, TILE_ROWS=4096, LOADS=128, PIECE_TILES=8, SERIAL_TILES=8)


def offsets_of(lengths: Sequence[int], device: torch.device | str = "cpu") -> Tensor:
    """Offsets with a metadata cache, like those of a JaggedTensor."""
    host = np.array([0, *itertools.accumulate(lengths)], np.int64)
    return metadata.own(torch.tensor(host, device=device), host)


def sample(*shape: int, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu") -> Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=dtype).to(device).requires_grad_()
    return torch.randint(-3, 4, shape).to(device, dtype)


def layouts(values: Tensor) -> dict[str, Tensor]:
    """Tensors of the shape of `values (N, ..., D)` that are not contiguous."""
    values = values.detach()
    return {
        "row_gaps": torch.cat([values, values], -1)[..., : values.shape[-1]],
        "column_gaps": values.repeat_interleave(2, -1)[..., ::2],
        "rows_last": values.movedim(0, -1).contiguous().movedim(-1, 0),
        "one_row": values[:1].expand(values.shape),
        "one_column": values[..., :1].expand(values.shape),
    }


def _exact(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64)) if inexact else tensor


def _assert_close(actual: Tensor, expected: Tensor) -> None:
    """Rounding errors scale with the largest term of a sum, not with its result."""
    tolerance = _TOLERANCES.get(actual.dtype, 1e-11)
    scale = float(_exact(expected * 1.0).abs().nan_to_num(0, 0).max()) if expected.numel() else 0
    exact = not (actual.is_floating_point() or actual.is_complex())
    torch.testing.assert_close(
        _exact(actual),
        expected.to(_exact(actual).dtype),
        rtol=0 if exact else tolerance,
        atol=0 if exact else tolerance * min(scale, 10),
        equal_nan=True,
    )


def assert_matches(op: Callable[..., Tensor], oracle: Callable[..., Tensor], *inputs: Tensor) -> None:
    """Compare values, and the gradients of inputs that need them, with the oracle on CPU doubles."""
    copies = [_exact(tensor).requires_grad_(tensor.requires_grad) for tensor in inputs]
    actual, expected = op(*inputs), oracle(*copies)
    assert (actual.dtype, actual.device) == (inputs[0].dtype, inputs[0].device)
    assert actual.is_contiguous()
    _assert_close(actual, expected.detach())
    if not expected.requires_grad:
        return
    grad = torch.randn_like(actual)
    gradients = torch.autograd.grad(actual, inputs, grad)
    wanted = torch.autograd.grad(expected, copies, _exact(grad), materialize_grads=True)
    for gradient, want in zip(gradients, wanted, strict=True):
        _assert_close(gradient, want)


def each_alone(function: Callable[[Tensor], Tensor], lengths: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """An oracle that joins the rows that `function` gives for each segment."""

    def oracle(values: Tensor) -> Tensor:
        return torch.cat([values[:0], *map(function, values.split(list(lengths)))])

    return oracle


def assert_op_is_sound(op: Callable[..., Tensor], *args: object) -> None:
    """First and second derivatives, the schema, the fake and tracing, for doubles on the CPU."""
    assert torch.autograd.gradcheck(op, args, fast_mode=True)
    assert torch.autograd.gradgradcheck(op, args, fast_mode=True)
    torch.library.opcheck(op.op, args)
    on_meta = op(*(arg.to("meta") if isinstance(arg, Tensor) else arg for arg in args))
    with torch.inference_mode():
        assert on_meta.shape == op(*args).shape


def assert_compiled_once(reports: Sequence[Any]) -> None:
    names = sorted(name for name, _ in {(report.name, report.key) for report in reports})
    assert len(names) == len(set(names)), f"compiled: {names}"
