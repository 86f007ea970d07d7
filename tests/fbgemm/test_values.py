"""Every op equals its loop over sequences, in values and gradients, on every backend."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import njt  # noqa: F401
from tests.support import fbgemm_loops as loops
from tests.support.fbgemm_samples import (
    SAMPLES,
    Draw,
    any_arguments,
    assert_same,
    on_tensors,
    strided,
    with_gradients,
)

every_op = pytest.mark.parametrize("name", SAMPLES)


def assert_as_loop(name, arguments, device, op=None, **tolerance):
    found = with_gradients(op or getattr(torch.ops.njt, name), on_tensors(lambda t: t.to(device), arguments))
    assert_same(found, with_gradients(getattr(loops, name), arguments), **tolerance)


@every_op
def test_equals_the_loop(name, device, seeds):
    for seed in seeds(20):
        assert_as_loop(name, any_arguments(name, seed, device.type == "cpu"), device)


@every_op
def test_strided_input(name, device, seeds):
    def op(*arguments):
        return getattr(torch.ops.njt, name)(*on_tensors(strided, arguments))

    for seed in seeds(3):
        assert_as_loop(name, SAMPLES[name](Draw(seed, "cut", "beyond")), device, op)


@every_op
@pytest.mark.usefixtures("unread")
def test_without_reading_the_offsets(name):
    for seed in range(20):
        arguments = any_arguments(name, seed, on_host=False)
        assert_as_loop(name, arguments, "cpu")
        assert_same(getattr(torch.ops.njt, name)(*arguments), getattr(loops, name)(*arguments))


@every_op
@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int16, torch.bfloat16, torch.float64, torch.complex64], ids=str
)
def test_any_dtype_that_makes_sense(name, dtype):
    is_arithmetic = any(word in name for word in ("sum", "bmm", "2d_mul"))
    if (dtype == torch.bool and is_arithmetic) or ("softmax" in name and not dtype.is_floating_point):
        with pytest.raises(TypeError, match=str(dtype)):
            for seed in range(8):
                getattr(torch.ops.njt, name)(*SAMPLES[name](Draw(seed, "beyond", dtype=dtype)))
        return
    tolerance = {"atol": 0.1, "rtol": 0.02} if dtype == torch.bfloat16 else {}
    for seed in range(4):
        assert_as_loop(name, any_arguments(name, seed, dtype=dtype), "cpu", **tolerance)


@every_op
@pytest.mark.parametrize("index", [torch.int16, torch.uint8], ids=str)
def test_narrow_offsets_lengths_and_indices(name, index):
    arguments = SAMPLES[name](Draw(1, "beyond", depth=1, index=torch.int64))
    narrow = on_tensors(lambda t: t.abs().to(index) if t.dtype == torch.int64 else t, arguments)
    assert_as_loop(name, narrow, "cpu")


@every_op
def test_second_derivatives(name):
    arguments = SAMPLES[name](Draw(3, "loose", "cut", dtype=torch.float64, depth=1))
    at = [i for i, each in enumerate(arguments) if torch.is_tensor(each) and each.is_floating_point()]

    def op(*floats):
        given = dict(zip(at, floats, strict=True))
        results = getattr(torch.ops.njt, name)(*(given.get(i, each) for i, each in enumerate(arguments)))
        return tuple(each for each in tree_leaves(results) if each is not None and each.is_floating_point())

    if not at:
        pytest.skip("takes no floating input")
    inputs = [arguments[i].double().requires_grad_() for i in at]
    assert torch.autograd.gradgradcheck(op, inputs, fast_mode=True)
