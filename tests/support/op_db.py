"""Judges a ragged tensor type on PyTorch's own op samples.

A sample counts if its dense op treats the rows of dim 0 independently, and still runs on each row when dim 1
is cropped. The result and the gradients must then be those of each cropped row alone.
"""

import itertools
import warnings
from typing import NamedTuple

import torch
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

OPS = {op.full_name: op for op in op_db}
_DTYPES = (torch.float64, torch.float32, torch.int64, torch.complex128, torch.bool)
# Their results are uninitialised or describe memory, or the dense op itself crashes on cropped pivots.
_NO_ORACLE = ("empty", "new_empty", "as_strided", "resize_", "lu_unpack")
# With no number of classes it takes one from the whole batch, which a sample can hide.
_NO_ORACLE += ("nn.functional.one_hot",)
_TOLERANCE = {"rtol": 1e-4, "atol": 1e-5, "equal_nan": True}


class Verdict(NamedTuple):
    right: int
    raised: list[Exception]
    wrong: list[str]


def judge(op, build, limit=12):
    """`build(sequences)` makes the ragged tensor. At most `limit` samples count, spread over all of them."""
    dtype = next((each for each in _DTYPES if each in op.supported_dtypes("cpu")), None)
    verdict = Verdict(0, [], [])
    if dtype is None or op.name.startswith(_NO_ORACLE):
        return verdict
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        samples = [
            each
            for each in op.sample_inputs("cpu", dtype, requires_grad=differentiable)
            if _lead(each) is not None
        ]
        stride = max(len(samples) // limit, 1)
        spread = (samples[i] for start in range(stride) for i in range(start, len(samples), stride))
        for case in itertools.islice(filter(None, (_Case.of(op, each) for each in spread)), limit):
            try:
                problem = case.run(build)
            except Exception as error:
                verdict.raised.append(error)
            else:
                verdict = verdict._replace(right=verdict.right + (problem is None))
                verdict.wrong.extend([] if problem is None else [f"{case.sample.summary()}: {problem}"])
    return verdict


def _lead(sample):
    first = tree_leaves(sample.input)[:1]
    usable = first and torch.is_tensor(first[0]) and first[0].layout == torch.strided and first[0].dim() >= 2
    return first[0] if usable and min(first[0].shape[:2]) >= 2 and first[0].numel() else None


def _tensors(result):
    leaves = tree_leaves(list(result) if isinstance(result, tuple) else result)
    return leaves if leaves and all(map(torch.is_tensor, leaves)) else None


class _Case:
    def __init__(self, op, sample):
        self.op, self.sample, lead = op, sample, _lead(sample)
        leaves, self.spec = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.leaves = [
            each.detach().clone().requires_grad_(each.requires_grad) if torch.is_tensor(each) else each
            for each in leaves
        ]
        self.batch, self.width = lead.shape[:2]
        self.lengths = [self.width - i % self.width for i in range(1, self.batch + 1)]
        self.lengths[-1] = self.width

    @classmethod
    def of(cls, op, sample):
        case = cls(op, sample)
        try:
            whole = _tensors(case.call(lambda each: each, lambda each: each))
            for i in range(case.batch):
                assert_close([each[i : i + 1] for each in whole], case.alone(i, case.width), **_TOLERANCE)
            assert all(len(each) == case.batch for each in whole)
            case.expected = [case.alone(i, length) for i, length in enumerate(case.lengths)]
            assert len({len(each) for each in case.expected}) == 1
        except Exception:
            return None
        return case

    def call(self, ragged, per_sequence):
        def prepare(each):
            if (
                not torch.is_tensor(each)
                or each.dim() < _lead(self.sample).dim() - 1
                or each.shape[:1] != (self.batch,)
            ):
                return each
            if each.dim() >= 2 and each.shape[1] == self.width:
                return ragged(each)
            return per_sequence(each) if each.dim() >= _lead(self.sample).dim() else each

        first, args, kwargs = tree_unflatten([prepare(each) for each in self.leaves], self.spec)
        return self.op(first, *args, **kwargs)

    def alone(self, i, length):
        return _tensors(
            self.call(lambda each: each[i : i + 1, :length].clone(), lambda each: each[i : i + 1])
        )

    def run(self, build):
        """None if all is right, or else what is wrong."""
        results = _tensors(
            self.call(
                lambda each: build([each[i, :n] for i, n in enumerate(self.lengths)]), lambda each: each
            )
        )
        found = [
            [each.unsqueeze(0) for each in row]
            for row in zip(*(each.unbind() for each in results), strict=True)
        ]
        problem = _difference(found, self.expected)
        if problem is not None:
            return problem
        pairs = [
            (a, b)
            for a, b in zip(tree_leaves(found), tree_leaves(self.expected), strict=True)
            if b.requires_grad
        ]
        if not pairs:
            return None
        weights = [torch.randn(b.shape, dtype=b.dtype) for _, b in pairs]
        inputs = [each for each in self.leaves if torch.is_tensor(each) and each.requires_grad]

        def gradients(outputs):
            return torch.autograd.grad(outputs, inputs, weights, allow_unused=True, materialize_grads=True)

        try:
            expected = gradients([b for _, b in pairs])
        except RuntimeError:
            return None
        found = gradients([a for a, _ in pairs])
        # Where the dense gradient is not finite, there is nothing to be right about.
        return _difference(
            [a.where(b.isfinite(), b) for a, b in zip(found, expected, strict=True)], list(expected)
        )


def _difference(found, expected):
    try:
        assert_close(found, expected, **_TOLERANCE)
    except (AssertionError, ValueError) as error:
        return str(error)
    return None
