"""Counts the model cases and the op_db ops that are right, for njt and for torch.nested.

python -m benchmarks.coverage
"""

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


class Nested:
    """Builds a torch.nested tensor where a test builds a JaggedTensor."""

    def __new__(cls, sequences: Iterable[Any], max_length: int | None = None) -> Any:
        return torch.nested.as_nested_tensor(
            [torch.as_tensor(each) for each in sequences], layout=torch.jagged
        )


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


def main() -> None:
    rows = []
    for name, build in (("njt", JaggedTensor), ("torch.nested", Nested)):
        counter = Counter(build)
        pytest.main(_MODEL_CASES, plugins=[counter])
        verdicts = list(filter(any, (judge(op, build) for op in tqdm(OPS.values(), name, leave=False))))
        wrong = sum(bool(each.wrong) for each in verdicts)
        right = sum(not (each.wrong or each.raised) for each in verdicts)
        models = f"{sum(counter.outcomes)} of {len(counter.outcomes)}"
        rows.append(
            f"| {name} | {models} | {right} of {len(verdicts)} | {len(verdicts) - right - wrong} | {wrong} |"
        )
    print(
        "| | Model cases right | Ops right | Ops that raise | Ops silently wrong |",
        "| --- " * 5 + "|",
        *rows,
        sep="\n",
    )


if __name__ == "__main__":
    main()
