"""Sizes far past the usual. `pytest -m slow -s tests/test_scale.py` prints the figures."""

import gc
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from njt import JaggedTensor
from tests.support.alone import ids
from tests.support.blocks import Block, LanguageModel

pytestmark = pytest.mark.slow


def allocations(job):
    """The bytes that each op allocates."""
    with torch.profiler.profile(profile_memory=True) as profile:
        job()
    return [max(event.self_cpu_memory_usage, 0) for event in profile.events()]


def pool(values, lengths):
    x = JaggedTensor.from_lengths(values, lengths)
    first, _ = (x.softmax(1) * x.cumsum(1)).split(2, -1)
    result = first.sum(1) + x[:, -1, :2] + x.mean(1)[:, 2:]
    return result, torch.autograd.grad(result.sum(), values)[0]


def assert_pooled_as_alone(values, lengths, chosen):
    (result, gradient), ends = pool(values, lengths), lengths.cumsum(0)
    for i in chosen:
        span = slice(ends[i] - lengths[i], ends[i])
        rows = values[span].detach().requires_grad_()
        alone = (rows.softmax(0) * rows.cumsum(0))[:, :2].sum(0) + rows[-1, :2] + rows.mean(0)[2:]
        assert_close((result[i], gradient[span]), (alone, torch.autograd.grad(alone.sum(), rows)[0]))


def values_for(lengths):
    return torch.randn(int(lengths.sum()), 4, dtype=torch.float64, requires_grad=True)


def test_a_million_sequences():
    lengths = torch.randint(1, 8, (1_000_000,))
    assert_pooled_as_alone(values_for(lengths), lengths, [0, 65_536, 999_999])


def test_a_million_rows_among_short_sequences():
    lengths = torch.randint(1, 8, (10_001,))
    lengths[5_000] = 1_000_000
    values = values_for(lengths)
    assert_pooled_as_alone(values, lengths, [4_999, 5_000, 10_000])
    largest = max(allocations(lambda: pool(values, lengths)))
    print(f"largest allocation {largest / 1e6:.0f} MB, values {values.nbytes / 1e6:.0f} MB")
    assert 0 < largest <= 4 * values.nbytes


def test_more_than_2_to_the_31_elements():
    values = torch.ones(2**21 + 3, 1024, dtype=torch.uint8)
    values[-3:] = torch.tensor([[5], [6], [7]])
    x = JaggedTensor.from_lengths(values, [2**20, 2**20, 3])
    assert x.numel() == 2**31 + 3 * 1024
    assert x.amax(1)[:, -1].tolist() == x[:, -1, -1].tolist() == [1, 1, 7]
    assert torch.equal(x[[2, 1, 0]][0], values[-3:])
    assert x.to_padded(9)[2, :4, -1].tolist() == [5, 6, 7, 9]


def test_ten_times_the_job_takes_ten_times_the_memory():
    block, totals = Block(), []
    for count in (200, 2_000):
        lengths = torch.arange(count) % 100 + 1
        x = JaggedTensor.from_lengths(torch.randn(int(lengths.sum()), 16), lengths)

        def step(x=x):
            started = time.process_time()
            block(x).mean(1).sum().backward()
            return time.process_time() - started

        seconds = min(step() for _ in range(3))
        totals.append(sum(allocations(step)))
        print(f"{count} sequences: {seconds * 1e3:.0f} ms of CPU time, {totals[-1] / 1e6:.0f} MB allocated")
    assert 0 < totals[1] <= 10.5 * totals[0]


def test_eight_threads():
    model, generator = LanguageModel().double(), random.Random(0)
    rows = [ids([generator.randint(1, 40) for _ in range(6)], 23) for _ in range(16)]

    def gradients(x):
        return torch.autograd.grad(model(x, x)[1], list(model.parameters()))

    # Each batch goes to four threads at once, before anything about it is cached.
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(gradients, [x for x in map(JaggedTensor, rows) for _ in range(4)]))
    assert_close(found, [gradients(JaggedTensor(each)) for each in rows for _ in range(4)])


def test_memory_is_flat_over_2000_steps():
    model, generator, live = LanguageModel(), random.Random(0), []
    optimiser = torch.optim.AdamW(model.parameters())
    for step in range(1, 2_001):
        x = JaggedTensor(ids([generator.randint(1, 40) for _ in range(generator.randint(2, 8))], 23))
        model(x, x)[1].backward()
        optimiser.step()
        optimiser.zero_grad()
        if step in (200, 2_000):
            del x
            gc.collect()
            objects = gc.get_objects()
            dense = (each for each in objects if type(each) is torch.Tensor and each.layout == torch.strided)
            live.append((len(objects), sum(each.nbytes for each in dense)))
            del objects
    print(f"live objects and tensor bytes after 200 and 2,000 steps: {live}")
    assert live[1][0] - live[0][0] < 200
    assert live[1][1] <= live[0][1]
