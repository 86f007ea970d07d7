"""Seeded random chains of ops against each sequence alone. A chain may be refused, but never be wrong."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.support.alone import assert_as_alone, sequences

BATCHES = [[3, 1, 2], [0, 3, 1], [2, 5, 0, 1], [4, 4], [3], [1, 1, 1], [1, 0, 1], [2, 1]]


class Chain:
    """Builds steps that suit any batch size and length. `names` says what each dim of the tensor is."""

    def __init__(self, generator):
        self.random, self.steps, self.names = generator, [], ["b", "t", "d"]

    def __call__(self, x):
        for step in self.steps:
            x = step(x)
        return x.movedim(self.names.index("b"), 0)

    def grow(self):
        kinds = [self.pointwise, self.table, self.transpose, self.along, self.reduce, self.cut, self.insert]
        self.steps.append(self.random.choice([*kinds, self.merged, self.in_place, self.scores, self.join])())

    def pick(self, kinds="td"):
        return self.random.choice([dim for dim, name in enumerate(self.names) if name in kinds])

    def pointwise(self):
        return self.random.choice(
            [torch.tanh, lambda x: x * x.cos(), lambda x: F.gelu(x) - 1, torch.clone, torch.Tensor.contiguous]
        )

    def table(self):
        dim, rank, product = self.pick(), len(self.names), self.random.random() < 0.5

        def step(x):
            table = torch.arange(x.size(dim), dtype=x.dtype).cos().view(-1, *[1] * (rank - 1 - dim))
            return x * table if product else table - x

        return step

    def transpose(self):
        order = self.random.sample(range(len(self.names)), len(self.names))
        self.names = [self.names[dim] for dim in order]
        return lambda x: x.permute(order)

    def along(self):
        dim, op = (
            self.pick(),
            self.random.choice([torch.softmax, torch.cumsum, torch.logcumsumexp, F.normalize, None]),
        )
        return (lambda x: x.flip(dim)) if op is None else (lambda x: op(x, dim=dim))

    def reduce(self):
        dim, op = self.pick(), self.random.choice([torch.sum, torch.mean])
        return lambda x: x - op(x, dim, keepdim=True)

    def cut(self):
        dim, part = (
            self.pick("t"),
            self.random.choice([slice(1, None), slice(-1), slice(-2, None), slice(None, None, 2)]),
        )
        return lambda x: x[(slice(None),) * dim + (part,)]

    def insert(self):
        if len(self.names) > 4:
            return self.pointwise()
        dim, size = self.random.randint(0, len(self.names)), self.random.choice([1, 2, 3])
        self.names.insert(dim, "d")
        sizes = [size if i == dim else -1 for i in range(len(self.names))]
        return lambda x: x.unsqueeze(dim).expand(sizes)

    def merged(self):
        dim, rank = self.random.randrange(len(self.names) - 1), len(self.names)
        inner = self.random.choice(
            [torch.sin, lambda x: x.transpose(0, rank - 2).exp().transpose(0, rank - 2)]
        )
        return lambda x: inner(x.flatten(dim, dim + 1)).reshape(x.shape)

    def in_place(self):
        dim = self.pick("d")

        def step(x):
            y = x.clone()
            y.transpose(0, -1).mul_(2).tanh_()
            z = y + 1
            z.narrow(dim, 0, 1).add_(x.narrow(dim, 0, 1))
            return z

        return step

    def scores(self):
        dims = self.pick("t"), self.pick("d")

        def step(x):
            y = x.movedim(dims, (-2, -1))
            return ((y @ y.mT).softmax(-1) @ y).movedim((-2, -1), dims)

        return step

    def join(self):
        dim = self.pick()
        if self.names[dim] == "d":
            return lambda x: torch.cat([x, x.narrow(dim, 0, 1)], dim)
        widths = (0, 0) * (len(self.names) - 1 - dim) + (1, 1)
        return lambda x: F.pad(x, widths, value=0.5)


@pytest.mark.parametrize("lengths", BATCHES, ids=str)
def test_random_chains(lengths, count=60):
    refused = 0
    for seed in range(count):
        torch.manual_seed(seed)
        chain = Chain(random.Random(f"{lengths}{seed}"))
        for _ in range(6):
            chain.grow()
        try:
            assert_as_alone(chain, sequences(lengths, 3))
        except NotImplementedError:
            refused += 1
        except Exception as error:
            error.add_note(f"seed {seed}: {[step.__qualname__ for step in chain.steps]}")
            raise
    assert refused <= count // 10
