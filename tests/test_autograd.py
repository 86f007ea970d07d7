"""Gradients across the jagged boundary, in-place changes, and torch's modes."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from njt import JaggedTensor
from tests.support.alone import assert_as_alone, assert_same_gradients, sequences
from tests.support.blocks import Block

LENGTHS = [2, 5, 3]


def test_a_bias_gradient_counts_real_rows():
    """Trap 1: the stock formulas would give B * T = 15."""
    layer = torch.nn.Linear(4, 2, dtype=torch.float64)
    layer(JaggedTensor(sequences(LENGTHS, 4))).sum(1).sum().backward()
    assert layer.bias.grad.tolist() == [10, 10]


def test_a_gradient_is_refused_where_the_rules_are_bypassed():
    """Trap 1."""
    x, bias = JaggedTensor(sequences(LENGTHS, 4, grad=False)), torch.zeros(4, dtype=torch.float64)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda bias, x: (x + bias).sum(1).sum(), (0, 1))(bias, x)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda bias: (x + bias).sum(1).sum())(bias)
    with (
        torch._C.DisableTorchFunctionSubclass(),
        pytest.raises(NotImplementedError, match="count the padding"),
    ):
        (x + bias.requires_grad_()).sum(1)


def test_a_dense_gradient_is_zero_where_it_was_cropped():
    x, dense = (
        JaggedTensor(sequences(LENGTHS, 4)),
        torch.ones(3, 5, 4, dtype=torch.float64, requires_grad=True),
    )
    for combine in (torch.add, torch.mul, torch.sub):
        (gradient,) = torch.autograd.grad(combine(x, dense).sum(), dense)
        assert type(gradient) is torch.Tensor
        assert torch.equal((gradient != 0).all(-1), x.mask())


def test_a_given_gradient_may_be_jagged_or_dense():
    x = JaggedTensor(sequences(LENGTHS, 4, grad=False), requires_grad=True)
    weights = torch.randn(3, 5, 4, dtype=torch.float64)
    cropped = JaggedTensor.from_padded(weights, LENGTHS)
    for given in (weights, cropped):
        assert torch.equal(torch.autograd.grad((x * 2).mT, x, given.mT)[0], cropped * 2)
    with pytest.raises(ValueError, match="sequence 0"):
        (x * 2).backward(JaggedTensor.from_padded(weights, [5, 2, 3]))


def test_hooks_and_accumulation():
    x, seen = JaggedTensor(sequences(LENGTHS, 4, grad=False), requires_grad=True), []
    for _ in range(2):
        y = x * 3
        y.retain_grad()
        y.register_hook(lambda gradient: seen.append(gradient.sum(1)) or gradient * 2)
        (y.sum() + y.transpose(0, 1).sum()).backward()
    assert x.grad.values().unique().tolist() == [24]
    assert seen[0][:, 0].tolist() == [4, 10, 6]


def changed_through_a_view(x, w):
    y = x * 1
    y[..., :2].mul_(w[:2])
    y.transpose(0, 1).relu_()
    return y


def view_sees_a_later_change(x, w):
    y = x * 1
    view = y.view(-1, 4)
    y += w
    return view.view(x.shape).sin()


def constant_gains_a_history(x, w):
    y = torch.zeros_like(x)
    y[..., 1].add_(x[..., 0] * w[0])
    return y


def reshape_copies_as_dense_would(x, w):
    y = (x * w).transpose(1, 2)
    y.reshape(y.size(0), -1).zero_()
    z = y.contiguous()
    z.reshape(z.size(0), -1).mul_(2)
    z.contiguous().add_(1)
    return y, z


def accumulated_along_the_rows(x, w):
    y = x * w
    y[:, 1:] += 1
    y[:, 0] *= w
    return y.cumsum_(1)


def written_out(x, w):
    return torch.add(x.detach(), w.detach(), out=torch.empty_like(x))


@pytest.mark.parametrize(
    "function",
    [
        changed_through_a_view,
        view_sees_a_later_change,
        constant_gains_a_history,
        reshape_copies_as_dense_would,
        accumulated_along_the_rows,
        written_out,
    ],
)
def test_in_place_changes(function):
    w = torch.randn(4, dtype=torch.float64, requires_grad=True)
    assert_as_alone(lambda x: function(x, w), sequences(LENGTHS, 4), parameters=[w])


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


@pytest.mark.parametrize("save", [torch.sin, Square.apply], ids=["values", "wrapper"])
@pytest.mark.parametrize(
    "alias", [lambda y: y, lambda y: y.mT, JaggedTensor.values, lambda y: y[1], torch.detach, lambda y: y[1:]]
)
def test_changing_a_saved_tensor_raises(save, alias):
    """Trap 4: the wrapper, its values and all their views count changes together."""
    y = JaggedTensor(sequences(LENGTHS, 4)) * 1
    loss = save(y).sum()
    with torch.no_grad():
        alias(y).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_shared_values_share_their_history():
    leaf = torch.randn(10, 4, requires_grad=True)
    values = leaf * 1
    x = JaggedTensor.from_lengths(values, LENGTHS)
    x.mT.mul_(3)
    assert_same_gradients(values.sum() + x.sum(), 6 * leaf.sum(), [leaf])
    values.mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        x.sum()
    with pytest.raises(RuntimeError, match="leaf"):
        JaggedTensor.from_lengths(leaf, LENGTHS).add_(1)


@pytest.mark.parametrize(
    "part", [JaggedTensor.values, lambda y: y[0], lambda y: y[1:], lambda y: y.split(2, 2)[0]]
)
def test_a_view_that_autograd_cannot_follow_refuses_changes(part):
    with pytest.raises(RuntimeError, match="view"):
        part(JaggedTensor(sequences(LENGTHS, 4)) * 1).mul_(2)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("part", [lambda y: y[:, 0], lambda y: y[:, 1:], lambda y: y[..., 0][:, -1]])
def test_changing_a_selection_of_rows_is_not_lost_silently(part, mode):
    with mode():
        x = JaggedTensor(sequences(LENGTHS, 4, grad=False))
        part(x).zero_()
        with pytest.raises(RuntimeError, match="is a copy"):
            x.sum()


class LargestAllocation(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if type(result) is torch.Tensor:
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.element_size())
        return result


def test_nothing_has_the_padded_size():
    """Trap 5 too: the unused outputs of split get no padded zeros."""
    lengths = [300] + [1] * 99
    x, block = JaggedTensor(sequences(lengths, 16, dtype=torch.float32)), Block()
    with LargestAllocation() as largest:
        y = block(x + torch.ones(300, 16, requires_grad=True))
        (y.split(4, 2)[1].mean(1).sum() + y[:, -1].sum() + y.softmax(1)[:, 1:].sum()).backward()
    assert sum(lengths) * 16 <= largest.elements <= sum(lengths) * 3 * 16


@pytest.mark.parametrize("built_inside", [False, True])
def test_inference_mode(built_inside):
    """Trap 6."""
    rows, block = sequences(LENGTHS, 16, dtype=torch.float32, grad=False), Block()
    x = JaggedTensor(rows)
    expected = block(x)
    with torch.inference_mode():
        x = JaggedTensor(rows) if built_inside else x
        found, view = block(x), x.transpose(1, 2)
    assert found.is_inference()
    assert view.is_inference() == built_inside
    assert_close(found.values(), expected.values())
    # What inference cached must serve training too.
    block(x.clone()).sum().backward()


@pytest.mark.parametrize("by_hand", [False, True])
def test_autocast(by_hand, device):
    """Trap 6."""
    rows, block = (
        sequences(LENGTHS, 16, dtype=torch.float32, device=device),
        Block(by_hand=by_hand).to(device),
    )

    def run(x):
        with torch.autocast(device.type, torch.bfloat16):
            heads = x[:, None]
            return block(x), F.scaled_dot_product_attention(heads, heads.bfloat16(), heads), x @ x.mT @ x / 16

    assert_as_alone(run, rows, rtol=0.1, atol=0.15)


def test_double_backward():
    def function(values, table):
        x = JaggedTensor.from_lengths(values, LENGTHS)
        y = (x * table).softmax(1).transpose(1, 2)[:, :2].cumsum(2)
        return (y.mT @ y).tanh().sum(2).mean(1) + x[:, -1].prod(1)

    inputs = [torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in ((10, 3), (5, 3))]
    assert torch.autograd.gradgradcheck(function, inputs)


@pytest.mark.cuda
@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("lengths_on", ["cpu", "cuda"])
def test_a_layer_never_waits_for_the_device(lengths_on, by_hand):
    block, values = Block(by_hand=by_hand).cuda(), torch.randn(10, 16, device="cuda", requires_grad=True)
    lengths = torch.tensor(LENGTHS, device=lengths_on)

    def step():
        x, other = (JaggedTensor.from_lengths(values, lengths, max_length=5) for _ in range(2))
        y = block(x + x.to_padded()) * other
        heads = y[:, None]
        z = F.scaled_dot_product_attention(heads, heads, heads, x.mask()[:, None, None], dropout_p=0.1)
        (z.mean(2).sum() + y[:, 0].sum()).backward()

    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert values.grad.isfinite().all()


def test_a_layer_reads_no_data():
    """The meta device has none to read."""
    x = JaggedTensor(sequences(LENGTHS, 16, dtype=torch.float32, grad=False)).to("meta").requires_grad_()
    Block().to("meta")(x).mean(1).sum().backward()
    assert x.grad.shape == (3, 5, 16)
