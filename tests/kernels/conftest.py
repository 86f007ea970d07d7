import pytest
import torch

_TARGETS = [pytest.param(name, marks=pytest.mark.targets) for name in ("sm_80", "sm_90", "sm_100", "gfx942")]


@pytest.fixture(autouse=True)
def _seed() -> None:
    torch.manual_seed(0)


@pytest.fixture(params=_TARGETS)
def target(request: pytest.FixtureRequest):
    """Each GPU to compile for: `with target.compiling() as reports: op(cpu_tensors)`."""
    pytest.importorskip("triton")
    from tests.support.targets import Target

    return Target(request.param)
