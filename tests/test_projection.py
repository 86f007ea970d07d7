"""Layers on the CPUs where njt multiplies matrices itself."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from njt import JaggedTensor
from njt_kernels.ops import linear
from tests.support.alone import assert_as_alone, sequences

LENGTHS = [300, 0, 47, 700]
PRODUCTS = {
    "linear": lambda x, w, b: F.linear(x, w, b),
    "linear_by_name": lambda x, w, b: F.linear(x, weight=w, bias=b[:1]),
    "heads": lambda x, w, b: F.linear(torch.stack([x, -x], 1), w),
    "matmul": lambda x, w, b: x @ w.T,
    "addmm": lambda x, w, b: torch.addmm(b, x.view(-1, 64), w.T).view(*x.shape[:2], 80),
    "in_place": lambda x, w, b: F.linear(x, w, b).relu_(),
}


@pytest.fixture(autouse=True)
def _on_any_cpu(monkeypatch):
    monkeypatch.setattr(linear, "is_faster", lambda: True)


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return torch.nn.Linear(64, 80)


def counted(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_flop_counts()["Global"]


@pytest.mark.parametrize("name", PRODUCTS)
def test_products(layer, name):
    rows = sequences(LENGTHS[::2] + LENGTHS[3:], 64, dtype=torch.float32)

    def product(x):
        return PRODUCTS[name](x, layer.weight, layer.bias)

    assert torch.ops.njt.matrix_product in counted(lambda: product(JaggedTensor(rows)))
    assert_as_alone(product, rows, parameters=list(layer.parameters()), atol=1e-4, rtol=1e-4)


def test_the_count_of_operations_is_torch_s(layer):
    x = JaggedTensor(sequences(LENGTHS, 64, dtype=torch.float32))
    ours, dense = (counted(lambda x=x: layer(x).sum().backward(retain_graph=True)) for x in (x, x.values()))
    assert sum(ours.values()) == sum(dense.values())


def test_compiled(layer):
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_as_alone(
        lambda x: (compiled if isinstance(x, JaggedTensor) else layer)(x),
        sequences(LENGTHS, 64, dtype=torch.float32),
        parameters=list(layer.parameters()),
        atol=1e-4,
        rtol=1e-4,
    )


def test_autocast_and_other_weights_keep_torch_s_product(layer):
    x = JaggedTensor(sequences(LENGTHS, 64, dtype=torch.float32))
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    sparse = layer.weight.detach().to_sparse()
    assert_close(F.linear(x, sparse).values(), F.linear(x.values(), sparse))
