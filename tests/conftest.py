"""Runs a test on every backend that this machine has. `pytest -m cuda` selects the runs on a GPU."""

import contextlib
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch

from njt_kernels.backends import backend

_MARKERS = {
    "cuda": "needs a CUDA GPU",
    "interpreter": "runs Triton kernels in the interpreter",
    "slow": "takes long, and runs only with -m slow",
    "targets": "compiles Triton kernels for GPUs that need not be present",
}
_RUNS = [
    pytest.param(("reference", "cpu"), id="reference"),
    pytest.param(("numba", "cpu"), id="numba"),
    pytest.param(("triton", "cpu"), id="interpreter", marks=pytest.mark.interpreter),
]
if torch.cuda.is_available():
    _RUNS += [
        pytest.param(("triton", "cuda"), id="cuda", marks=pytest.mark.cuda),
        pytest.param(("reference", "cuda"), id="cuda_reference", marks=pytest.mark.cuda),
    ]


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        # Workers that each start a thread for every core spend their time waiting for one another.
        torch.set_num_threads(1)
    for name, meaning in _MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip(_MARKERS["cuda"])


@pytest.fixture(params=_RUNS)
def device(request: pytest.FixtureRequest) -> Iterator[torch.device]:
    """Where to put the test's tensors, with one backend forced."""
    name, device_type = request.param
    if name != "reference":
        pytest.importorskip(name)
    with contextlib.ExitStack() as stack:
        stack.enter_context(backend(name))
        if request.param == ("triton", "cpu"):
            from tests.support.interpreter import interpreting

            stack.enter_context(interpreting())
        yield torch.device(device_type)


@pytest.fixture
def tiles(monkeypatch: pytest.MonkeyPatch) -> Callable[..., None]:
    """`tiles("triton.scan", TILE=16)` sets a module's constants for one test, so tiny inputs cross tiles."""

    def shrink(module: str, **constants: Any) -> None:
        package = module.partition(".")[0]
        if package in ("triton", "numba") and importlib.util.find_spec(package) is None:
            return
        for name, value in constants.items():
            monkeypatch.setattr(importlib.import_module(f"njt_kernels.{module}"), name, value)

    return shrink
