"""The CPU targets that span the cases of several suites."""

import re
import statistics
from collections.abc import Mapping, Sequence

from benchmarks.harness import LARGE, Result

# By suite, the kinds of work that count.
_OPS = {"padding": "", "copy": "", "reduce": "sum", "softmax": "", "fbgemm": "permute|reorder"}


def summary(results: Mapping[str, Sequence[Result]]) -> str:
    """Empty unless all those suites ran."""
    if not _OPS.keys() <= results.keys():
        return ""
    cases = [each for suite, works in _OPS.items() for each in results[suite] if re.match(works, each.work)]
    ratios = [(each, each.speedup) for each in cases if each.speedup is not None]
    large = [(each, ratio) for each, ratio in ratios if ratio * each.ours > LARGE]
    if not large:
        return ""
    slow = [f"- {each.work}, {each.shape}: {ratio:.2f}x" for each, ratio in large if ratio < 0.9]
    mean, of_large = (statistics.geometric_mean(ratio for _, ratio in group) for group in (ratios, large))
    lines = [
        "## Pad, unpad, add, select, permute, reorder, sum and softmax\n",
        f"The mean of {len(ratios)} cases is {mean:.2f}x, and the target 2.5x.",
        f"The {len(large)} where the peer takes over {LARGE * 1e6:.0f} µs have a mean of {of_large:.2f}x.",
        f"Of those, {len(slow)} are below the target of 0.9x.",
    ]
    return "\n".join(lines + slow)
