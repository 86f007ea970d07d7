"""The oracle: the dense op on each sequence alone, in values and in gradients."""

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from njt import JaggedTensor


def sequences(lengths, *shape, dtype=torch.float64, device="cpu", grad=True):
    return [torch.randn(n, *shape, dtype=dtype, device=device).requires_grad_(grad) for n in lengths]


def ids(lengths, vocabulary, device="cpu"):
    return [torch.randint(3, vocabulary, (n,), device=device) for n in lengths]


def part(batch, i, dim=0):
    """Sequence i's part of a result, as a batch of one."""
    return batch.unbind(dim)[i].unsqueeze(dim)


def assert_as_alone(function, *columns, dense=(), parameters=(), dim=0, max_length=None, **tolerance):
    """`function(*jagged, *dense)` equals `function` on each sequence, and so do the gradients.

    Each of `columns` is a list of sequences. Each of `dense` has a row for each sequence. `dim` is where the
    outputs have their batch dim.
    """
    batch = tree_leaves(function(*(JaggedTensor(each, max_length=max_length) for each in columns), *dense))
    found = expected = 0
    for i, rows in enumerate(zip(*columns, strict=True)):
        alone = tree_leaves(function(*(each[None] for each in rows), *(each[i : i + 1] for each in dense)))
        for whole, single in zip(batch, alone, strict=True):
            piece = part(whole, i, dim)
            assert_close(piece, single, equal_nan=True, **tolerance)
            if single.requires_grad:
                weights = torch.randn_like(single)
                found, expected = (
                    found + (piece * weights).real.sum(),
                    expected + (single * weights).real.sum(),
                )
    leaves = [*tree_leaves(columns), *dense, *parameters]
    if torch.is_tensor(expected):
        assert_same_gradients(found, expected, leaves, **tolerance)


def assert_same_gradients(found, expected, leaves, **tolerance):
    leaves = [each for each in leaves if each.requires_grad]
    gradients = [
        torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)
        for loss in (found, expected)
    ]
    assert_close(*gradients, equal_nan=True, **tolerance)
