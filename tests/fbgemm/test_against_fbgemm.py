"""The same schemas and results as fbgemm_gpu, on the input that it gets right."""

import pytest
import torch

import njt  # noqa: F401
from tests.support.fbgemm_samples import NEED_WHOLE_OFFSETS, SAMPLES, Draw, assert_same, with_gradients
from tests.support.movement import run_python

pytest.importorskip("fbgemm_gpu")

# FBGEMM has no CPU kernel for the keyed selection.
ON_THE_CPU = [name for name in SAMPLES if name != "keyed_jagged_index_select_dim1"]
# Its other ops have no gradient, or crash on repeats.
WITH_GRADIENTS = [
    name
    for name in ON_THE_CPU
    if name.startswith(("jagged_", "dense_", "batched_")) and not name.endswith(("_forward", "_backward"))
]


def draw(name, seed, dtype):
    """FBGEMM takes loose offsets for one level of some ops, and leaves unused softmax rows uninitialised."""
    if seed % 2 or name in ("jagged_softmax", *NEED_WHOLE_OFFSETS):
        return Draw(seed, dtype=dtype)
    return Draw(seed, "loose", "cut", dtype=dtype, depth=1)


@pytest.mark.parametrize("name", SAMPLES)
def test_same_arguments(name):
    ours, theirs = (getattr(ops, name).default._schema for ops in (torch.ops.njt, torch.ops.fbgemm))
    described = [
        [(each.name, each.has_default_value(), each.default_value) for each in schema.arguments]
        for schema in (ours, theirs)
    ]
    assert described[0] == described[1]
    assert [each.type for each in ours.returns] == [each.type for each in theirs.returns]


@pytest.mark.parametrize("name", ON_THE_CPU)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_same_values(name, dtype):
    is_sum = dtype == torch.float16 and any(word in name for word in ("sum", "softmax", "bmm", "2d_mul"))
    for seed in range(30):
        arguments = SAMPLES[name](draw(name, seed, dtype))
        results = (getattr(ops, name)(*arguments) for ops in (torch.ops.njt, torch.ops.fbgemm))
        assert_same(*results, **({"atol": 1e-2, "rtol": 1e-2} if is_sum else {}))


@pytest.mark.filterwarnings("ignore:fbgemm..jagged_dense_elementwise_add. an autograd kernel")
@pytest.mark.parametrize("name", WITH_GRADIENTS)
def test_same_gradients(name):
    for seed in range(20):
        arguments = SAMPLES[name](Draw(seed))
        assert_same(
            *(with_gradients(getattr(ops, name), arguments) for ops in (torch.ops.njt, torch.ops.fbgemm))
        )


def test_the_keyed_selection_is_a_permutation_within_each_key():
    for seed in range(20):
        arguments = SAMPLES["keyed_jagged_index_select_dim1"](Draw(seed, "hints"))
        values, lengths, _, indices, batch, weights, _ = arguments
        permute = torch.arange(len(lengths)).view(-1, batch)[:, indices].flatten().int()
        lengths, values, weights = torch.ops.fbgemm.permute_1D_sparse_data(permute, lengths, values, weights)
        assert_same(torch.ops.njt.keyed_jagged_index_select_dim1(*arguments), [values, lengths, weights])


@pytest.mark.parametrize("order", ["njt, fbgemm_gpu", "fbgemm_gpu, njt"])
def test_both_import_in_either_order(order):
    first, second = order.split(", ")
    process = run_python(
        f"import torch, {first}\n"
        "theirs = lambda: {op for op in torch._C._dispatch_get_all_op_names() if op.startswith('fbgemm::')}\n"
        f"before = theirs()\nimport {second}\n"
        f"assert before == (theirs() if {first == 'fbgemm_gpu'} else set())\n"
        "for ops in torch.ops.njt, torch.ops.fbgemm:\n"
        "    print(ops.asynchronous_complete_cumsum(torch.tensor([2, 1])).tolist())"
    )
    assert process.stdout == "[0, 2, 3]\n" * 2, process.stderr
