import math

import pytest
import torch

from njt_kernels.ops.softmax import segment_softmax, segment_softmax_backward
from tests.support.segments import (
    EDGE_LENGTHS,
    MIXED,
    WIDTHS,
    assert_matches,
    assert_op_is_sound,
    each_alone,
    layouts,
    offsets_of,
    sample,
    shrink_pieces,
)


@pytest.fixture
def device(device, tiles):
    shrink_pieces(tiles)
    return device


def check_softmax(values, lengths, log=False):
    offsets = offsets_of(lengths, values.device)
    oracle = each_alone(lambda rows: rows.log_softmax(0) if log else rows.softmax(0), lengths)
    assert_matches(lambda values: segment_softmax(values, offsets, log), oracle, values)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("row", [(), (3, 4)], ids=str)
def test_softmax(device, row, log):
    check_softmax(sample(sum(MIXED), *row, device=device), MIXED, log)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_dtypes(device, dtype):
    check_softmax(sample(sum(MIXED), 2, dtype=dtype, device=device), MIXED)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", WIDTHS)
def test_widths_on_the_cpu(tiles, width, dtype):
    for _ in ("whole", "cut"):
        for log in (False, True):
            check_softmax(sample(sum(MIXED), width, dtype=dtype), MIXED, log)
        shrink_pieces(tiles)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("width", [1, 3])
def test_a_long_segment_is_as_accurate_as_in_torch(width, log):
    values = torch.randn(300_000, width) * 5
    dense = torch.log_softmax if log else torch.softmax
    found = segment_softmax(values, offsets_of([300_000]), log)
    torch.testing.assert_close(found.double(), dense(values.double(), 0), rtol=1e-5, atol=0)


@pytest.mark.parametrize("lengths", EDGE_LENGTHS.values(), ids=EDGE_LENGTHS)
@pytest.mark.parametrize("width", [0, 2])
def test_edge_lengths(device, lengths, width):
    check_softmax(sample(sum(lengths), width, device=device), lengths)


def test_strides(device):
    offsets = offsets_of([5, 40], device)
    output = torch.rand(45, 4, device=device)
    for values in layouts(sample(45, 4, device=device)).values():
        check_softmax(values, [5, 40])
        torch.testing.assert_close(
            segment_softmax_backward(values, output, offsets, False),
            segment_softmax_backward(values.contiguous(), output, offsets, False),
        )


@pytest.mark.parametrize("log", [False, True])
def test_extreme_values_behave_as_in_torch(device, log):
    values = torch.randn(sum(MIXED), 5)
    values[[1, 20], 0] = math.nan
    values[[41, 100], 1] = math.inf
    values[:3, 2] = values[3:38, 2] = values[74:144, 2] = -math.inf
    values[:, 3] += 1e6
    values[:, 4] = torch.finfo(torch.float32).min
    check_softmax(values.to(device).requires_grad_(), MIXED, log)


def test_autocast_changes_nothing(device):
    values = sample(5, dtype=torch.bfloat16, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        check_softmax(values, [2, 3])


@pytest.mark.parametrize("log", [False, True])
def test_softmax_is_sound(log):
    assert_op_is_sound(segment_softmax, sample(6, 2, dtype=torch.float64), offsets_of([4, 0, 2]), log)


def test_refusals():
    offsets = offsets_of([3])
    with pytest.raises(TypeError, match="must be real floating point"):
        segment_softmax(torch.arange(3), offsets)
    with pytest.raises(ValueError, match="grad must have the shape"):
        segment_softmax_backward(torch.zeros(3, 1), torch.zeros(3, 2), offsets, False)
