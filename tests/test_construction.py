"""Building a batch from what users have, taking it apart again, and refusing what is malformed."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from njt import JaggedTensor
from tests.support.alone import assert_same_gradients, sequences

ROWS = [[1, 2], [3], [4, 5, 6]]
VALUES = torch.arange(1, 7)

FORMS = {
    "lists": lambda: ROWS,
    "tuples": lambda: tuple(map(tuple, ROWS)),
    "generators": lambda: (iter(row) for row in ROWS),
    "ranges": lambda: [range(1, 3), range(3, 4), range(4, 7)],
    "tensors": lambda: [torch.tensor(row) for row in ROWS],
    "strided": lambda: [torch.tensor(row).repeat_interleave(2)[::2] for row in ROWS],
    "lists of scalars": lambda: [list(torch.tensor(row)) for row in ROWS],
    "arrays": lambda: [np.array(row) for row in ROWS],
    "reversed arrays": lambda: [np.array(row[::-1])[::-1] for row in ROWS],
    "big-endian": lambda: [np.array(row, ">i8") for row in ROWS],
    "object array": lambda: np.array([np.array(row) for row in ROWS], dtype=object),
    "mixed": lambda: [ROWS[0], np.array(ROWS[1], np.int32), torch.tensor(ROWS[2])],
}


@pytest.mark.parametrize("form", FORMS)
def test_sequences_in_any_form(form):
    x = JaggedTensor(FORMS[form]())
    assert (x.tolist(), x.shape, x.dtype) == (ROWS, (3, 3), torch.int64)


@pytest.mark.parametrize("empty", [[], (), np.array([]), torch.tensor([])], ids=repr)
def test_an_empty_sequence_first_sets_neither_dtype_nor_shape(empty):
    x = JaggedTensor([empty, torch.tensor([[2**53 + 1, 2]])])
    assert (x.tolist(), x.shape) == ([[], [[2**53 + 1, 2]]], (2, 1, 2))


def test_python_floats_keep_their_precision():
    assert JaggedTensor([[0.1], torch.zeros(1)], dtype=torch.float64).tolist() == [[0.1], [0]]


@pytest.mark.parametrize("rows", [[], [[], []]])
def test_nothing_at_all(rows):
    x = JaggedTensor(rows, requires_grad=True)
    x.exp().sum().backward()
    assert x.shape == x.grad.shape == x.to_padded().shape == (len(rows), 0)
    assert x.sum(1).tolist() == [0] * len(rows)
    assert x.tolist() == rows


INTEGERS = {
    "list": list,
    "generator": iter,
    "uint16 array": lambda data: np.array(data, np.uint16),
    "uint64 array": lambda data: np.array(data, np.uint64),
    "numpy scalars": lambda data: list(np.array(data)),
    "int8": lambda data: torch.tensor(data, dtype=torch.int8),
    "strided": lambda data: torch.tensor(data).repeat_interleave(2)[::2],
}


@pytest.mark.parametrize("form", INTEGERS)
def test_lengths_and_offsets_in_any_form(form, device):
    convert, values = INTEGERS[form], VALUES.to(device)
    assert JaggedTensor.from_lengths(values, convert([2, 1, 3])).tolist() == ROWS
    assert JaggedTensor.from_offsets(values, convert([0, 2, 3, 6])).tolist() == ROWS
    assert JaggedTensor.from_padded(values[:4].expand(3, 4), convert([2, 1, 3])).tolist() == [
        [1, 2],
        [1],
        [1, 2, 3],
    ]


def test_accessors(device):
    x = JaggedTensor(ROWS, device=device, max_length=4)
    assert (x.shape, x.max_length, x.numel(), len(x), x.is_nested) == ((3, 4), 4, 6, 3, False)
    assert (x.values().tolist(), x.offsets().tolist(), x.lengths().tolist()) == (
        [1, 2, 3, 4, 5, 6],
        [0, 2, 3, 6],
        [2, 1, 3],
    )
    assert x.positions().tolist() == [[0, 1], [0], [0, 1, 2]]
    assert torch.equal(x.mask(), x.to_padded() > 0)
    assert (x.trim().shape, x.trim().tolist()) == ((3, 3), ROWS)
    assert [each.tolist() for each in x] == [each.tolist() for each in x.unbind()] == ROWS
    assert x.with_values(torch.ones(6, 5, device=device)).shape == (3, 4, 5)


def test_values_are_shared_and_offsets_are_not():
    values, offsets = VALUES.clone(), torch.tensor([0, 2, 3, 6])
    x = JaggedTensor.from_offsets(values, offsets)
    offsets[1] = 1
    values[0] = 7
    x[2][-1] = 8
    assert x.tolist() == [[7, 2], [3], [4, 5, 8]]
    assert values[-1] == 8


def test_changing_the_offsets_of_a_batch_raises():
    x = JaggedTensor(ROWS)
    x.offsets()[1] = 1
    with pytest.raises(RuntimeError, match="modified in place"):
        x.sum(1)


def test_padding(device):
    x = JaggedTensor(ROWS, device=device)
    assert x.to_padded(-1, side="left").tolist() == [[-1, 1, 2], [-1, -1, 3], [4, 5, 6]]
    assert x.to_padded(max_length=2).tolist() == [[1, 2], [3, 0], [4, 5]]
    assert x.T.to_padded(max_length=4).tolist() == [[1, 3, 4], [2, 0, 5], [0, 0, 6], [0, 0, 0]]
    for side in ("left", "right"):
        padded = x.to_padded(max_length=5, side=side)
        for given in ({"lengths": x.lengths()}, {"mask": padded > 0}, {"mask": (padded > 0).long()}):
            back = JaggedTensor.from_padded(padded, side=side, **given)
            assert (back.tolist(), back.shape, (x * back).values().tolist()) == (
                ROWS,
                (3, 5),
                [1, 4, 9, 16, 25, 36],
            )
    grown = JaggedTensor.from_padded(x.to_padded(max_length=2), [2, 1, 3], fill=9)
    assert (grown.tolist(), grown.shape) == ([[1, 2], [3], [4, 5, 9]], (3, 3))


@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.int64, 2**53 + 1), (torch.bool, True), (torch.complex64, 1 - 2j)]
)
def test_the_padding_value_is_exact(dtype, value, device):
    assert JaggedTensor([[0, 0], [0]], dtype=dtype, device=device).to_padded(value)[1, 1].item() == value


def test_gradients_cross_every_constructor(device):
    rows = sequences([2, 0, 3], 4, dtype=torch.float32, device=device)
    values, padded = torch.cat(rows), torch.nn.utils.rnn.pad_sequence(rows, True, 5.0)
    batches = [
        JaggedTensor(rows),
        JaggedTensor.from_lengths(values, [2, 0, 3]),
        JaggedTensor.from_offsets(values, [0, 2, 2, 5]),
        JaggedTensor.from_padded(padded, [2, 0, 3]),
        JaggedTensor(rows).with_values(values),
    ]
    found = sum(x.to_padded().sin().sum() for x in batches)
    assert_same_gradients(found, len(batches) * torch.cat(rows).sin().sum(), rows)


def test_conversions():
    x = JaggedTensor(sequences([2, 3], 4, grad=False), requires_grad=True)
    assert x.is_leaf
    assert x.to(torch.float64) is x.cpu() is x
    assert_close(x.half().values(), x.values().half())
    x.float().sum().backward()
    assert (x.grad.dtype, x.grad.values().unique().tolist()) == (torch.float64, [1])
    on_meta = x.to("meta")
    assert (on_meta.shape, on_meta.offsets().device.type, on_meta.sum(1).shape) == ((2, 3, 4), "meta", (2, 4))


@pytest.mark.cuda
def test_moving_between_devices():
    rows = sequences([2, 0, 3], 4)
    x = JaggedTensor(rows)
    moved = x.cuda()
    assert moved.offsets().is_cuda
    assert (moved + x.detach().pin_memory().to("cuda", non_blocking=True)).cpu().tolist() == (x * 2).tolist()
    assert_same_gradients(moved.sin().sum(), torch.cat(rows).sin().sum(), rows)


def test_memory_follows_the_rows():
    x = JaggedTensor.from_offsets(torch.ones(40960, 1), torch.arange(0, 40961, 10))
    assert x.shape == x.to_padded().shape == (4096, 10, 1)


BAD = {
    "offsets fall": (lambda: JaggedTensor.from_offsets(VALUES, [0, 4, 2, 6]), r"offsets\[2\] is 2"),
    "offsets past the end": (lambda: JaggedTensor.from_offsets(VALUES, [0, 4, 7]), r"7 rows.*6 rows"),
    "offsets start late": (lambda: JaggedTensor.from_offsets(VALUES, [1, 6]), r"offsets\[0\] is 1"),
    "no offsets": (lambda: JaggedTensor.from_offsets(VALUES, []), "one entry more"),
    "float offsets": (lambda: JaggedTensor.from_offsets(VALUES, [0.0, 6.0]), "integers"),
    "bool lengths": (lambda: JaggedTensor.from_lengths(VALUES, [True] * 6), "integers"),
    "2-D lengths": (lambda: JaggedTensor.from_lengths(VALUES, [[3, 3]]), "1-D"),
    "negative length": (lambda: JaggedTensor.from_lengths(VALUES, [7, -1]), r"lengths\[1\] is -1"),
    "short lengths": (lambda: JaggedTensor.from_lengths(VALUES, [2, 3]), "sum to 5.*6 rows"),
    "lengths that would wrap": (
        lambda: JaggedTensor.from_lengths(VALUES, torch.tensor([2**30] * 4 + [6], dtype=torch.int32)),
        "rows",
    ),
    "small max_length": (lambda: JaggedTensor(ROWS, max_length=2), "max_length"),
    "scalar values": (lambda: JaggedTensor.from_lengths(torch.tensor(1), [1]), "at least 1 dims"),
    "jagged values": (lambda: JaggedTensor.from_lengths(JaggedTensor(ROWS), [1, 2]), "dense"),
    "jagged sequences": (lambda: JaggedTensor([JaggedTensor(ROWS)] * 2), "dense"),
    "rows differ": (
        lambda: JaggedTensor([torch.ones(2, 3), torch.ones(2, 4)]),
        r"sequence 1 has shape \(2, 4\)",
    ),
    "nested lists differ": (lambda: JaggedTensor([[[1, 2]], [[3], [4, 5]]]), "sequence 1"),
    "flat list": (lambda: JaggedTensor([1, 2]), "item 0"),
    "text": (lambda: JaggedTensor(["ab", "c"]), "item 0"),
    "None": (lambda: JaggedTensor([[1], [None]]), "sequence 1"),
    "tokenizer output": (lambda: JaggedTensor({"input_ids": ROWS}), "input_ids"),
    "two devices": (lambda: JaggedTensor([VALUES, VALUES.to("meta")]), "sequence 1 is on meta"),
    "length past the padding": (lambda: JaggedTensor.from_padded(torch.ones(2, 3), [1, 4]), r"\b4\b"),
    "too few lengths": (lambda: JaggedTensor.from_padded(torch.ones(2, 3), [1]), "2 padded sequences"),
    "hole": (lambda: JaggedTensor.from_padded(torch.ones(2, 3), mask=[[1, 1, 0], [1, 0, 1]]), "sequence 1"),
    "left mask": (lambda: JaggedTensor.from_padded(torch.ones(1, 3), mask=[[0, 1, 1]]), "side='left'"),
    "additive mask": (lambda: JaggedTensor.from_padded(torch.ones(1, 2), mask=[[0, -1e9]]), "zeros and ones"),
    "side": (lambda: JaggedTensor(ROWS).to_padded(side="top"), "left"),
    "other row count": (lambda: JaggedTensor(ROWS).with_values(torch.ones(5)), "6 rows"),
    "index": (lambda: JaggedTensor(ROWS).index_select(0, torch.tensor([0, 3])), r"\b3\b"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_names_its_cause(name):
    build, message = BAD[name]
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        build()


def test_malformed_structure_is_right_or_refused(device):
    generator, values = np.random.default_rng(0), torch.arange(6.0, device=device)
    built = 0
    for _ in range(400):
        lengths = generator.integers(-1, 5, generator.integers(0, 5))
        hint = [None, int(generator.integers(-1, 6))][generator.integers(2)]
        valid = lengths.sum() == 6 and lengths.min() >= 0 and (hint is None or hint >= lengths.max())
        offsets = np.concatenate([[0], lengths.cumsum()])
        for build, structure in ((JaggedTensor.from_lengths, lengths), (JaggedTensor.from_offsets, offsets)):
            if valid:
                built += 1
                assert_close(
                    build(values, structure, max_length=hint).unbind(), values.split(lengths.tolist())
                )
            else:
                with pytest.raises(ValueError):
                    build(values, structure, max_length=hint)
    assert built > 4
