"""Seeded arguments for each of FBGEMM's ops, and the comparison of two ways to run one."""

import math
import random

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support import fbgemm_loops as loops

SAMPLES = {}
# Where the host does not know the offsets, those of these ops must run from 0 to the number of rows.
NEED_WHOLE_OFFSETS = (
    "jagged_dense_elementwise_add_jagged_output",
    "jagged_dense_dense_elementwise_add_jagged_output",
    "jagged_dense_elementwise_mul",
)


class Draw:
    """Makes arguments. Each of `features` lets in a kind of input, all but "hints" at random.

    "empty": no sequences, rows or slots. "loose": rows outside the offsets. "cut": sequences longer than
    `max_L`. "beyond": what FBGEMM rejects or gets wrong. "hints": every size is given.
    """

    def __init__(self, seed, *features, dtype=torch.float32, index=None, depth=None):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.features, self.dtype, self.depth = features, dtype, depth
        self.index = index or self.random.choice([torch.int32, torch.int64])

    def maybe(self, feature, chance=0.5):
        return feature in self.features and self.random.random() < chance

    def size(self, largest=5):
        return 0 if self.maybe("empty", 0.15) else self.random.randint(2, largest)

    def hint(self, size):
        return int(size) if "hints" in self.features or self.random.random() < 0.5 else None

    def integers(self, count, largest):
        return torch.randint(0, largest + 1, (count,), generator=self.generator).to(self.index)

    def lengths(self, count=None, longest=5):
        lengths = self.integers(self.size() if count is None else count, longest)
        lengths[:1] = longest
        return lengths * (not self.maybe("empty", 0.1))

    def offsets(self, count=None, longest=5):
        """Offsets, and the rows of their values."""
        offsets = loops.asynchronous_complete_cumsum(self.lengths(count, longest)) + 2 * self.maybe("loose")
        return offsets, int(offsets[-1]) + 3 * self.maybe("loose")

    def levels(self):
        depth = self.depth or self.random.choice([1, 1, 1, 2, 3, 5])
        levels, rows, longest = [], None, 5 if depth < 3 else 2
        for _ in range(depth):
            offsets, rows = self.offsets(rows, longest)
            levels.append(offsets)
        return levels, rows, [len(levels[0]) - 1, *(self.size(longest + 1) for _ in levels)]

    def chosen(self, count):
        return self.integers(self.size() if count else 0, max(count - 1, 0))

    def max_L(self):
        return self.size(4) if self.maybe("cut") else 6

    def row(self, usual=1):
        dims = self.random.randint(0, 2) if self.maybe("beyond") else usual
        return [self.random.randint(2, 4) for _ in range(dims)]

    def values(self, *shape, dtype=None):
        dtype, shape = dtype or self.dtype, [int(size) for size in shape]
        if dtype.is_floating_point or dtype.is_complex:
            return torch.randn(shape, generator=self.generator, dtype=dtype)
        return torch.randint(0, 2 if dtype == torch.bool else 4, shape, generator=self.generator).to(dtype)

    def weights(self, rows):
        if self.random.random() < 0.3 and "hints" not in self.features:
            return None
        return self.values(rows, *self.row(0), dtype=torch.float32)


def sample(*names):
    def register(make):
        SAMPLES.update(dict.fromkeys(names, make))
        return make

    return register


@sample(*(f"asynchronous_{kind}_cumsum" for kind in ("complete", "inclusive", "exclusive")))
def _cumsum(d):
    shape = [d.size() for _ in range(d.random.randint(1, 2))]
    return (d.values(*shape) if d.maybe("beyond") else d.values(*shape, dtype=d.index) - 1,)


@sample("offsets_range")
def _offsets_range(d):
    offsets = loops.asynchronous_complete_cumsum(d.lengths())
    return offsets[:-1], int(offsets[-1])


@sample("lengths_range")
def _lengths_range(d):
    lengths = d.lengths()
    total = d.hint(lengths.sum())
    return lengths, None if total is None else [1, total]


@sample("jagged_to_padded_dense", "jagged_to_padded_dense_forward")
def _pad(d):
    levels, rows, sizes = d.levels()
    return d.values(rows, *d.row()), levels, sizes[1:], d.random.choice([0, 1.0])


@sample("jagged_1d_to_dense")
def _pad_1d(d):
    offsets, rows = d.offsets()
    return d.values(rows), offsets, d.size(7), 1


@sample("jagged_2d_to_dense")
def _pad_2d(d):
    offsets, rows = d.offsets()
    return d.values(rows, 3), offsets, d.size(7)


@sample("jagged_to_padded_dense_backward")
def _pad_backward(d):
    levels, rows, sizes = d.levels()
    return d.values(*sizes, *d.row()), levels, rows


@sample("dense_to_jagged", "dense_to_jagged_forward")
def _unpad(d):
    dense, levels, rows = _pad_backward(d)
    return dense, levels, d.hint(rows)


@sample(*(f"jagged_dense_elementwise_{kind}" for kind in ("add", "add_jagged_output", "mul")))
def _elementwise(d):
    (levels, rows, sizes), row = d.levels(), d.row()
    return d.values(rows, *row), levels, d.values(*sizes, *row)


@sample("jagged_dense_dense_elementwise_add_jagged_output")
def _add_two(d):
    x, levels, y = _elementwise(d)
    return x, levels, y, d.values(*y.shape)


@sample("jagged_index_select")
def _index_select(d):
    lengths = d.lengths()
    index = d.chosen(len(lengths))
    return d.values(lengths.sum(), *d.row()), lengths, index, d.hint(lengths[index].sum())


def _permute(d, lengths):
    index, rows = d.chosen(len(lengths)), lengths.sum()
    index = index.long() if d.maybe("beyond") else index.int()
    return index, lengths, d.values(rows, *d.row(0)), d.weights(rows), d.hint(lengths[index].sum())


@sample("permute_1D_sparse_data")
def _permute_1d(d):
    return _permute(d, d.lengths())


@sample("permute_2D_sparse_data")
def _permute_2d(d):
    features, batch = d.size(), d.size()
    return _permute(d, d.lengths(features * batch).view(features, batch))


@sample("keyed_jagged_index_select_dim1")
def _keyed(d):
    keys, batch = d.size(), d.size()
    lengths, index = d.lengths(keys * batch), d.chosen(batch)
    offsets, hint = (
        loops.asynchronous_complete_cumsum(lengths),
        d.hint(lengths.view(keys, batch)[:, index].sum()),
    )
    return d.values(offsets[-1], *d.row(0)), lengths, offsets, index, batch, d.weights(offsets[-1]), hint


@sample("jagged_slice")
def _slice(d):
    lengths = d.lengths() if d.maybe("beyond") else d.lengths().long()
    start = d.integers(len(lengths), 3).minimum(lengths)
    return d.values(lengths.sum(), *d.row(0)), lengths, start, d.size(3)


@sample("masked_select_jagged_1d")
def _masked_select(d):
    lengths = d.lengths()
    rows = lengths.sum()
    return d.values(rows, *d.row(0)), lengths, d.values(rows, dtype=torch.bool), d.random.random() < 0.5


def _ads(d):
    batch_offsets, broadcast = (
        loops.asynchronous_complete_cumsum(d.lengths(longest=3)),
        d.random.random() < 0.5,
    )
    ads, batch_offsets = int(batch_offsets[-1]), batch_offsets if d.maybe("beyond") else batch_offsets.int()
    return (
        d.lengths(d.size(3) * (len(batch_offsets) - 1 if broadcast else ads)),
        batch_offsets,
        ads,
        broadcast,
    )


@sample("reorder_batched_ad_lengths")
def _reorder_lengths(d):
    lengths, batch_offsets, ads, broadcast = _ads(d)
    padded = d.random.random() < 0.5 and (not broadcast or d.maybe("beyond"))
    lengths = d.values(len(lengths)) if d.maybe("beyond") else lengths
    return lengths, batch_offsets, ads, broadcast, (ads + 2) * padded


@sample("reorder_batched_ad_indices")
def _reorder_indices(d):
    lengths, *ads = _ads(d)
    offsets = loops.asynchronous_complete_cumsum(lengths)
    reordered = loops.asynchronous_complete_cumsum(loops.reorder_batched_ad_lengths(lengths, *ads))
    hint = -1 if d.maybe("beyond") and "hints" not in d.features else int(reordered[-1])
    return offsets, d.values(offsets[-1], *d.row(0)), reordered, *ads, hint


@sample("segment_sum_csr")
def _segment_sum(d):
    (offsets, rows), batch_size = d.offsets(), d.random.choice([1, d.size(3)])
    return batch_size, offsets, d.values(rows * batch_size)


@sample("jagged_softmax")
def _softmax(d):
    offsets, rows = d.offsets()
    return d.values(rows, *d.row()), offsets, d.max_L()


@sample("jagged_dense_bmm")
def _dense_bmm(d):
    (offsets, rows), inner = d.offsets(), d.size()
    return d.values(rows, inner), offsets, d.values(len(offsets) - 1, inner, d.size()), d.max_L()


@sample("jagged_jagged_bmm")
def _jagged_bmm(d):
    offsets, rows = d.offsets()
    return d.values(rows, d.size()), d.values(rows, d.size()), offsets, d.max_L()


@sample("batched_dense_vec_jagged_2d_mul")
def _vector_product(d):
    (offsets, rows), heads = d.offsets(), d.random.randint(1, 3)
    return d.values((len(offsets) - 1) * heads, d.size(7)), d.values(rows, heads * d.size()), offsets


def any_arguments(name, seed, on_host=True, **options):
    """Any valid arguments of an op."""
    loose = ["loose"] * (on_host or name not in NEED_WHOLE_OFFSETS)
    return SAMPLES[name](Draw(seed, "empty", "cut", "beyond", *loose, **options))


def on_tensors(function, arguments):
    return tree_map_only(torch.Tensor, function, arguments)


def strided(tensor):
    """The same entries, with a gap after each and the dims in reverse order in memory."""
    dims = list(range(tensor.dim()))[::-1]
    return torch.stack([tensor.permute(dims)] * 2, -1)[..., 1].permute(dims)


def is_differentiable(leaf):
    return torch.is_tensor(leaf) and (leaf.is_floating_point() or leaf.is_complex())


def with_gradients(function, arguments):
    """The results, and the gradients of a fixed weighted sum of them for every floating argument."""
    arguments = on_tensors(lambda each: each.detach().requires_grad_(is_differentiable(each)), arguments)
    results, inputs = function(*arguments), list(filter(is_differentiable, tree_leaves(arguments)))
    terms = [(each * _weights(each)).real.sum() for each in filter(is_differentiable, tree_leaves(results))]
    loss = sum(terms) + sum(each.flatten()[:0].real.sum() for each in inputs)
    return results, torch.autograd.grad(loss, inputs) if inputs else ()


def _weights(result):
    steps = torch.arange(math.prod(result.shape), device=result.device)
    return (steps % 7 - 2.5).view(result.shape).to(result.dtype)


def assert_same(found, expected, **tolerance):
    assert type(found) is type(expected)
    assert_close(found, expected, check_device=False, equal_nan=True, **tolerance)
