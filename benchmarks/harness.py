"""Times contenders in turn in one process, checks that they agree, and tabulates the ratios.

A suite is a module of this package with a generator `cases(device)` that yields `Case`s.
"""

import ctypes
import dataclasses
import functools
import importlib
import math
import os
import platform
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Any]
# The seconds that a peer must take for a case to count as large.
LARGE = 200e-6
DISTRIBUTIONS = ("uniform", "lognormal", "giant")


@dataclasses.dataclass
class Case:
    """One job, done by njt and by its peers. Each call returns a tensor, or a sequence of them."""

    work: str
    shape: str
    ours: Call
    # A peer that raises is reported and left out: peers lack some dtypes and devices.
    peers: dict[str, Call] = dataclasses.field(default_factory=dict)
    # The physical limit, such as `copy_limit`. Its result is not compared.
    limit: Call | None = None
    # The speed to reach, as a multiple of the fastest peer's and as a share of the limit's.
    target: float | None = None
    limit_target: float | None = None
    # The largest error, relative to the norm. The default suits the dtype; `math.inf` skips the check.
    tolerance: float | None = None
    # `target` applies only where the fastest peer takes longer than this many seconds.
    target_above: float = 0


@dataclasses.dataclass
class Result:
    """Seconds for each call."""

    work: str
    shape: str
    ours: float
    peers: dict[str, float]
    limit: float | None
    target: float | None
    limit_target: float | None
    failures: dict[str, str]

    @property
    def speedup(self) -> float | None:
        return min(self.peers.values()) / self.ours if self.peers else None

    @property
    def share_of_limit(self) -> float | None:
        return None if self.limit is None else self.limit / self.ours


def lengths(distribution: str, batch: int, longest: int) -> Tensor:
    """int64 lengths on the CPU, one of them `longest`, drawn from torch's generator.

    "lognormal" fills about a fifth of the padded shape. "giant" has one long sequence among short ones.
    """
    if distribution == "uniform":
        drawn = torch.randint(0, longest + 1, (batch,))
    elif distribution == "lognormal":
        drawn = (torch.empty(batch).log_normal_(0, 0.8) * 0.155 * longest).long().clamp(1, longest)
    elif distribution == "giant":
        drawn = torch.randint(0, min(longest, 16) + 1, (batch,))
    else:
        raise ValueError(f"unknown distribution {distribution!r}: choose one of {', '.join(DISTRIBUTIONS)}")
    drawn[batch // 2] = longest
    return drawn


def fifth_real(batch: int, longest: int) -> list[int]:
    """Log-normal lengths that fill a fifth of the padded batch, to within a hundredth."""
    while True:
        drawn = lengths("lognormal", batch, longest).clamp(min=2)
        if abs(drawn.sum() / (batch * longest) - 0.2) < 0.01:
            return drawn.tolist()


def random(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=dtype, device=device)
    return torch.randint(0, 1000, tuple(shape), dtype=dtype, device=device)


def describe(distribution: str, batch: int, longest: int, width: object, dtype: torch.dtype) -> str:
    return f"{batch} x {longest} x {width} {str(dtype).removeprefix('torch.')} {distribution}"


def copy_limit(moved_bytes: int, device: torch.device) -> Call:
    """`Tensor.copy_` whose reads and writes add up to `moved_bytes`."""
    source = torch.randint(0, 2**31 - 1, (max(moved_bytes // 8, 1),), dtype=torch.int32, device=device)
    return functools.partial(torch.empty_like(source).copy_, source)


def with_backward(forward: Callable[..., Tensor], *inputs: Tensor) -> Call:
    """A call of `forward(*inputs)` and its backward pass, which returns the gradients.

    Contenders whose outputs have one shape get the same output gradient.
    """
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]

    @functools.cache
    def output_gradient(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
        generator = torch.Generator(device).manual_seed(0)
        return torch.randn(shape, generator=generator, dtype=dtype, device=device)

    def call() -> tuple[Tensor, ...]:
        output = forward(*leaves)
        return torch.autograd.grad(output, leaves, output_gradient(output.shape, output.dtype, output.device))

    return call


@functools.cache
def fbgemm(device: torch.device) -> Any:
    """`torch.ops.fbgemm`, or None where it is not installed for `device`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            package = importlib.import_module("fbgemm_gpu")
    except (ImportError, OSError):
        return None
    has_kernels = device.type == "cpu" or getattr(package, "__variant__", "cpu") != "cpu"
    return torch.ops.fbgemm if has_kernels else None


def steady_the_heap() -> None:
    """Start glibc at the thresholds that it reaches in a long run: it maps from 32 MB, and trims from 64 MB.

    Otherwise they rise as the cases go by, and a time depends on what ran before it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
        if "MALLOC_TRIM_THRESHOLD_" not in os.environ:
            ctypes.CDLL(None).mallopt(trim_threshold, 2**26)


def measure(case: Case, device: torch.device, seconds: float, kernels_only: bool = False) -> Result:
    """Check the peers against njt, then time all in turn for about `seconds` each."""
    expected, calls, failures = case.ours(), {"njt": case.ours}, {}
    for name, peer in case.peers.items():
        try:
            found = peer()
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:100]}"
            continue
        check_agreement(f"{case.work}, {case.shape}: njt and {name}", expected, found, case.tolerance)
        calls[name] = peer
    if case.limit is not None:
        calls["limit"] = case.limit
    times = time_in_turn(calls, device, seconds, kernels_only)
    ours, limit = times.pop("njt"), times.pop("limit", None)
    target = case.target if min(times.values(), default=0) > case.target_above else None
    return Result(case.work, case.shape, ours, times, limit, target, case.limit_target, failures)


def time_in_turn(
    calls: dict[str, Call], device: torch.device, seconds: float, kernels_only: bool = False, rounds: int = 7
) -> dict[str, float]:
    """Seconds for each call in its best round, since other work on the machine only ever adds time."""
    clock = _kernel_time if kernels_only and device.type == "cuda" else _wall_time
    first = {name: min(_wall_time(call, 1, device) for _ in range(2)) for name, call in calls.items()}
    best = dict.fromkeys(calls, math.inf)
    for turn in range(rounds):
        for name, call in calls.items():
            if turn < 2 or turn * first[name] < 3 * seconds:
                repeats = min(max(int(seconds / rounds / first[name]), 1), 100)
                best[name] = min(best[name], clock(call, repeats, device))
    return best


def _wall_time(call: Call, repeats: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def _kernel_time(call: Call, repeats: int, device: torch.device) -> float:
    """The GPU's time alone: the calls queue up behind a kernel that waits while the host launches them."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(_wall_time(call, repeats, device) * repeats * 3e9))
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def check_agreement(what: str, expected: Any, found: Any, tolerance: float | None) -> None:
    if tolerance == math.inf:
        return
    if not isinstance(expected, Tensor):
        for pair in zip(expected, found, strict=True):
            check_agreement(what, *pair, tolerance)
        return
    if expected.shape != found.shape:
        raise AssertionError(f"{what} give shapes {tuple(expected.shape)} and {tuple(found.shape)}")
    if torch.equal(expected, found.to(expected.dtype)):
        return
    if not expected.is_floating_point():
        raise AssertionError(f"{what} give different integers")
    expected, found, usual = expected.detach(), found.detach(), 2e-2 if expected.itemsize < 4 else 1e-4
    error = float((expected.float() - found.float()).norm() / expected.float().norm())
    if not error <= (usual if tolerance is None else tolerance):
        raise AssertionError(f"{what} differ by {error:.2g} of the result's norm")


def table(results: Sequence[Result]) -> str:
    """Markdown: a row for each case, then the geometric mean and the worst ratio of each kind of work."""
    header = ["Work", "Shape", "njt, µs", "Peers, µs", "Against the fastest", "Share of the limit"]
    works = dict.fromkeys(result.work for result in results)
    groups = {work: [result for result in results if result.work == work] for work in works}
    summary = [[name, *_summary(group)] for name, group in {**groups, "all": results}.items()]
    failures = dict.fromkeys(
        f"- {name} failed on {result.work}: {error}"
        for result in results
        for name, error in result.failures.items()
    )
    parts = [_markdown(header, map(row, results)), _markdown(["Work", "Geometric mean", "Worst"], summary)]
    return "\n\n".join(filter(None, [*parts, "\n".join(failures)]))


def row(result: Result) -> list[str]:
    peers = sorted(result.peers.items(), key=lambda peer: peer[1])
    return [
        result.work,
        result.shape,
        f"{result.ours * 1e6:,.1f}",
        "; ".join(f"{name} {seconds * 1e6:,.1f} ({seconds / result.ours:.2f}x)" for name, seconds in peers),
        _beside_target("{:.2f}x", result.speedup, result.target),
        _beside_target("{:.0%}", result.share_of_limit, result.limit_target),
    ]


def _beside_target(form: str, ratio: float | None, target: float | None) -> str:
    if ratio is None or target is None:
        return "" if ratio is None else form.format(ratio)
    return f"{form.format(ratio)} ({'meets' if ratio >= target else 'misses'} {form.format(target)})"


def _summary(results: Sequence[Result]) -> list[str]:
    ratios = [result.speedup for result in results if result.speedup is not None]
    return [f"{statistics.geometric_mean(ratios):.2f}x", f"{min(ratios):.2f}x"] if ratios else ["", ""]


def _markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])
