import pytest

from njt_kernels import internals


@pytest.fixture
def seeds(request):
    """`seeds(count)` is that many seeds, or a tenth of them in the interpreter, which is slow."""
    share = 10 if request.node.get_closest_marker("interpreter") else 1
    return lambda count: range(max(count // share, 1))


@pytest.fixture
def unread(monkeypatch):
    """Takes the path of a GPU and of a compiled graph, where the host does not know the offsets."""
    monkeypatch.setattr(internals, "is_recording", lambda: True)
