"""njt.data: collate and TokenBudgetSampler."""

import collections
import dataclasses
import functools
import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

from njt import JaggedTensor
from njt.data import TokenBudgetSampler, collate

ROWS = [[], [1, 2], [3], [4, 5, 6]]
Pair = collections.namedtuple("Pair", "ids label")


@dataclasses.dataclass(frozen=True)
class Sample:
    ids: list
    label: int


@pytest.mark.parametrize(
    "convert",
    [
        list,
        lambda row: torch.tensor(row, dtype=torch.int64),
        lambda row: np.array(row[::-1], np.int64)[::-1],
        lambda row: range(row[0], row[-1] + 1) if row else range(0),
        lambda row: [np.int64(each) for each in row],
        lambda row: [torch.tensor(each) for each in row],
    ],
)
def test_sequences_of_any_type_become_jagged(convert):
    x = collate(convert(row) for row in ROWS)
    assert (type(x), x.dtype, x.tolist()) == (JaggedTensor, torch.int64, ROWS)


@pytest.mark.parametrize("rows", [[[1, 2], [3, 4]], [[1]], [[], []]])
def test_the_kind_of_a_field_does_not_depend_on_the_batch(rows):
    x = collate([{"ids": row} for row in rows])["ids"]
    assert (type(x), x.dtype, x.tolist()) == (JaggedTensor, torch.int64, rows)


@pytest.mark.parametrize(
    ("scalars", "dtype"),
    [
        ([1, 2], torch.int64),
        ([1, 0.5], torch.float32),
        ([True, False], torch.bool),
        ([np.int32(1), np.int32(2)], torch.int32),
        ([np.array(1.5), np.array(2.0)], torch.float64),
        ([torch.tensor(1.5), torch.tensor(2.0)], torch.float32),
    ],
)
def test_scalars_stack(scalars, dtype):
    assert_close(collate(scalars), torch.tensor([float(each) for each in scalars]).to(dtype))


def test_records_keep_their_structure():
    samples = [
        {"pair": Pair(row, i), "more": (Sample(row, i), "text"), "words": ["w"] * len(row), "none": None}
        for i, row in enumerate(ROWS)
    ]
    batch = collate(map(collections.UserDict, samples))
    assert batch["pair"].ids.tolist() == batch["more"][0].ids.tolist() == ROWS
    assert batch["pair"].label.tolist() == batch["more"][0].label.tolist() == [0, 1, 2, 3]
    assert (batch["more"][1], batch["none"]) == (["text"] * 4, [None] * 4)
    assert batch["words"] == [each["words"] for each in samples]
    assert samples[0]["more"][0].label == 0


def test_rows_may_be_tuples():
    assert collate([[(0, 1), (1, 4)], [(0, 2)]]).tolist() == [[[0, 1], [1, 4]], [[0, 2]]]


def test_named_fields_are_dense_or_take_a_dtype():
    samples = [{"ids": row, "meta": {"box": [1, 2], "image": np.ones((3, 2))}} for row in ROWS]
    batch = collate(samples, dense="meta.box", dtypes={"ids": torch.int32, "meta": torch.float16})
    assert_close(batch["meta"]["box"], torch.tensor([[1, 2]] * 4, dtype=torch.float16))
    assert (type(batch["meta"]["image"]), batch["ids"].dtype) == (JaggedTensor, torch.int32)
    assert_close(collate(samples, dense=["meta"])["meta"]["image"], torch.ones(4, 3, 2, dtype=torch.float64))
    assert_close(collate([([1], [2, 3]), ([], [4, 5])], dense=1)[1], torch.tensor([[2, 3], [4, 5]]))


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([], {}, "at least one sample"),
        ({"a": [1]}, {}, "takes a list of samples"),
        ([{"a": [1]}, {"b": [1]}], {}, r"sample 1 has \['b'\]"),
        ([(1, 2), (1, 2, 3)], {}, "A tuple is a record"),
        ([{"a": [1]}, {"a": 1}], {}, "field 'a'.*sample 1 has a scalar"),
        ([{"a": 1}, {"a": None}], {}, "field 'a'.*sample 1 has an object"),
        ([{"a": []}, {"a": 1}], {}, "field 'a'.*sample 0 has a sequence"),
        ([{"a": [1]}, {"a": [1, None]}], {}, "field 'a'.*sequence 1"),
        ([{"a": np.ones((1, 2))}, {"a": np.ones((1, 3))}], {}, r"field 'a'.*sequence 1 has shape \(1, 3\)"),
        ([{"a": [1]}, {"a": [1, 2]}], {"dense": "a"}, "field 'a'.*named dense.*sample 1 has 2"),
        ([{"a": [1]}], {"dense": "b"}, "no field 'b'"),
        ([{"a": [1]}], {"dtypes": {"b": torch.int32}}, "no field 'b'"),
        ([JaggedTensor([[1], [2, 3]])], {}, "a batch already"),
    ],
)
def test_bad_samples_are_named(samples, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        collate(samples, **options)


def dataset():
    return [
        {"ids": list(range(n)), "features": torch.full((n, 2), float(n)), "tags": [n], "box": [n, n]}
        for n in (3, 0, 5, 2, 2, 4, 1)
    ]


def loader(**options):
    sampler = TokenBudgetSampler([len(each["ids"]) for each in dataset()], 6)
    join = functools.partial(collate, dense="box")
    return DataLoader(dataset(), batch_sampler=sampler, collate_fn=join, **options)


@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_batches_arrive_from_workers_with_shared_offsets(start):
    # Threads that ran before a fork must not hang the worker.
    JaggedTensor.from_lengths(torch.ones(100_000, 8), [100] * 1000).to_padded()
    batches = loader(num_workers=1, multiprocessing_context=start, timeout=120) if start else loader()
    for batch, indices in zip(batches, batches.batch_sampler, strict=True):
        for name, field in batch.items():
            assert field.tolist() == [torch.as_tensor(dataset()[i][name]).tolist() for i in indices]
            assert isinstance(field, JaggedTensor) == (name != "box")
        assert batch["ids"].offsets() is batch["features"].offsets()


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_pinned_batches_reach_the_gpu_and_are_never_read_back():
    for batch in loader(num_workers=1, pin_memory=True):
        assert batch["ids"].is_pinned()
        torch.cuda.set_sync_debug_mode("error")
        try:
            ids, features = (batch[name].to("cuda", non_blocking=True) for name in ("ids", "features"))
            pieces = (features * ids[..., None]).trim().unbind()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_close([each.cpu() for each in pieces], (batch["features"] * batch["ids"][..., None]).unbind())


def all_ranks(lengths, budget, ranks, epoch=0, **options):
    samplers = [
        TokenBudgetSampler(lengths, budget, num_replicas=ranks, rank=i, **options) for i in range(ranks)
    ]
    for sampler in samplers:
        sampler.set_epoch(epoch)
        assert len(sampler) == len(list(sampler))
    return [list(each) for each in samplers]


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_ranks_share_out_any_dataset(ranks):
    generator = random.Random(ranks)
    for _ in range(150):
        budget = generator.randint(1, 30)
        longest = generator.randint(0, budget)
        lengths = [generator.randint(0, longest) for _ in range(generator.randint(0, 60))]
        plans = all_ranks(lengths, budget, ranks, seed=generator.randint(-5, 5))
        assert len({len(plan) for plan in plans}) == 1
        batches = [batch for plan in plans for batch in plan]
        assert all(batch and sum(lengths[i] for i in batch) <= budget for batch in batches)
        seen = [i for batch in batches for i in batch]
        assert set(seen) == set(range(len(lengths)))
        assert len(seen) == max(len(lengths), len(batches))
        totals = [sum(lengths[i] for batch in plan for i in batch) for plan in plans]
        assert max(totals) - min(totals) <= budget


def test_batches_are_nearly_full_and_level():
    lengths = np.random.default_rng(0).lognormal(4.5, 0.8, 5000).clip(1, 1024).astype(np.int16)
    tokens = np.array([[lengths[batch].sum() for batch in plan] for plan in all_ranks(lengths, 4096, 4)])
    assert tokens[:, :-1].mean() > 0.95 * 4096
    assert np.ptp(tokens, axis=0).max() < 0.02 * 4096
    assert np.ptp(tokens.sum(1)) < 0.02 * 4096


def test_the_order_follows_the_seed_and_the_epoch_alone():
    def order(seed, epoch):
        return all_ranks(range(40), 100, 1, epoch, seed=seed)

    assert order(1, 2) == order(1, 2)
    assert len({str(order(seed, epoch)) for seed in (0, 1) for epoch in (0, 1)}) == 4


def test_no_shuffle_keeps_the_order_and_drop_last_drops_a_part_step():
    assert all_ranks([2, 3, 4, 1, 2], 5, 1, shuffle=False) == [[[0, 1], [2, 3], [4]]]
    assert all_ranks([2, 3, 4, 1, 2], 5, 1, shuffle=False, drop_last=True) == [[[0, 1], [2, 3]]]
    assert all_ranks([2, 3, 4, 1], 5, 1, shuffle=False, drop_last=True) == [[[0, 1], [2, 3]]]


@pytest.mark.parametrize(
    ("lengths", "budget", "options", "message"),
    [
        ([1, 9], 8, {}, "sample 1 has 9 tokens"),
        ([1, -1], 8, {}, r"lengths\[1\] is -1"),
        ([1.5], 8, {}, "integers"),
        ([[1, 2]], 8, {}, "1-D"),
        ([1], 0, {}, "at least 1"),
        ([1], 8.5, {}, "integer"),
        ([1], 8, {"num_replicas": 2}, "needs a rank"),
        ([1], 8, {"num_replicas": 2, "rank": 2}, "got 2 of 2"),
    ],
)
def test_bad_sampler_arguments_are_named(lengths, budget, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TokenBudgetSampler(lengths, budget, **options)
