"""The rest of a training loop: optimisers, autocast, checkpointing, higher derivatives and profiling."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from njt import JaggedTensor
from tests.support.alone import assert_as_alone, assert_same_gradients, sequences
from tests.support.blocks import Block

LENGTHS = [3, 1, 5]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
OPTIMISERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "adamw": functools.partial(torch.optim.AdamW, lr=0.01),
    "rmsprop": torch.optim.RMSprop,
}
CLIPS = {
    "norm": functools.partial(nn.utils.clip_grad_norm_, max_norm=0.5),
    "value": functools.partial(nn.utils.clip_grad_value_, clip_value=0.05),
}


def train(parameters, loss, optimiser, clip):
    stepper = OPTIMISERS[optimiser](parameters)
    for _ in range(3):
        stepper.zero_grad()
        loss().backward()
        CLIPS[clip](parameters)
        stepper.step()


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("optimiser", OPTIMISERS)
def test_a_model_trains_as_on_each_sequence(optimiser, clip):
    rows, model = sequences(LENGTHS, 16, grad=False), Block().double()
    twin = copy.deepcopy(model)
    train(list(model.parameters()), lambda: model(JaggedTensor(rows)).square().sum(), optimiser, clip)
    train(
        list(twin.parameters()),
        lambda: sum(twin(each[None]).square().sum() for each in rows),
        optimiser,
        clip,
    )
    assert_close(model.state_dict(), twin.state_dict(), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("optimiser", OPTIMISERS)
def test_a_jagged_parameter_trains(optimiser, clip, where):
    rows = sequences(LENGTHS, 2, device=where)
    x = nn.Parameter(JaggedTensor(rows).detach())
    train([x], lambda: x.mean(1).square().sum(), optimiser, clip)
    train(rows, lambda: sum(each.mean(0).square().sum() for each in rows), optimiser, clip)
    assert_close(list(x.unbind()), rows)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("by_hand", [False, True])
def test_autocast(by_hand, where):
    block, rows = Block(by_hand=by_hand).to(where), sequences(LENGTHS, 16, dtype=torch.float32, device=where)

    @torch.autocast(where, torch.bfloat16)
    def run(x):
        return block(x), block.qkv(x)

    assert run(JaggedTensor(rows))[1].dtype == torch.bfloat16
    assert_as_alone(run, rows, parameters=list(block.parameters()), atol=0.15, rtol=0.05)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("by_hand", [False, True])
def test_checkpointing_replays_dropout(by_hand, reentrant):
    model, rows = nn.Sequential(Block(by_hand=by_hand), nn.Dropout()).double(), sequences(LENGTHS, 16)
    leaves, gradients = [*rows, *model.parameters()], []
    for run in (model, functools.partial(checkpoint, model, use_reentrant=reentrant)):
        torch.manual_seed(0)
        run(run(JaggedTensor(rows))).mean(1).square().sum().backward()
        gradients.append([each.grad for each in leaves])
        for each in leaves:
            each.grad = None
    assert_close(*gradients)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.mean(1),
        lambda x: x.softmax(1),
        lambda x: x.cumsum(1),
        lambda x: x.logsumexp(1),
        lambda x: x[:, -1],
        lambda x: x.flip(1) * x,
        lambda x: x.mT @ x,
        lambda x: (x @ x.mT).softmax(-1) @ x,
        lambda x: nn.functional.layer_norm(x, (4,)),
    ],
)
def test_a_gradient_penalty(function):
    rows, layer = sequences(LENGTHS, 4), nn.Linear(4, 4).double()

    def penalty(x):
        (gradient,) = torch.autograd.grad(function(layer(x)).sin().sum(), x, create_graph=True)
        return gradient.square().sum()

    found, expected = penalty(JaggedTensor(rows)), sum(penalty(each[None]) for each in rows)
    assert_close(found, expected)
    assert_same_gradients(found, expected, [*rows, *layer.parameters()])


def test_the_profiler_sees_the_primitives():
    x = JaggedTensor(sequences(LENGTHS, 16))
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profile:
        Block().double()(x).mean(1).sum().backward()
    assert any(event.key.startswith("njt::attention") for event in profile.key_averages())


def test_the_flop_counter_counts_real_rows():
    def flops(x):
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        return counter.get_total_flops()

    rows, model = sequences(LENGTHS, 16), Block().mlp.double()
    assert flops(JaggedTensor(rows)) == sum(flops(each[None]) for each in rows) > 0


@pytest.mark.parametrize(
    "transform",
    [
        lambda loss, bias: torch.func.grad(loss)(bias),
        lambda loss, bias: torch.func.jacrev(loss)(bias),
        lambda loss, bias: torch.func.jvp(loss, (bias,), (bias,)),
        lambda loss, bias: torch.func.vmap(loss)(bias[None]),
        lambda loss, bias: torch.func.hessian(loss)(bias),
    ],
)
def test_func_transforms_refuse_a_batch_and_take_its_values(transform):
    rows, bias = sequences(LENGTHS, 4, grad=False), torch.randn(4, dtype=torch.float64)
    x = JaggedTensor(rows)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        transform(lambda bias: (x + bias).square().sum(), bias)
    values = x.values()
    assert_close(
        transform(lambda bias: (values + bias).square().sum(), bias),
        transform(lambda bias: sum((each + bias).square().sum() for each in rows), bias),
    )


def test_a_gradient_with_respect_to_a_batch_refuses():
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda x: x.sum(1).sum())(JaggedTensor(sequences(LENGTHS, 4, grad=False)))
