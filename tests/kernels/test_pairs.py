import math

import pytest
import torch

from njt_kernels.ops.pairs import pair_scores, sum_over_keys, sum_over_queries
from tests.support.segments import assert_matches, assert_op_is_sound, layouts, offsets_of, sample

LENGTHS = {
    "mixed": ([3, 0, 20, 1, 0, 5], [4, 2, 17, 0, 0, 5]),
    "no_keys": ([2, 1], [0, 0]),
    "no_queries": ([0, 0], [2, 1]),
}


def loop(equation, a, b, sides, queries, keys, places):
    """`sides` names the rows of a and b. Weights are cut to each sequence's keys, or padded."""
    cuts = {"q": queries, "k": keys}
    results = []
    for x, y, count in zip(a.split(cuts[sides[0]]), b.split(cuts[sides[1]]), keys, strict=True):
        result = torch.einsum(equation, x if equation.endswith("k") else x[..., :count], y)
        results.append(
            torch.nn.functional.pad(result, (0, places - count)) if equation.endswith("k") else result
        )
    return torch.cat(results)


def check_all(queries, keys, heads, width, device, dtype=torch.float32, change=lambda tensor: tensor):
    offsets, places = (offsets_of(queries, device), offsets_of(keys, device)), max(keys) + 2
    rows, k_rows = sum(queries), sum(keys)
    shapes = (rows, heads, width), (k_rows, heads, width), (rows, heads, places)
    q, k, weights = (change(sample(*shape, dtype=dtype, device=device)) for shape in shapes)
    for op, equation, a, b, sides, size in (
        (pair_scores, "qhd,khd->qhk", q, k, "qk", places),
        (sum_over_keys, "qhk,khd->qhd", weights, k, "qk", rows),
        (sum_over_queries, "qhk,qhd->khd", weights, q, "qq", k_rows),
    ):
        assert_matches(
            lambda a, b, op=op, size=size: op(a, b, *offsets, size),
            lambda a, b, e=equation, s=sides: loop(e, a, b, s, queries, keys, places),
            a,
            b,
        )


@pytest.mark.parametrize("name", LENGTHS)
def test_products(device, name):
    check_all(*LENGTHS[name], 2, 5, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_sequences_longer_than_a_block_on_several_threads(tiles, dtype):
    tiles("numba.runtime", SERIAL_COST=0)
    check_all([300, 7, 90], [61, 280, 90], 2, 20, "cpu", dtype)


@pytest.mark.parametrize("layout", ["row_gaps", "column_gaps", "rows_last", "one_row", "one_column"])
def test_strides(layout):
    check_all([3, 40], [50, 2], 2, 4, "cpu", change=lambda tensor: layouts(tensor)[layout])


def test_places_with_no_key_may_hold_anything(device):
    offsets = offsets_of([1, 2], device), offsets_of([2, 1], device)
    weights = torch.tensor([[1, 2], [3, math.nan], [4, math.inf]], device=device)[:, None]
    ones = torch.ones(3, 1, 1, device=device)
    assert sum_over_keys(weights, ones, *offsets, 3).flatten().tolist() == [3, 3, 4]
    assert sum_over_queries(weights, ones, *offsets, 3).flatten().tolist() == [1, 2, 7]


def test_keys_with_no_place_are_left_out(device):
    offsets, ones = (offsets_of([1], device), offsets_of([3], device)), torch.ones(3, 1, 2, device=device)
    assert pair_scores(ones[:1], ones, *offsets, 2).flatten().tolist() == [2, 2]
    assert sum_over_keys(ones[:1], ones, *offsets, 1).flatten().tolist() == [2, 2]
    assert sum_over_queries(ones[:1], ones[:1], *offsets, 3)[:, 0, 0].tolist() == [1, 1, 0]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_the_ops_are_sound(dtype):
    offsets = offsets_of([2, 0, 1]), offsets_of([1, 1, 2])
    q, k, weights = (sample(*shape, dtype=dtype) for shape in ((3, 2, 2), (4, 2, 2), (3, 2, 3)))
    assert_op_is_sound(pair_scores, q, k, *offsets, 3)
    assert_op_is_sound(sum_over_keys, weights, k, *offsets, 3)
    assert_op_is_sound(sum_over_queries, weights, q, *offsets, 4)


def test_refusals():
    x, offsets = torch.ones(3, 2, 4), offsets_of([1, 2])
    with pytest.raises(ValueError, match="expected 4 features"):
        pair_scores(x, x[..., :3], offsets, offsets, 2)
    with pytest.raises(ValueError, match="expected 3 offsets of keys"):
        sum_over_keys(x, x, offsets, offsets_of([3]), 3)
    with pytest.raises(ValueError, match="3 rows in all"):
        sum_over_queries(x, x, offsets, offsets, 2)
