"""The code that Inductor generates around the primitives."""

import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from njt_kernels.ops.copy import segment_copy, select_segments
from njt_kernels.ops.offsets import copy_offsets, lengths_to_offsets
from njt_kernels.ops.padding import combine, pad, unpad
from tests.support.movement import run_python
from tests.support.segments import offsets_of

CUDA = [pytest.param("cuda", marks=pytest.mark.cuda)] * torch.cuda.is_available()
everywhere = pytest.mark.parametrize("place", ["cpu", *CUDA])


@pytest.fixture(autouse=True)
def _compile_afresh():
    """A cached graph would hide a change to the passes. Compiled kernels stay cached."""
    torch.compiler.reset()
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def ops_called(code: str) -> set[str]:
    return set(re.findall(r"= torch\.ops\.njt\.(\w+)", code))


def float_buffers(code: str) -> int:
    return len(re.findall(r"= empty_strided_\w+\(.*torch\.float32\)", code))


def batch(lengths, place):
    offsets, rows = offsets_of(lengths, place), sum(lengths)
    return torch.randn(rows, 8, device=place), offsets, torch.randn(len(lengths), rows - 4, 8, device=place)


@everywhere
def test_gathers_write_no_intermediate(place):
    def work(values, offsets, dense):
        index = torch.arange(offsets.shape[0] - 1, device=place).flip(0)
        selected, packed = select_segments(values, offsets, index, values.shape[0])
        return (
            combine(selected, packed, dense[:1], "mul") + 17,
            pad(values.sin(), offsets, dense.shape[1], -1.5, True) * dense,
            unpad(dense.cos(), offsets, values.shape[0], 2, True) + values,
        )

    compiled = torch.compile(work, dynamic=True, fullgraph=True)
    _, (code,) = run_and_get_code(compiled, *batch([2, 0, 9], place))
    assert ops_called(code) == {"select_offsets", "range_rows", "row_index", "checked_offsets"}
    assert float_buffers(code) == 3
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in ([2, 0, 9], [0, 0, 3, 4], [5, 1, 1, 0, 30]):
            inputs = batch(lengths, place)
            torch.testing.assert_close(compiled(*inputs), work(*inputs))


@everywhere
def test_a_selection_whose_size_depends_on_data_may_be_empty(place):
    def work(values, offsets, index):
        return select_segments(values, offsets, index)[0] + 17

    values, offsets, _ = batch([2, 0, 9], place)
    compiled = torch.compile(work, fullgraph=True)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        full, (code,) = run_and_get_code(compiled, values, offsets, torch.tensor([2, 1], device=place))
        empty = compiled(values, offsets, torch.tensor([1, 1], device=place))
    assert torch.equal(full, values[2:] + 17)
    assert empty.shape == (0, 8)
    assert ("range_rows" in ops_called(code)) == (place == "cpu" or torch.__version__ >= "2.13")


@everywhere
def test_fused_code_keeps_gradients_and_exact_padding(place):
    def work(values, ids, offsets):
        return (
            pad(values, offsets, 3).exp(),
            pad(ids, offsets, 3, 2**53 + 1) + 2,
            ~pad(ids > 1, offsets, 3, True),
        )

    values = torch.randn(6, 4, device=place, requires_grad=True)
    inputs = values, torch.arange(6, device=place), offsets_of([4, 0, 2], place)
    actual, (code, *_) = run_and_get_code(torch.compile(work, fullgraph=True), *inputs)
    expected = work(*inputs)
    assert "pad" not in ops_called(code)
    assert torch.equal(actual[1], expected[1]) and torch.equal(actual[2], expected[2])
    torch.testing.assert_close(
        *(torch.autograd.grad(result[0].sum(), values) for result in (actual, expected))
    )


def test_fused_code_still_names_bad_input():
    @torch.compile(fullgraph=True)
    def work(values, starts, offsets):
        return pad(values, offsets, 2) + 1, segment_copy(values, starts, offsets, 3) + 1

    values = torch.ones(3, 4)
    with pytest.raises(ValueError, match="hold 4 rows"):
        work(values, torch.tensor([0, 0]), torch.tensor([0, 1, 4]))
    with pytest.raises(IndexError, match=r"starts\[1\] is -1"):
        work(values, torch.tensor([0, -1]), torch.tensor([0, 1, 3]))


def test_a_gather_with_nothing_to_fuse_keeps_its_kernel():
    compiled = torch.compile(lambda values, offsets: pad(values, offsets, 3), fullgraph=True)
    _, (code,) = run_and_get_code(compiled, torch.ones(3, 4), offsets_of([2, 1]))
    assert ops_called(code) == {"pad"}


def test_a_reused_buffer_does_not_keep_the_metadata_of_dead_offsets():
    @torch.compile(fullgraph=True)
    def doubled(lengths):
        return copy_offsets(lengths_to_offsets(lengths) * 2)

    assert doubled(torch.tensor([2, 1])).tolist() == [0, 4, 6]


def test_eager_use_does_not_import_inductor():
    process = run_python(
        "import torch, njt_kernels.ops.padding\n"
        "torch.ops.njt.pad(torch.ones(3), torch.tensor([0, 3]), 4)\n"
        "print(any(name.startswith('torch._inductor') for name in sys.modules))"
    )
    assert process.stdout == "False\n", process.stderr
