"""The wording of reprs and errors."""

import pytest
import torch
import torch.nn.functional as F

from njt import JaggedTensor

expecttest = pytest.importorskip("expecttest")


def message(call):
    with pytest.raises((RuntimeError, ValueError, IndexError)) as caught:
        call()
    return str(caught.value)


@pytest.fixture
def x():
    return JaggedTensor([[1.0, 2], [3], [4, 5, 6]])


def test_repr(x):
    expecttest.assert_expected_inline(
        repr(x.long()),
        """\
JaggedTensor([[1, 2],
              [3],
              [4, 5, 6]],
             shape=(B=3, T=3), lengths=[2, 1, 3])""",
    )
    expecttest.assert_expected_inline(
        f"{x.bfloat16().requires_grad_()[:, :, None].view(-1, 1)}",
        """\
JaggedTensor([[[1.],
               [2.]],
              [[3.]],
              [[4.],
               [5.],
               [6.]]],
             shape=(B*T=9, 1), lengths=[2, 1, 3], dtype=torch.bfloat16, requires_grad=True)""",
    )
    expecttest.assert_expected_inline(
        repr(x[:2, :, None] * x[:2, None]),
        """\
JaggedTensor([[[1., 2.],
               [2., 4.]],
              [[9.]]],
             shape=(B=2, T=3, S=3), lengths=[2, 1])""",
    )
    expecttest.assert_expected_inline(
        repr(x.to("meta")),
        """\
JaggedTensor(...,
             shape=(B=3, T=3), device='meta')""",
    )


def test_a_long_repr_is_short():
    expecttest.assert_expected_inline(
        repr(JaggedTensor([range(n) for n in range(1000)])),
        """\
JaggedTensor([[],
              [0],
              [0, 1],
              ...,
              [  0,   1,   2, ..., 994, 995, 996],
              [  0,   1,   2, ..., 995, 996, 997],
              [  0,   1,   2, ..., 996, 997, 998]],
             shape=(B=1000, T=999), lengths=[0, 1, 2, 3, 4, 5, ..., 994, 995, 996, 997, 998, 999])""",
    )


def test_refusals(x):
    expecttest.assert_expected_inline(
        message(lambda: x.cumsum(0)),
        """cumsum is not supported on jagged (B=3, T=3): it would mix rows of different sequences. Run it on x.to_padded(), on x.values(), or on each sequence of x.unbind().""",
    )
    expecttest.assert_expected_inline(
        message(lambda: x + torch.ones(3, 2)),
        """add is not supported on jagged (B=3, T=3) and dense (3, 2): a dense operand has size 2 where the padded batch has 3. Run it on x.to_padded(), on x.values(), or on each sequence of x.unbind().""",
    )
    expecttest.assert_expected_inline(
        message(lambda: x.trace()),
        """trace is not supported on jagged (B=3, T=3): it has no rule. Run it on x.to_padded(), on x.values(), or on each sequence of x.unbind().""",
    )
    expecttest.assert_expected_inline(
        message(lambda: x + x.flip(0)), """sequence 0 has 2 rows in one batch and 3 in the other"""
    )
    expecttest.assert_expected_inline(
        message(lambda: x[:, 1]),
        """an index along the ragged dim is out of range for sequence 1. Slices clamp to each sequence, and a loop over all T positions can run on x.to_padded() with x.mask().""",
    )
    expecttest.assert_expected_inline(
        message(lambda: torch.cat([x, x], 1)),
        """torch.cat will not append floating rows to sequences of uneven lengths. That is how a key-value cache grows, and the model around it takes the next position from T, which is wrong for every shorter sequence. Use njt.append(x, rows) and take positions from x.lengths(), or turn the cache off with use_cache=False. To shift rows, use F.pad.""",
    )


@pytest.mark.parametrize(
    "write",
    [
        lambda dense, x: dense.add_(x),
        lambda dense, x: dense.copy_(x),
        lambda dense, x: torch.neg(x, out=dense),
        lambda dense, x: dense.__setitem__(slice(None), x),
    ],
)
def test_writing_into_a_dense_tensor(write, x):
    expecttest.assert_expected_inline(
        message(lambda: write(torch.zeros(3, 3), x)),
        """cannot write a JaggedTensor into a dense (3, 3) tensor, whose padding would be left as it is. Write x.to_padded() instead, or use the out-of-place op, which gives a JaggedTensor.""",
    )


@pytest.mark.parametrize(
    "leave", [torch.Tensor.data_ptr, torch.Tensor.numpy, torch.from_dlpack, torch.Tensor.__array__]
)
def test_no_pointer_leaves(leave, x):
    assert "x.values()" in message(lambda: leave(x))


def test_a_left_padded_mask(x):
    left, q = x.mask().flip(1), x[:, None, :, None]
    expecttest.assert_expected_inline(
        message(lambda: F.scaled_dot_product_attention(q, q, q, left[:, None, None])),
        """a dense mask hides real rows of sequence 0 and shows its padding. A JaggedTensor stands for a right-padded batch: pad on the right (padding_side="right"), or pass no mask.""",
    )
    assert "right-padded" in message(lambda: x.masked_fill(~left, 0))
    assert "right-padded" in message(lambda: x[..., None] * left.float()[..., None])
    assert "right-padded" in message(lambda: (q @ q.mT).masked_fill(~left[:, None, None], -1e9))
    assert x.masked_fill(torch.eye(3, dtype=torch.bool), 0).tolist() == [[0, 2], [3], [4, 5, 0]]
