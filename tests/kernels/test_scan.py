import math

import pytest
import torch

from njt_kernels.ops.scan import segment_cumsum
from tests.support.segments import (
    EDGE_LENGTHS,
    MIXED,
    assert_matches,
    assert_op_is_sound,
    each_alone,
    layouts,
    offsets_of,
    restore_pieces,
    sample,
    shrink_pieces,
)


@pytest.fixture
def device(device, tiles):
    shrink_pieces(tiles)
    return device


def check_cumsum(values, lengths, reverse=False):
    offsets = offsets_of(lengths, values.device)
    oracle = each_alone(lambda rows: rows.flip(0).cumsum(0).flip(0) if reverse else rows.cumsum(0), lengths)
    assert_matches(lambda values: segment_cumsum(values, offsets, reverse), oracle, values)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("row", [(), (3, 4)], ids=str)
def test_cumsum(device, row, reverse):
    check_cumsum(sample(sum(MIXED), *row, device=device), MIXED, reverse)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.uint8, torch.complex64], ids=str)
def test_dtypes(device, dtype):
    check_cumsum(sample(sum(MIXED), 2, dtype=dtype, device=device), MIXED)


def test_int64_is_exact(device):
    check_cumsum(torch.randint(2**55, (sum(MIXED),), device=device), MIXED)


@pytest.mark.parametrize("lengths", EDGE_LENGTHS.values(), ids=EDGE_LENGTHS)
@pytest.mark.parametrize("width", [0, 2])
def test_edge_lengths(device, lengths, width):
    check_cumsum(sample(sum(lengths), width, device=device), lengths)


def test_strides(device):
    for values in layouts(sample(45, 4, device=device)).values():
        check_cumsum(values, [5, 40])


@pytest.mark.parametrize("reverse", [False, True])
def test_no_value_reaches_back_or_into_another_segment(device, reverse):
    values = torch.randn(sum(MIXED), 3)
    values[[1, 20], 0], values[[41, 100], 1], values[[2, 110], 2] = math.nan, math.inf, 1e30
    check_cumsum(values.to(device), MIXED, reverse)


def test_a_long_sum_does_not_drift(device, monkeypatch, tiles):
    restore_pieces(monkeypatch, tiles, device)
    values = torch.full((300_000,), 0.1, device=device)
    sums = segment_cumsum(values, offsets_of([300_000], device))
    torch.testing.assert_close(sums.double(), values.double().cumsum(0), rtol=2e-6, atol=0)


def test_cumsum_is_sound():
    assert_op_is_sound(segment_cumsum, sample(6, 2, dtype=torch.float64), offsets_of([4, 0, 2]))


def test_bool_is_refused():
    with pytest.raises(TypeError, match="cannot hold a sum"):
        segment_cumsum(torch.ones(3, dtype=torch.bool), offsets_of([3]))
