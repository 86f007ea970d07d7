"""What njt relies on in torch's private APIs. The ones for compilers are held by test_compile.py."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from njt import JaggedTensor, internals
from njt_kernels.internals import empty_on_cpu, needs_dispatcher
from njt_kernels.ops.reduce import segment_reduce


def test_ops_arrive_whole_and_autograd_is_as_the_caller_had_it():
    x, weight, seen = JaggedTensor([[[1.0]]]), torch.ones(1, 1, requires_grad=True), []

    def handler(op, args, kwargs):
        seen.append(internals.op_names(op))
        return args[1] * 2

    def function(x):
        return torch.nn.functional.linear(x, weight.t())

    internals.AboveAutograd(JaggedTensor, handler).run(function, (x,), {}).backward()
    assert (seen, weight.grad.item()) == ([("linear", "default")], 2)
    assert torch._C._len_torch_dispatch_stack() == 0


def test_a_wrapper_counts_changes_with_its_values():
    values = torch.zeros(3)
    wrapper = internals.make_wrapper(JaggedTensor, values, (2, 2), (2, 1))
    values.add_(1)
    assert (wrapper.shape, internals.version(wrapper)) == ((2, 2), 1)


def test_the_backward_pass_is_recognised():
    seen, x = [], torch.ones((), requires_grad=True)
    x.register_hook(lambda _: seen.append(internals.in_backward()))
    x.backward()
    assert (seen, internals.in_backward()) == ([True], False)


def test_transforms_are_recognised():
    seen = []
    torch.vmap(lambda x: seen.append(internals.in_transform()) or x)(torch.ones(1))
    with torch.autograd.forward_ad.dual_level():
        seen.append(internals.in_transform())
    assert (seen, internals.in_transform()) == ([True, True], False)


def test_hooks_in_the_backward_pass_keep_their_overrides():
    x, seen = JaggedTensor([[1.0, 2], [3]], requires_grad=True), []
    x.register_hook(lambda gradient: seen.append(gradient.numel()))
    (x * 2).backward(x.detach())
    torch.autograd.grad(x * 2, x, x.detach())
    assert seen == [3, 3]


@pytest.mark.parametrize("function", [torch.masked.mean, torch.masked.var, torch.masked.std])
def test_torch_masked_is_stopped_before_it_counts_the_padding(function):
    with pytest.raises(NotImplementedError, match="count the padding"):
        function(JaggedTensor([[1.0, 2, 3], [4, 5]]), 1)


def test_a_primitive_is_seen_by_modes_and_resolves_lazy_conjugates():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args)

    seen, values, offsets = [], torch.tensor([1j, 2j]), torch.tensor([0, 2])
    with Recorder():
        segment_reduce(values, offsets, "sum")
    assert seen == [segment_reduce.op]
    assert segment_reduce(values.conj(), offsets, "sum").tolist() == [-3j]
    assert segment_reduce(values.conj().imag, offsets, "sum").tolist() == [-3]


def test_a_primitive_is_seen_by_the_profiler_and_the_tracer():
    values, offsets = torch.ones(2), torch.tensor([0, 2])
    with torch.profiler.profile() as profile:
        segment_reduce(values, offsets, "sum")
    assert "njt::segment_reduce" in {event.name for event in profile.events()}
    graph = make_fx(lambda *args: segment_reduce(*args, "sum"))(values, offsets)
    assert graph(values + 1, offsets).tolist() == [4]


def test_only_plain_calls_skip_the_dispatcher():
    plain = torch.ones(2), torch.tensor([0, 2]), 1, None
    assert not needs_dispatcher(plain)
    with torch.inference_mode():
        assert not needs_dispatcher(plain)
    zeros_with_no_memory = torch._efficientzerotensor(2)
    for each in (torch.ones(2, requires_grad=True), torch.ones(2, device="meta"), zeros_with_no_memory, [1j]):
        assert needs_dispatcher((*plain, each))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (2, 1, 4)], ids=str)
def test_the_quick_allocation_gives_what_torch_empty_does(shape):
    found, expected = empty_on_cpu(shape, torch.int16), torch.empty(shape, dtype=torch.int16)
    assert (found.shape, found.stride(), found.dtype) == (expected.shape, expected.stride(), expected.dtype)
