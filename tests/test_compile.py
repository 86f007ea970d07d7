"""torch.compile: one graph for all batches, and the same numbers as eager."""

import random
import uuid

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.testing import assert_close

import njt
from njt import JaggedTensor
from tests.support.alone import assert_same_gradients, ids, sequences
from tests.support.blocks import Block, LanguageModel

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def varied_lengths(count):
    """The first batch has B == T == N / 2, which tempts the compiler to give them one symbol."""
    generator = random.Random(0)
    yield [3, 1, 2]
    for _ in range(count - 1):
        yield [generator.randint(2, 40), *(generator.randint(0, 40) for _ in range(generator.randint(1, 8)))]


def batch(lengths, *shape, device="cpu", grad=True):
    return JaggedTensor(
        sequences(lengths, *shape, dtype=torch.float32, device=device, grad=False), requires_grad=grad
    )


def same(found, expected):
    if isinstance(expected, JaggedTensor):
        assert found.shape == expected.shape
        assert found.lengths().tolist() == expected.lengths().tolist()
        found, expected = found.to_padded(), expected.to_padded()
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(
    ("backend", "by_hand"), [("aot_eager", False), ("aot_eager", True), ("inductor", False)]
)
def test_a_block_compiles_once_for_twenty_batches(backend, by_hand, where):
    block, counter = Block(by_hand=by_hand).to(where), CompileCounterWithBackend(backend)
    compiled = torch.compile(block, backend=counter, fullgraph=True)
    for lengths in varied_lengths(20):
        x = batch(lengths, 16, device=where)
        found, expected = compiled(x), block(x)
        assert found.offsets() is x.offsets()
        same(found + x, expected + x)
        losses = [each.square().mean() for each in (found, expected)]
        gradients = [torch.autograd.grad(loss, [x, *block.parameters()]) for loss in losses]
        for pair in zip(*gradients, strict=True):
            same(*pair)
    assert counter.frame_count == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_compiles_once(mode):
    block, counter = Block(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(block, backend=counter, fullgraph=True)
    with mode():
        for lengths in varied_lengths(4):
            x = batch(lengths, 16, grad=False)
            same(compiled(x), block(x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_an_unused_jagged_output_needs_no_gradient(backend):
    """Trap 5."""
    model, counter = LanguageModel(), CompileCounterWithBackend(backend)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for lengths in varied_lengths(3):
        inputs = JaggedTensor(ids(lengths, 23)), JaggedTensor(ids(lengths, 23))
        (logits, loss), expected = compiled(*inputs), model(*inputs)
        same(logits, expected[0])
        assert_same_gradients(loss, expected[1], list(model.parameters()), rtol=1e-4, atol=1e-5)
    assert counter.frame_count == 1


FUNCTIONS = {
    "pool": lambda x: (x.mean(1), x.amax(1), x.sum() / x.numel(), x.softmax(1).cumsum(1)),
    "ends": lambda x: (x[:, 0], x[:, -1]),
    "shift": lambda x: F.pad(x, (0, 0, 0, 1))[:, 1:] * x,
    "slice": lambda x: x[:, 1:-1].sin(),
    "prefix": lambda x: torch.cat([torch.ones(x.size(0), 1, 4), x], 1),
    "select": lambda x: x.index_select(0, torch.tensor([1, 0, 1])) * 2 + 17,
    "padded": lambda x: JaggedTensor.from_padded(x.to_padded(1.0).exp(), x.lengths()) * x,
    "accessors": lambda x: (x.with_values(x.values().cos()), x.positions() + x.max_length, x.mask()),
    "tokens": lambda x: x.view(-1, 4) * 2,
    "heads": lambda x: x.unflatten(2, (2, 2)).transpose(1, 2).flatten(0, 1) * 2,
    "scores": lambda x: (x @ x.mT).softmax(-1),
    "in_place": lambda x: (x * 2).transpose(1, 2).add_(1).relu_(),
    "convolve": lambda x: F.conv1d(x.mT, torch.ones(3, 4, 3), padding=1).mT,
    "decode": lambda x: njt.attention(*[njt.append(x, x[:, :1])[:, None]] * 3, causal=True),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_op_compiles_once_and_equals_eager(name):
    function, counter = FUNCTIONS[name], CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=counter, fullgraph=True)
    for lengths in ([3, 1, 4], [2, 5, 7, 3], [6, 6]):
        x = batch(lengths, 4)
        results = [each if isinstance(each, tuple) else (each,) for each in (compiled(x), function(x))]
        for pair in zip(*results, strict=True):
            same(*pair)
        losses = [sum(each.square().sum() for each in outputs if each.requires_grad) for outputs in results]
        same(*(torch.autograd.grad(loss, x)[0] for loss in losses))
    assert counter.frame_count == 1


@pytest.mark.parametrize("name", ["tokens", "heads", "scores"])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_every_layout_can_be_an_input(name, backend):
    def function(y):
        return (y + torch.ones(y.shape)).view(y.shape).tanh()

    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(function, backend=counter, fullgraph=True)
    for lengths in ([3, 1, 4], [2, 5, 7, 3]):
        x = batch(lengths, 4)
        y = FUNCTIONS[name](x)
        results = compiled(y), function(y)
        same(*results)
        same(*(torch.autograd.grad(each.sum(), x, retain_graph=True)[0] for each in results))
    assert counter.frame_count == 1


@pytest.mark.parametrize("hint", [None, 9])
def test_built_inside_the_graph(hint):
    def function(values, lengths):
        x = JaggedTensor.from_lengths(values, lengths, max_length=hint)
        return F.layer_norm(x, (4,)).to_padded(), x.sum() / x.numel()

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for lengths in ([2, 1, 2], [3, 0, 1, 2], [6, 1, 1, 2, 4], [2, 2]):
        values = torch.randn(sum(lengths), 4, requires_grad=True)
        results = [each(values, torch.tensor(lengths)) for each in (compiled, function)]
        assert_close(*results)
        assert_same_gradients(*(each[0].sin().sum() for each in results), [values])


def test_built_from_a_list_inside_the_graph():
    compiled = torch.compile(
        lambda parts: JaggedTensor(parts).softmax(1), backend="aot_eager", fullgraph=True
    )
    for lengths in ([2, 3], [4, 2], [5, 7]):
        parts = sequences(lengths, 4)
        same(compiled(parts), JaggedTensor(parts).softmax(1))


def test_a_skipped_caller_does_not_compile_the_hooks(capsys):
    """Trap 7."""

    def function(x):
        for _ in range(2):
            print("step")
            x = F.layer_norm(x.transpose(0, 1).transpose(0, 1) * 2, (4,)) + x.with_values(x.values())
        return x.sum(1)

    x, counter = batch([3, 1, 4], 4), CompileCounterWithBackend("aot_eager")
    found = torch.compile(function, backend=counter)(x)
    assert capsys.readouterr().out == "step\n" * 2
    same(found, function(x))
    assert counter.frame_count == 0


def test_the_long_tail_breaks_the_graph_and_stays_right():
    def function(x):
        return (x * 2).sort(1).values + 1

    x = batch([3, 1, 4], 4)
    same(torch.compile(function, backend="aot_eager")(x), function(x))


def scaled_in_place(y):
    y *= 3
    return y.relu_() + 0


def shifted_in_place(y):
    y[:, 1:] += y[:, :-1].sin()
    return y + 0


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("function", [scaled_in_place, shifted_in_place])
def test_a_change_to_an_input_reaches_its_gradient(function, backend):
    x = batch([3, 1, 4], 4)

    def run(change):
        y = x * 2
        result = change(y)
        return result, y, torch.autograd.grad((result * y).sum(), x)[0]

    for pair in zip(run(torch.compile(function, backend=backend)), run(function), strict=True):
        same(*pair)


@pytest.mark.parametrize("view_first", [False, True])
@pytest.mark.parametrize("grad", [False, True])
def test_a_view_across_a_graph_break_is_right_or_refused(grad, view_first):
    def function(x):
        y = x * 2
        z = y[..., :1]
        torch._dynamo.graph_break()
        before = 0 if view_first else y.sum()
        z.mul_(3)
        return y + before

    x, compiled = batch([3, 1, 4], 4, grad=grad), torch.compile(function, backend="aot_eager")
    if grad:
        with pytest.raises(RuntimeError, match="edge of a compiled graph"):
            compiled(x)
    else:
        same(compiled(x), function(x))


def test_an_output_with_a_view_among_the_outputs_refuses_changes():
    y, _view = torch.compile(lambda x: (y := x * 2, y.mT), backend="aot_eager")(batch([3, 1, 4], 4))
    with pytest.raises(RuntimeError, match="edge of a compiled graph"):
        y.mul_(3)


def test_changing_a_selection_is_not_lost_in_a_graph():
    def function(x):
        y = x * 2
        y[:, 0].zero_()
        return y

    with pytest.raises(RuntimeError, match="is a copy"):
        torch.compile(function, backend="aot_eager", fullgraph=True)(batch([3, 1, 4], 4))


def test_a_warm_cache_still_compares_lengths():
    """Trap 2: the graph for inputs that share offsets has no check, and must not serve those that do not."""

    def function(a, b):
        return a + b

    a = batch([3, 1, 4], 4, grad=False)
    same(torch.compile(function, fullgraph=True)(a, a * 2), a * 3)
    torch.compiler.reset()
    with pytest.raises(ValueError, match="sequence 0"):
        torch.compile(function, fullgraph=True)(a, batch([4, 1, 3], 4, grad=False))
    same(torch.compile(function, fullgraph=True)(a, JaggedTensor(a.unbind())), a * 2)


def test_the_disk_cache_does_not_outlive_the_source(monkeypatch):
    """Trap 3: a graph with no jagged input still has the library's version in its key."""

    def function(values, lengths):
        return JaggedTensor.from_lengths(values, lengths, max_length=5).sum(1)

    def misses():
        torch.compiler.reset()
        counters.clear()
        torch.compile(function, fullgraph=True)(torch.ones(5, 2), torch.tensor([2, 3]))
        return counters["aot_autograd"]["autograd_cache_miss"]

    # The very first compilation of a process loads Inductor, and has a key of its own on torch 2.11.
    misses(), misses()
    assert misses() == 0
    monkeypatch.setattr(njt.tensor, "SOURCE_HASH", uuid.uuid4().hex)
    assert misses() == 1


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.view(-1, 8),
        lambda x: x.view(*x.shape[:2], -1, 4).transpose(1, 2),
        lambda x: x[..., None].expand(-1, -1, -1, 2),
        lambda x: x[..., -3:],
        lambda x: x[..., -1],
    ],
)
def test_an_input_may_be_a_view_with_negative_arguments(view):
    compiled = torch.compile(lambda x: x.sin(), backend="aot_eager", fullgraph=True)
    for lengths in ([3, 5, 2], [7, 2]):
        x = view(batch(lengths, 8) * 2)
        same(compiled(x), x.sin())


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("changed", [0, 1])
@pytest.mark.parametrize(
    "view", [lambda x: x[0], lambda x: x.values(), lambda x: x.mT], ids=["one", "all", "mT"]
)
def test_a_change_reaches_a_view_across_a_graph_break(view, changed, backend):
    def function(x):
        y = x * 3
        both = y, view(y)
        torch._dynamo.graph_break()
        both[changed].mul_(2)
        return both[1 - changed] + 1

    x = batch([3, 1, 4], 4, grad=False)
    same(torch.compile(function, backend=backend)(x), function(x))


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("cached", [False, True])
def test_a_graph_refuses_an_input_whose_selection_was_changed(cached, fullgraph):
    compiled = torch.compile(lambda x: x * 3, backend="aot_eager", fullgraph=fullgraph)
    changed, assigned = (batch([3, 1, 4], 4, grad=False) for _ in range(2))
    if cached:
        compiled(changed)
    changed[:, 0].mul_(2)
    with pytest.raises(RuntimeError, match="is a copy"):
        compiled(changed)
    assigned[:, 0] *= 2
    same(compiled(assigned), assigned * 3)


def test_a_cached_graph_refuses_an_input_whose_source_has_a_new_history():
    compiled = torch.compile(lambda x: x * 3, backend="aot_eager")
    values = torch.randn(5, 2, requires_grad=True) * 1
    x = JaggedTensor.from_lengths(values, [3, 2])
    compiled(x)
    values.mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        compiled(x)


@pytest.mark.parametrize("grad", [False, True])
def test_changing_a_slice_is_not_lost_in_a_graph(grad):
    def function(x):
        y = x * 3
        y[:, 1:].mul_(2)
        return y * 1

    with pytest.raises(RuntimeError, match="is a copy"):
        torch.compile(function, backend="aot_eager")(batch([3, 1, 4], 4, grad=grad))
