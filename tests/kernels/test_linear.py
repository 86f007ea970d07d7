import pytest
import torch

from njt_kernels.ops.linear import matrix_product
from tests.support.segments import assert_matches, assert_op_is_sound, layouts, sample


@pytest.fixture(autouse=True)
def _small_blocks(tiles):
    tiles("numba.linear", LEAST=1)
    tiles("numba.runtime", SERIAL_COST=0)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (7, 17, 49), (97, 515, 64), (200, 33, 150), (0, 4, 4), (4, 0, 4)], ids=str
)
def test_product(device, shape):
    rows, depth, columns = shape
    a, b, bias = (sample(*each, device=device) for each in ((rows, depth), (depth, columns), (columns,)))
    assert_matches(matrix_product, lambda a, b, bias: a @ b + bias, a, b, bias)
    weight = b.detach().T.contiguous().requires_grad_()
    assert_matches(lambda a, w: matrix_product(a, w.T, None), lambda a, w: a @ w.T, a, weight)


def test_strides():
    bias = torch.randn(140)[::2]
    for a in layouts(sample(100, 20)).values():
        for b in layouts(sample(20, 70)).values():
            assert_matches(matrix_product, lambda a, b, bias: a @ b + bias, a, b, bias)


def test_nan_stays_in_its_row_and_column():
    a, b = torch.randn(50, 40), torch.randn(40, 70)
    a[49, 39], b[3, 69] = torch.nan, torch.inf
    assert_matches(lambda a, b: matrix_product(a, b, None), torch.matmul, a, b)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_product_is_sound(dtype):
    assert_op_is_sound(matrix_product, *(sample(*each, dtype=dtype) for each in ((3, 2), (2, 4), (4,))))


def test_refusals():
    with pytest.raises(ValueError, match="expected 2 rows in the second matrix"):
        matrix_product(torch.ones(3, 2), torch.ones(3, 2), None)
    with pytest.raises(ValueError, match="expected 4 entries in the bias"):
        matrix_product(torch.ones(3, 2), torch.ones(2, 4), torch.ones(3))
    with pytest.raises(TypeError, match="share a dtype"):
        matrix_product(torch.ones(3, 2), torch.ones(2, 4).double(), None)
