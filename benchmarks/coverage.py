"""Counts the model cases and the op_db ops that are right, for njt and for torch.nested.

python -m benchmarks.coverage
"""

import collections
import functools
import multiprocessing
import os
import sys
from collections.abc import Iterable
from typing import Any

import pytest
import torch
from tqdm import tqdm

from njt import JaggedTensor
from tests.support.op_db import OPS, judge

# The tests that compare a model with each sequence alone.
_MODEL_CASES = ["tests/models", "-k", "not raises and not generate and not compiles", "-q", "--tb=no", "-rN"]
# By exit code. Python itself exits with 1.
_OUTCOMES = ("no sample", "crash", "right", "raise", "silently wrong")


class Nested:
    """Builds a torch.nested tensor where a test builds a JaggedTensor. Equal lengths must share offsets."""

    def __new__(cls, sequences: Iterable[Any], max_length: int | None = None) -> Any:
        rows = [torch.as_tensor(each) for each in sequences]
        lengths = tuple(len(each) for each in rows)
        return torch.nested.nested_tensor_from_jagged(
            torch.cat(rows), _offsets(lengths), None, 1, min(lengths), max(lengths)
        )


@functools.cache
def _offsets(lengths: tuple[int, ...]) -> torch.Tensor:
    return torch.tensor([0, *lengths]).cumsum(0)


class Counter:
    """A pytest plugin."""

    def __init__(self, build: Any) -> None:
        self.build, self.outcomes = build, list[bool]()

    def pytest_runtest_call(self) -> None:
        for name, module in list(sys.modules.items()):
            if name.startswith("tests.") and hasattr(module, "JaggedTensor"):
                module.JaggedTensor = self.build

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call":
            self.outcomes.append(report.passed)


def _outcome(name: str, build: Any) -> str:
    """Judged in a process of its own, since torch.nested crashes on some samples."""

    def run() -> None:
        verdict = judge(OPS[name], build)
        found = {"silently wrong": verdict.wrong, "raise": verdict.raised, "right": verdict.right}
        os._exit(_OUTCOMES.index(next(filter(found.get, found), "no sample")))

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    return _OUTCOMES[process.exitcode] if process.exitcode in range(len(_OUTCOMES)) else "crash"


def main() -> None:
    # A forked process cannot use its parent's threads.
    torch.set_num_threads(1)
    rows = []
    for name, build in (("njt", JaggedTensor), ("torch.nested", Nested)):
        counter = Counter(build)
        pytest.main(_MODEL_CASES, plugins=[counter])
        ops = collections.Counter(_outcome(op, build) for op in tqdm(OPS, name, leave=False))
        del ops["no sample"]
        models = f"{sum(counter.outcomes)} of {len(counter.outcomes)}"
        rows.append(f"{name}: {models} model cases. Of {ops.total()} ops: {dict(ops)}")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
