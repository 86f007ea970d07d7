import math

import pytest
import torch

from benchmarks import harness, targets

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "peer", [torch.ones(3), torch.full((2,), 1.01), torch.full((2,), math.nan)], ids=["shape", "value", "nan"]
)
def test_contenders_that_disagree_are_not_timed(peer):
    case = harness.Case("work", "shape", lambda: torch.ones(2), {"peer": lambda: peer})
    with pytest.raises(AssertionError, match="work, shape: njt and peer"):
        harness.measure(case, CPU, 1e-4)


def test_a_peer_that_raises_is_reported_and_left_out():
    peers = {"good": lambda: torch.ones(2), "bad": lambda: 1 / 0}
    result = harness.measure(harness.Case("work", "shape", lambda: torch.ones(2), peers), CPU, 1e-4)
    assert list(result.peers) == ["good"]
    assert "bad failed on work: ZeroDivisionError" in harness.table([result])


def test_ratios_are_against_the_fastest_peer_and_beside_their_targets():
    results = [
        harness.Result("pad", "small", 2e-6, {"slow": 9e-6, "fast": 2e-6}, 1e-6, 2, 0.4, {}),
        harness.Result("pad", "large", 1e-6, {"fast": 4e-6}, None, None, None, {}),
    ]
    table = harness.table(results)
    assert "| fast 2.0 (1.00x); slow 9.0 (4.50x) | 1.00x (misses 2.00x) | 50% (meets 40%) |" in table
    assert "| pad | 2.00x | 1.00x |" in table


@pytest.mark.parametrize("distribution", harness.DISTRIBUTIONS)
def test_lengths_reach_the_longest(distribution):
    assert harness.lengths(distribution, 50, 100).max() == 100


def test_the_summary_takes_the_named_work_and_lists_large_cases_that_are_slow():
    def result(work, ours, peer):
        return harness.Result(work, "shape", ours, {"peer": peer}, None, None, None, {})

    results = {
        "padding": [result("pad", 1e-3, 8e-3)],
        "copy": [result("select", 2e-6, 1e-6)],
        "reduce": [result("sum", 4e-3, 1e-3), result("amax", 1, 1e-3)],
        "softmax": [],
        "fbgemm": [result("jagged_slice", 1, 1e-3)],
    }
    summary = targets.summary(results)
    assert "The mean of 3 cases is 1.00x" in summary
    assert summary.endswith("1 are below the target of 0.9x.\n- sum, shape: 0.25x")
