"""One batch in every layout, from numbers that are exact in any dtype."""

import torch

from njt import JaggedTensor


def counting(lengths, *shape, dtype=torch.float32, max_length=None):
    values = torch.arange(sum(lengths) * torch.Size(shape).numel()).view(sum(lengths), *shape)
    return JaggedTensor.from_lengths(values.to(dtype), lengths, max_length=max_length)


def _heads(lengths):
    return counting(lengths, 2, 3).transpose(1, 2)


LAYOUTS = {
    "ids": lambda: counting([2, 0, 3], dtype=torch.int64),
    "features": lambda: counting([2, 0, 3], 4),
    "wide": lambda: counting([2, 0, 3], 4, dtype=torch.bfloat16, max_length=7),
    "trainable": lambda: counting([2, 0, 3], 4, dtype=torch.float64).detach().requires_grad_(),
    "no sequences": lambda: counting([], 4),
    "no rows": lambda: counting([0, 0], dtype=torch.bool),
    "time first": lambda: counting([2, 0, 3], 4).transpose(0, 1),
    "heads": lambda: _heads([2, 0, 5]),
    "contiguous heads": lambda: _heads([2, 0, 5]).contiguous(),
    "merged tokens": lambda: counting([2, 0, 5], 4).view(-1, 4),
    "merged heads": lambda: _heads([2, 0, 5]).reshape(6, 5, 3),
    "merged features": lambda: counting([2, 0, 5], 4).flatten(1),
    "self scores": lambda: _heads([2, 0, 5]) @ _heads([2, 0, 5]).mT,
    "cross scores": lambda: _heads([2, 0, 5]) @ _heads([4, 1, 2]).mT,
}


def assert_same(found, expected):
    """Two fills, so that padding cannot pass for an element."""
    assert type(found) is JaggedTensor
    assert (found.shape, found.requires_grad) == (expected.shape, expected.requires_grad)
    assert found.lengths().tolist() == expected.lengths().tolist()
    for fill in (0, 1):
        torch.testing.assert_close(found.to_padded(fill), expected.to_padded(fill), rtol=0, atol=0)
