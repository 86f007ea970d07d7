"""Faults that users of other jagged libraries have hit, on every backend.

Malformed input is in test_construction.py, and the same faults in FBGEMM's ops are under fbgemm/.
"""

import io

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from njt import JaggedTensor
from tests.support.alone import assert_as_alone, sequences

LOOSE = {"rtol": 1e-3, "atol": 1e-3}


@pytest.fixture
def x(device):
    return JaggedTensor([[1.0, 2], [3], [4, 5, 6]], device=device, requires_grad=True)


def rows(lengths, device, *shape):
    return sequences(lengths, *shape, dtype=torch.float32, device=device)


def test_ops_on_the_batch_and_inside_sequences(x):
    assert torch.cat([x, x]).tolist() == x.tolist() * 2
    assert torch.index_select(x, 0, torch.tensor([2, 0], device=x.device)).tolist() == [[4, 5, 6], [1, 2]]
    assert x[1:].tolist() == [[3], [4, 5, 6]]
    assert x[:, :2].tolist() == [[1, 2], [3], [4, 5]]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.sum(1), [1, 1, 1, 1, 1, 1]),
        (lambda x: x.mean(1), [1 / 2, 1 / 2, 1, 1 / 3, 1 / 3, 1 / 3]),
        (lambda x: x.var(1, correction=0), [-1 / 2, 1 / 2, 0, -2 / 3, 0, 2 / 3]),
        (lambda x: x[:2], [1, 1, 1, 0, 0, 0]),
        (lambda x: x[[0, 0, 1]], [2, 2, 1, 0, 0, 0]),
        (lambda x: JaggedTensor.from_padded(x.to_padded(), [1, 1, 2]), [1, 0, 1, 1, 1, 0]),
    ],
)
def test_gradients_across_the_boundary(function, expected, x):
    function(x).sum().backward()
    assert x.grad.values().tolist() == pytest.approx(expected, abs=1e-6)


def test_row_p_of_a_table_meets_row_p_of_each_sequence(device):
    table = torch.randn(1, 4, 3, device=device, requires_grad=True)
    assert_as_alone(lambda x: x * table[:, : x.size(1)], rows([2, 4, 1], device, 3), parameters=[table])


def test_a_triangular_mask(device):
    def attend(x):
        mask = torch.ones(x.size(1), x.size(1), dtype=torch.bool, device=device).tril()
        return F.scaled_dot_product_attention(x, x, x, mask)

    assert_as_alone(attend, rows([2, 4, 3], device, 8), **LOOSE)


def test_batches_built_apart_combine(x):
    assert (x + JaggedTensor(x.tolist(), device=x.device)).tolist() == (2 * x).tolist()
    assert (x * JaggedTensor.from_padded(x.to_padded(), x.lengths())).tolist() == x.square().tolist()


def test_queries_of_lengths_zero_and_one(device):
    assert_as_alone(
        lambda q, k: F.scaled_dot_product_attention(q, k, k),
        rows([0, 1, 0, 1], device, 8),
        rows([2, 3, 1, 2], device, 8),
        **LOOSE,
    )


@pytest.mark.parametrize(
    "function",
    [
        JaggedTensor.to_padded,
        lambda x: x + torch.ones(x.shape, device=x.device).cumsum(1),
        lambda x: x[[2, 0]].values(),
        lambda x: (x.sum(1), x.amax(1), x.cumsum(1), x.softmax(1)),
        lambda x: (F.scaled_dot_product_attention(x, x, x), x @ x.mT @ x),
    ],
)
@pytest.mark.parametrize("strided", [lambda v: v[::2, :4], lambda v: v[:7, ::2], lambda v: v[:4, :7].T])
def test_strided_values_give_what_contiguous_ones_do(function, strided, device):
    values = strided(torch.randn(14, 8, device=device))
    assert_close(
        *(function(JaggedTensor.from_lengths(each, [2, 4, 1])) for each in (values, values.contiguous())),
        **LOOSE,
    )


def test_other_layouts_raise(x):
    with pytest.raises(RuntimeError, match="to_padded"):
        torch.zeros(3, 3, device=x.device).add_(x)
    # On a GPU the mask fails a device-side assertion, which would end the test run.
    if x.is_cpu:
        with pytest.raises(ValueError, match="right-padded"):
            F.scaled_dot_product_attention(*[x[..., None]] * 3, x.mask().flip(1)[:, None])


def test_storage(x):
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    assert torch.equal(torch.load(file).cumsum(1), x.cumsum(1))
