"""Two real processes against the single-process result. Each draws all ranks' data from one seed."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from njt import JaggedTensor
from njt.data import TokenBudgetSampler
from njt.distributed import all_gather, all_to_all
from tests.support.alone import ids, sequences
from tests.support.blocks import Block
from tests.support.layouts import LAYOUTS, assert_same, counting
from tests.support.ranks import RANKS, Ranks

UNEVEN, NO_ROWS, NO_SEQUENCES = ([3, 0, 5], [2, 7]), ([0, 0], [4, 1, 2]), ([2, 6, 3], [])


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pool = Ranks(lambda: tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.stop()


def exchanged(rank, lengths, counts):
    """`counts[sender][receiver]`, or None to gather. Each receiver weights its loss differently."""
    rows = [sequences(each, 3) for each in lengths]
    if counts is None:
        expected = [list(itertools.chain(*rows))] * RANKS
        found = all_gather(JaggedTensor(rows[rank]))
    else:
        cuts = [[0, *itertools.accumulate(each)] for each in counts]
        expected = [
            [each for own, cut in zip(rows, cuts, strict=True) for each in own[cut[to] : cut[to + 1]]]
            for to in range(RANKS)
        ]
        found = all_to_all(JaggedTensor(rows[rank]), counts[rank])
    assert_close(list(found.unbind()), expected[rank])
    assert found.max_length == max(itertools.chain(*lengths))
    loss = sum((to + 1) * each.pow(3).sum() for to in range(RANKS) for each in expected[to])
    wanted = torch.autograd.grad(loss, list(itertools.chain(*rows)))
    ((rank + 1) * found.pow(3).sum()).backward()
    start = rank and len(rows[0])
    assert_close([each.grad for each in rows[rank]], list(wanted[start : start + len(rows[rank])]))


@pytest.mark.parametrize("lengths", [UNEVEN, NO_ROWS, NO_SEQUENCES, ([0], [0, 0])])
def test_all_gather(ranks, lengths):
    ranks.run(exchanged, lengths, None)


@pytest.mark.parametrize(
    ("lengths", "counts"),
    [
        (UNEVEN, [[1, 2], [1, 1]]),
        (UNEVEN, [[0, 3], [0, 2]]),
        (NO_ROWS, [[1, 1], [2, 1]]),
        (NO_SEQUENCES, [[1, 2], [0, 0]]),
    ],
)
def test_all_to_all(ranks, lengths, counts):
    ranks.run(exchanged, lengths, counts)


def there_and_back(rank):
    for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.complex64):
        x = counting(UNEVEN[rank], 2, 3, dtype=dtype, max_length=7).transpose(1, 2)[..., ::2].conj()
        there, received = all_to_all(x, torch.tensor([1, len(x) - 1]), return_counts=True)
        assert received == [[1, 1], [2, 1]][rank]
        assert_same(all_to_all(there, received), x)
    assert all_to_all(JaggedTensor([[rank], [rank, 9]])).tolist() == [[[0], [1]], [[0, 9], [1, 9]]][rank]
    alone = [dist.new_group([each]) for each in range(RANKS)]
    assert_same(all_gather(x, group=alone[rank]), x)
    with pytest.raises(ValueError, match="not in the group"):
        all_gather(x, group=alone[1 - rank])


def test_any_dtype_layout_and_group(ranks):
    ranks.run(there_and_back)


def differentiated_twice(rank):
    x = counting(UNEVEN[rank], dtype=torch.float64).detach().requires_grad_()
    (gradient,) = torch.autograd.grad(all_gather(x).pow(3).sum(), x, create_graph=True)
    gradient.sum().backward()
    assert_close(x.grad.values(), RANKS * 6 * x.detach().values())


def test_double_backward(ranks):
    ranks.run(differentiated_twice)


def gathered_in_compiled_code(rank):
    def gather(x):
        return all_gather(x.sin()).sum(1)

    x = counting(UNEVEN[rank], 2).detach().requires_grad_()
    results = [each(x) for each in (torch.compile(gather, backend="aot_eager"), gather)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(each.sum(), x)[0].values() for each in results))


def test_a_collective_in_compiled_code(ranks):
    ranks.run(gathered_in_compiled_code)


def mistaken(rank):
    x = counting([2, 1], 3)
    mistakes = {
        "rank 1: counts must share out 2 sequences": lambda: all_to_all(x, [1, 1 + rank]),
        r"rank 1: counts must.*\[-1, 3\]": lambda: all_to_all(x, [[1, 1], [-1, 3]][rank]),
        "rank 0: counts must": lambda: all_to_all(x, [2]),
        "rank 1: 'float'": lambda: all_to_all(x, [1, [1, 1.0][rank]]),
        "rank 1: 1 sequences do not divide": lambda: all_to_all(x[rank:]),
        "rank 1: expected a JaggedTensor": lambda: all_gather([x, x.values()][rank]),
        "rank 0: the batch has two ragged dims": lambda: all_gather(LAYOUTS["self scores"]()),
        "rank 1 has torch.int32": lambda: all_gather([x, x.int()][rank]),
        r"rank 1 has torch.float32 rows of shape \(2,\)": lambda: all_gather(x[..., rank:]),
        "rank 1 called all_to_all": lambda: [all_gather, all_to_all][rank](x),
        "rank 1 has them off": torch.set_grad_enabled(rank == 0)(
            lambda: all_gather(x.detach().requires_grad_())
        ),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            mistake()
    assert len(all_gather(x)) == 4


def test_a_mistake_on_one_rank_raises_on_all(ranks):
    ranks.run(mistaken)


def sampled(rank):
    assert list(TokenBudgetSampler(range(20), 40)) == list(
        TokenBudgetSampler(range(20), 40, num_replicas=2, rank=rank)
    )


def test_the_sampler_finds_its_rank(ranks):
    ranks.run(sampled)


class Model(nn.Module):
    """Wide enough for several of DDP's buckets at their default size."""

    def __init__(self):
        super().__init__()
        self.tokens, self.block = nn.Embedding(23, 16), Block()
        self.head = nn.Sequential(nn.Linear(16, 512), nn.Tanh(), nn.Linear(512, 512), nn.Linear(512, 23))

    def forward(self, ids):
        return self.head(self.block(self.tokens(ids)))


def with_ddp(model):
    return DistributedDataParallel(model)


def with_fsdp(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (RANKS,))
    for part in (model.block, model.head, model):
        fully_shard(part, mesh=mesh)
    return model


def summed_loss(model, tokens):
    return F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten(), reduction="sum")


def trained(rank, distribute, backend, steps):
    torch.compiler.reset()
    single = Model().double()
    model = distribute(copy.deepcopy(single))
    run = torch.compile(model, backend=backend) if backend else model
    optimisers = [torch.optim.SGD(each.parameters(), 0.1) for each in (single, model)]
    for lengths in steps:
        rows, total = [ids(each, 23) for each in lengths], sum(map(sum, lengths))
        (
            sum(summed_loss(single, each[None]) for each in itertools.chain(*rows) if len(each)) / total
        ).backward()
        (summed_loss(run, JaggedTensor(rows[rank], dtype=torch.int64)) * RANKS / total).backward()
        for found, expected in zip(model.parameters(), single.parameters(), strict=True):
            assert_close(found.grad.full_tensor() if distribute is with_fsdp else found.grad, expected.grad)
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()


@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("distribute", [with_ddp, with_fsdp])
def test_training_equals_one_process(ranks, distribute, backend):
    """Compiled DDP is trap 8."""
    ranks.run(trained, distribute, backend, [UNEVEN, ([4, 2], [9, 1, 1, 3]), NO_ROWS, NO_SEQUENCES])


def cut_into_buckets(rank):
    """The same model is cut on a dense batch, so the test above does meet Dynamo's DDP optimiser."""
    torch.compiler.reset()
    graphs, counts = [], []
    model = torch.compile(with_ddp(Model()), backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for tokens in (JaggedTensor(ids([2, 3], 23)), torch.randint(23, (2, 3))):
        graphs.clear()
        summed_loss(model, tokens).backward()
        counts.append(len(graphs))
    assert counts == [1, 2]


def test_only_graphs_with_jagged_tensors_are_kept_whole(ranks):
    ranks.run(cut_into_buckets)
