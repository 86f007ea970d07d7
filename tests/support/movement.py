"""Inputs and comparisons for the primitives that move rows without changing them."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch
from torch import Tensor

DTYPES = [
    torch.bool,
    torch.uint8,
    torch.uint16,
    torch.int64,
    torch.float8_e4m3fn,
    torch.bfloat16,
    torch.float64,
    torch.complex64,
    torch.complex128,
]
ROW_SHAPES = [(), (3,), (8,), (2, 6), (200,), (0,)]
# Offsets of 64 rows that a kernel must survive, since on a GPU it runs before their check fails.
BAD_OFFSETS = [[0, 60, 2, 64], [0, 5, 9, 1 << 40], [-(1 << 40), 3, 20, 64], [64, 40, 20, 0], [9, 9, 9, 9]]

_INTERPRETER = pytest.param(("triton", "cpu"), id="interpreter", marks=pytest.mark.interpreter)
_CUDA = [pytest.param(("triton", "cuda"), id="cuda", marks=pytest.mark.cuda)] * torch.cuda.is_available()
_CPU = [pytest.param((name, "cpu"), id=name) for name in ("reference", "numba")]
# Each narrows the `device` fixture.
on_the_host = pytest.mark.parametrize("device", [*_CPU, _INTERPRETER], indirect=True)
on_triton = pytest.mark.parametrize("device", [_INTERPRETER, *_CUDA], indirect=True)


def any_bits(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Random bit patterns, NaNs with payloads among them."""
    raw = torch.randint(0, 2 if dtype == torch.bool else 256, (*shape, dtype.itemsize), dtype=torch.uint8)
    return raw.view(dtype).squeeze(-1).to(device)


def assert_same_bits(actual: Tensor, expected: Tensor) -> None:
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.is_contiguous()
    assert torch.equal(actual.cpu().flatten().view(torch.uint8), expected.cpu().flatten().view(torch.uint8))


@contextlib.contextmanager
def no_host_reads() -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def run_python(code: str) -> subprocess.CompletedProcess[str]:
    root = Path(__file__).parents[2]
    setup = f"import sys; sys.path[:0] = {[str(root), str(root / 'kernels')]}\n"
    return subprocess.run([sys.executable, "-c", setup + code], capture_output=True, text=True, timeout=300)
