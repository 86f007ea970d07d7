import math

import pytest
import torch

from njt_kernels.ops.reduce import REDUCTIONS, segment_reduce, segment_repeat
from tests.support.segments import (
    EDGE_LENGTHS,
    MIXED,
    WIDTHS,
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


def reduce_alone(rows, op):
    if len(rows) == 0 and op in ("amax", "amin"):
        return rows.new_full((1, *rows.shape[1:]), math.inf if op == "amin" else -math.inf)
    return getattr(torch, op)(rows, 0, keepdim=True)


def check_reduce(values, lengths, op):
    offsets = offsets_of(lengths, values.device)
    oracle = each_alone(lambda rows: reduce_alone(rows, op), lengths)
    assert_matches(lambda values: segment_reduce(values, offsets, op), oracle, values)


@pytest.mark.parametrize("op", REDUCTIONS)
@pytest.mark.parametrize("row", [(), (3, 4)], ids=str)
def test_reduce(device, op, row):
    check_reduce(sample(sum(MIXED), *row, device=device), MIXED, op)


@pytest.mark.parametrize(
    ("dtype", "op"),
    [
        (torch.bfloat16, "sum"),
        (torch.bfloat16, "amax"),
        (torch.float16, "mean"),
        (torch.float64, "sum"),
        (torch.int64, "prod"),
        (torch.uint8, "sum"),
        (torch.complex64, "mean"),
        (torch.complex64, "prod"),
    ],
    ids=str,
)
def test_dtypes(device, dtype, op):
    check_reduce(sample(sum(MIXED), 2, dtype=dtype, device=device), MIXED, op)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", WIDTHS)
def test_widths_on_the_cpu(tiles, width, dtype):
    for _ in ("whole", "cut"):
        for op in ("sum", "mean", "amax", "amin"):
            check_reduce(sample(sum(MIXED), width, dtype=dtype), MIXED, op)
        shrink_pieces(tiles)


@pytest.mark.parametrize("lengths", EDGE_LENGTHS.values(), ids=EDGE_LENGTHS)
@pytest.mark.parametrize("width", [0, 2])
def test_edge_lengths(device, lengths, width):
    check_reduce(sample(sum(lengths), width, device=device), lengths, "mean")


def test_strides(device):
    for values in layouts(sample(45, 4, device=device)).values():
        check_reduce(values, [5, 40], "sum")


@pytest.mark.parametrize(
    ("dtype", "rows", "highest", "lowest"),
    [
        (torch.int64, [2**62, 2**62 + 1, -5], [2**62 + 1, -(2**63), -5], [2**62, 2**63 - 1, -5]),
        (torch.uint8, [200, 7, 0], [200, 0, 0], [7, 255, 0]),
        (torch.bool, [True, False, False], [True, False, False], [False, True, False]),
    ],
    ids=["int64", "uint8", "bool"],
)
def test_extremes_are_exact(device, dtype, rows, highest, lowest):
    values, offsets = torch.tensor(rows, dtype=dtype, device=device), offsets_of([2, 0, 1], device)
    assert segment_reduce(values, offsets, "amax").tolist() == highest
    assert segment_reduce(values, offsets, "amin").tolist() == lowest


@pytest.mark.parametrize("op", ["sum", "amax", "amin"])
def test_nan_and_infinity_stay_in_their_segment(device, op):
    values = torch.randn(sum(MIXED), 3)
    values[[1, 20], 0], values[[4, 41, 100], 1], values[41:49, 2] = math.nan, math.inf, -math.inf
    check_reduce(values.to(device).requires_grad_(), MIXED, op)


@pytest.mark.parametrize("op", ["sum", "amax", "amin"])
@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_one_column_ignores_the_segments_after_each(device, op, special):
    lengths = [3, 0, 32, 1, 33, 70, 2, 31]
    values = torch.randn(sum(lengths))
    values[[3, 35, 138]] = special
    check_reduce(values.to(device), lengths, op)


@pytest.mark.parametrize("op", ["amax", "prod"])
def test_ties_and_zeros(device, op):
    values = torch.tensor([2.0, 0, 2, 0, 0, -1, 3, 3, 0], device=device, requires_grad=True)
    check_reduce(values, [3, 3, 0, 2, 1], op)


def test_a_half_mean_of_more_rows_than_a_half_can_count(device, monkeypatch, tiles):
    restore_pieces(monkeypatch, tiles, device)
    values = torch.full((70_000,), 2.0, dtype=torch.float16, device=device, requires_grad=True)
    mean = segment_reduce(values, offsets_of([70_000], device), "mean")
    mean.backward(torch.full_like(mean, 7_000))
    assert mean.tolist() == [2]
    assert values.grad.eq(0.1).all()


def test_a_million_rows_sum_as_accurately_as_in_torch(device, monkeypatch, tiles):
    restore_pieces(monkeypatch, tiles, device)
    values = torch.rand(1_000_001, device=device) + 0.1
    values[0] = 1e30
    total = segment_reduce(values, offsets_of([1, 1_000_000], device), "sum")[1]
    assert total.item() == pytest.approx(values[1:].double().sum().item(), rel=2e-7)


def test_offsets_without_a_cache(device):
    values = sample(sum(MIXED), 2, device=device)
    offsets = offsets_of(MIXED, device).clone()
    oracle = each_alone(lambda rows: rows.sum(0, keepdim=True), MIXED)
    assert_matches(lambda values: segment_reduce(values, offsets, "sum"), oracle, values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.bool, torch.complex64], ids=str)
def test_repeat(device, dtype):
    offsets = offsets_of(MIXED, device)
    dense = sample(len(MIXED), 3, 2, dtype=dtype, device=device)
    for each in [dense, dense[:, 0, 0], dense.mT, dense[:1].expand_as(dense)]:
        assert_matches(
            lambda dense: segment_repeat(dense, offsets, sum(MIXED)),
            lambda dense: dense.repeat_interleave(torch.tensor(MIXED), 0),
            each,
        )


@pytest.mark.parametrize("size", [0, 1, 2, 3, 4, 8, 16, 32, 64, 128, 700])
def test_repeat_rows_of_each_size_on_several_threads(tiles, size):
    tiles("numba.runtime", SERIAL_COST=0)
    lengths, dense = [*MIXED, 900, 1], torch.randint(256, (len(MIXED) + 2, size), dtype=torch.uint8)
    found = segment_repeat(dense, offsets_of(lengths), sum(lengths))
    assert torch.equal(found, dense.repeat_interleave(torch.tensor(lengths), 0))


@pytest.mark.parametrize("op", REDUCTIONS)
def test_reduce_is_sound(op):
    values = sample(9, 2, dtype=torch.float64)
    if op == "prod":
        values.data[[0, 3, 4, 6, 7, 8], 0] = 0
    assert_op_is_sound(segment_reduce, values, offsets_of([3, 3, 3]), op)


def test_repeat_is_sound():
    assert_op_is_sound(segment_repeat, sample(3, 2, dtype=torch.float64), offsets_of([3, 0, 2]), 5)


@pytest.mark.parametrize("op", ["mean", "amax"])
def test_second_derivatives_are_finite_beside_an_empty_segment(op):
    values, grad = sample(3), sample(3)
    out = segment_reduce(values, offsets_of([2, 0, 1]), op)
    (first,) = torch.autograd.grad(out, values, grad, create_graph=True)
    assert torch.autograd.grad(first.sum(), grad)[0].tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("values", "op", "error", "message"),
    [
        (torch.zeros(3), "max", ValueError, "op must be one of"),
        (torch.zeros(3).long(), "mean", TypeError, "mean is not defined for torch.int64"),
        (torch.zeros(3).bool(), "sum", TypeError, "sum is not defined for torch.bool"),
        (torch.zeros(3).cfloat(), "amax", TypeError, "amax is not defined for torch.complex64"),
        (torch.zeros(4), "sum", ValueError, "3 rows in all"),
        (torch.zeros(()), "sum", ValueError, "got a scalar"),
    ],
)
def test_reduce_refuses(values, op, error, message):
    with pytest.raises(error, match=message):
        segment_reduce(values, offsets_of([2, 1]), op)


def test_repeat_refuses_wrong_sizes():
    with pytest.raises(ValueError, match="one row for each sequence"):
        segment_repeat(torch.zeros(3), offsets_of([2, 1]), 3)
    with pytest.raises(ValueError, match="3 rows in all"):
        segment_repeat(torch.zeros(2), offsets_of([2, 1]), 2)
