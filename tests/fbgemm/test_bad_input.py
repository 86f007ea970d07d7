"""Malformed offsets, lengths, indices and hints give the right answer or a clear error, on every backend."""

import random

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

import njt
from tests.support import fbgemm_loops as loops
from tests.support.fbgemm_samples import SAMPLES, any_arguments, assert_same
from tests.support.movement import on_the_host
from tests.support.primitive_samples import REGISTERED, arguments_of

ops = torch.ops.njt
CLEAR = (ValueError, IndexError, TypeError)
# Here a huge entry is a valid request for a huge result.
SIZED_BY_ENTRIES = ("lengths_range", "dense_to_jagged", "dense_to_jagged_forward")


def damaged(argument, draw, huge):
    if not torch.is_tensor(argument):
        return draw.choice([-2, 0, argument - 1, argument + 1])
    if argument.numel() == 0 or draw.random() < 0.25:
        return draw.choice(
            [argument[:-1], argument[:0], argument.flip(0), torch.cat([argument, argument[-1:]])]
        )
    argument, limits = argument.clone(), torch.iinfo(argument.dtype)
    entries, at = argument.view(-1), draw.randrange(argument.numel())
    near = int(entries[at])
    entries[at] = draw.choice([-1, near - 1, near + 1, 50, limits.min, *[limits.max] * huge])
    return argument


def with_one_damaged(name, arguments, seed):
    draw, (leaves, tree) = random.Random(seed), tree_flatten(arguments)
    integers = (torch.int32, torch.int64)
    places = [
        i for i, each in enumerate(leaves) if type(each) is int or getattr(each, "dtype", 0) in integers
    ]
    if places:
        at = draw.choice(places)
        leaves[at] = damaged(leaves[at], draw, name not in SIZED_BY_ENTRIES)
    return tree_unflatten(leaves, tree)


def assert_right_or_loud(name, arguments):
    try:
        expected = getattr(loops, name)(*arguments)
    except loops.Malformed:
        with pytest.raises(CLEAR):
            getattr(ops, name)(*arguments)
    else:
        assert_same(getattr(ops, name)(*arguments), expected)


@on_the_host
@pytest.mark.parametrize("name", SAMPLES)
def test_right_or_loud(name, device, seeds):
    for seed in seeds(60):
        assert_right_or_loud(name, with_one_damaged(name, any_arguments(name, seed), seed))


@pytest.mark.parametrize("name", [name for name in SAMPLES if "elementwise" not in name])
@pytest.mark.usefixtures("unread")
def test_right_or_loud_without_reading_the_offsets(name):
    for seed in range(60):
        assert_right_or_loud(name, with_one_damaged(name, any_arguments(name, seed), seed))


def result_or_error(name, arguments):
    try:
        return getattr(ops, name)(*arguments)
    except CLEAR:
        return None


@on_the_host
@pytest.mark.parametrize("name", [name for name in REGISTERED if name not in (*SAMPLES, "require")])
def test_a_primitive_agrees_with_its_reference_or_both_raise(name, device, seeds):
    for seed in seeds(30):
        arguments = with_one_damaged(name, arguments_of(name, seed), seed)
        with njt.backend("reference"):
            expected = result_or_error(name, arguments)
        found = result_or_error(name, arguments)
        assert (found is None) == (expected is None)
        # Its values are defined only for the results of a forward pass with the same arguments.
        if name != "attention_backward":
            assert_same(found, expected, atol=1e-4, rtol=1e-4)


@on_the_host
@pytest.mark.parametrize("name", REGISTERED)
def test_offsets_that_decrease_or_are_floating_never_pass(name, device):
    arguments = list(arguments_of(name, 0, "hints"))
    for at, parameter in enumerate(getattr(ops, name).default._schema.arguments):
        if parameter.name.endswith("offsets"):
            is_list = isinstance(arguments[at], list)
            offsets = arguments[at][0] if is_list else arguments[at]
            for bad in (offsets.index_fill(0, torch.tensor(1), -3), offsets.float()):
                with pytest.raises(CLEAR):
                    getattr(ops, name)(*arguments[:at], [bad] if is_list else bad, *arguments[at + 1 :])


t = torch.tensor
VALUES, LENGTHS, OFFSETS = torch.arange(1.0, 7), t([2, 1, 3]), t([0, 2, 3, 6])
HUGE = t([2**30] * 3, dtype=torch.int32)
FAULTS = {
    r"offsets\[2\] is 2, after 4": lambda: ops.jagged_2d_to_dense(VALUES[:, None], t([0, 4, 2, 6]), 4),
    r"offsets\[3\] is 7": lambda: ops.jagged_to_padded_dense(VALUES, [t([0, 2, 3, 7])], [4]),
    r"offsets\[3\] is 6, and must not be more than 5": lambda: ops.dense_to_jagged(
        torch.ones(3, 3), [OFFSETS], 5
    ),
    r"lengths\[1\] is -1": lambda: ops.jagged_index_select(VALUES, t([4, -1, 3]), t([0])),
    r"index\[1\] is 3": lambda: ops.jagged_index_select(VALUES, LENGTHS, t([0, 3])),
    r"sum to 5, but there should be 4": lambda: ops.jagged_index_select(VALUES, LENGTHS, t([2, 0]), 4),
    r"sum to 6, but there should be 9": lambda: ops.permute_2D_sparse_data(
        t([0]), LENGTHS[None], VALUES, None, 9
    ),
    r"overflows torch.int32 at entry \[1\]": lambda: ops.asynchronous_complete_cumsum(HUGE),
    r"overflows torch.int64": lambda: ops.asynchronous_inclusive_cumsum(t([2**62] * 2)),
    r"int32 sum\[0\] is 3221225472": lambda: ops.segment_sum_csr(1, t([0, 3]), HUGE),
    r"slice_length must not be negative": lambda: ops.jagged_slice(VALUES, LENGTHS, LENGTHS * 0, -1),
    r"must start at 0": lambda: ops.offsets_range(t([1, 3]), 5),
}


@on_the_host
@pytest.mark.parametrize("message", FAULTS)
def test_an_error_names_the_cause(message, device):
    with pytest.raises(CLEAR, match=message):
        FAULTS[message]()


@on_the_host
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_reordered_offsets_too_far_apart_to_subtract_are_reported_exactly(device):
    with pytest.raises(ValueError, match=f"sequence 1 has 1 rows in one batch and {-(2**63) - 2} in"):
        ops.reorder_batched_ad_indices(OFFSETS, VALUES, t([0, 2, -(2**63), 6]), t([0, 3]), 3)


def test_running_sums_may_fall(device):
    assert ops.asynchronous_complete_cumsum(t([2, -5, 1], device=device)).tolist() == [0, 2, -3, -2]


def test_a_sum_that_is_no_part_of_the_result_may_overflow():
    assert ops.asynchronous_exclusive_cumsum(HUGE[:2]).tolist() == [0, 2**30]


@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.int64, 2**53 + 1), (torch.bool, True), (torch.cfloat, 2j)]
)
def test_padding_is_exact(dtype, value, device):
    padded = ops.jagged_to_padded_dense(VALUES.to(device, dtype), [OFFSETS.to(device)], [2], value)
    assert padded[1, 1].item() == value


def test_a_repeated_feature_sums_its_gradients_and_wide_weights_follow(device):
    values, weights = (
        VALUES.to(device, copy=True).requires_grad_(),
        torch.arange(12.0, device=device).view(6, 2),
    )
    arguments = t([0, 0, 1], device=device), LENGTHS[:, None].to(device), values, weights
    _, permuted, followed = ops.permute_2D_sparse_data(*arguments)
    assert torch.autograd.grad(permuted.sum(), values)[0].tolist() == [2, 2, 1, 0, 0, 0]
    assert torch.equal(followed, weights[[0, 1, 0, 1, 2]])


def test_what_rows_beyond_the_limit_hold_does_not_matter(device):
    x, offsets = t([[1.0], [torch.nan], [2.0]], device=device), t([0, 2, 3], device=device)
    ones = torch.ones(2, 1, 1, device=device)
    assert ops.jagged_softmax(x, offsets, 1)[0].flatten().tolist() == [1, 0, 1]
    assert ops.jagged_dense_elementwise_mul(x, [offsets], ones)[0].flatten().tolist() == [1, 0, 2]
    assert ops.jagged_dense_bmm(x, offsets, ones, 1)[0].flatten().tolist() == [1, 0, 2]
    assert ops.jagged_jagged_bmm(x, x, offsets, 1).flatten().tolist() == [1, 4]
    assert ops.batched_dense_vec_jagged_2d_mul(ones[0].expand(2, 1), x, offsets).flatten().tolist() == [1, 2]


def test_offsets_may_change_between_calls(device):
    values, offsets = VALUES.to(device), ops.asynchronous_complete_cumsum(LENGTHS.to(device))
    assert ops.segment_sum_csr(1, offsets, values).tolist() == [3, 3, 15]
    offsets.data[1] = 1
    assert ops.segment_sum_csr(1, offsets, values).tolist() == [1, 5, 15]
