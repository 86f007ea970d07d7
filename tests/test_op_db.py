"""PyTorch's own op samples: nine ops in ten are right, the others raise, and none is silently wrong."""

import pytest

from njt import JaggedTensor

pytest.importorskip("expecttest")


def test_op_db():
    from tests.support.op_db import OPS, judge

    verdicts = {name: judge(op, JaggedTensor) for name, op in OPS.items()}
    verdicts = {name: each for name, each in verdicts.items() if any(each)}
    assert {name: each.wrong for name, each in verdicts.items() if each.wrong} == {}
    errors = {name: each.raised[0] for name, each in verdicts.items() if each.raised}
    assert len(verdicts) > 350
    assert len(errors) <= len(verdicts) / 10, errors
    unclear = {
        name: error for name, error in errors.items() if not isinstance(error, RuntimeError | IndexError)
    }
    assert unclear == {}
