"""The interpreter and the target compiler catch faults planted for them."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

from triton.runtime.errors import InterpreterError  # noqa: E402

from tests.support.interpreter import interpreting  # noqa: E402


@triton.jit
def _copy(source, out, loaded, stored, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(source + at, at < loaded), at < stored)


@triton.jit
def _load_nothing(out):
    tl.store(out, tl.load(out, tl.program_id(0) < 0, 0))


@triton.jit
def _arithmetic(x, y, out, steps):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    a, b = tl.load(x + at), tl.load(y + at)
    total = tl.zeros((16, 16), tl.float32)
    for _ in range(steps):
        total += tl.dot(a, b)
    tl.store(out + at, a + b)
    tl.store(out + 256 + at, tl.where(a < b, a, b))
    tl.store(out + 512 + at, total)


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b)


@triton.jit
def _folds(source, out):
    at = tl.arange(0, 8)
    x = tl.load(source + at)
    tl.store(out + at, tl.associative_scan(x, 0, _larger))
    tl.store(out + 8, tl.reduce(x, 0, _larger))
    tl.store(out + 9, (x == x).to(tl.float32).sum(0))


@triton.jit
def _transpose(source, out, SIDE: tl.constexpr):
    at = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    x = tl.load(source + at)
    tl.store(out + at, x + tl.trans(x))


@pytest.mark.parametrize(("loaded", "stored", "fault"), [(6, 5, "load"), (5, 6, "store")])
def test_an_access_past_the_end_raises(loaded, stored, fault):
    source, out = torch.zeros(8)[:5], torch.zeros(8)[:5]
    with interpreting(), pytest.raises(InterpreterError, match=f"out-of-bounds {fault}"):
        _copy[(1,)](source, out, loaded, stored, 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_masked_lanes_are_poisoned(dtype):
    source, out = torch.zeros(2, 8, dtype=dtype)
    with interpreting():
        _copy[(1,)](source, out, 5, 8, 8)
    assert (out != 0).tolist() == [False] * 5 + [True] * 3


def test_a_masked_scalar_takes_the_zero_it_names():
    out = torch.ones(1)
    with interpreting():
        _load_nothing[(1,)](out)
    assert out.item() == 0


def test_an_empty_grid_raises():
    with interpreting(), pytest.raises(ValueError, match="empty grid"):
        _copy[(0,)](torch.zeros(8), torch.zeros(8), 8, 8, 8)


def test_bfloat16_arithmetic_and_run_time_loops():
    x, y = torch.randn(2, 16, 16).bfloat16()
    out = x.new_empty(3, 16, 16)
    with interpreting():
        _arithmetic[(1,)](x, y, out, 2)
    torch.testing.assert_close(out, torch.stack([x + y, x.minimum(y), 2 * (x @ y)]))


def test_custom_folds_skip_nan_as_a_gpu_does():
    source, out = torch.tensor([1, 3, torch.nan, 2, 5, 4, 0, 1]), torch.empty(10)
    with interpreting():
        _folds[(1,)](source, out)
    assert out.tolist() == [1, 3, 3, 3, 5, 5, 5, 5, 5, 7]


def test_interpreting_leaves_the_language_as_it_was():
    owners = [tl, tl.core, tl.math, tl.tensor, tl.dtype, triton.JITFunction]
    before = [dict(vars(owner)) for owner in owners]
    with interpreting():
        _folds[(1,)](torch.zeros(8), torch.zeros(10))
    for owner, names in zip(owners, before, strict=True):
        assert [name for name, value in names.items() if vars(owner)[name] is not value] == []
        assert [name for name in vars(owner) if name not in names] == []


def test_a_kernel_compiles_after_it_was_interpreted(target, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with interpreting():
        _folds[(1,)](torch.zeros(8), torch.zeros(10))
    with target.compiling() as reports:
        _folds[(1,)](torch.zeros(8), torch.zeros(10))
    assert [report.name for report in reports] == ["_folds"]


def test_reports_tell_wide_accesses_from_narrow_ones(target):
    source, out = torch.zeros(2, 2048)
    with target.compiling() as reports:
        _copy[(1,)](source, out, 2048, 2048, 2048)
        _copy[(1,)](source, out, 2047, 2047, 2048)
    wide, narrow = reports
    assert wide.loads_128 and wide.stores_128
    assert not narrow.loads_128 and not narrow.stores_128


@pytest.mark.parametrize("target", ["sm_90"], indirect=True)
def test_a_kernel_that_spills_fails(target):
    source, out = torch.zeros(2, 64, 64)
    with pytest.raises(AssertionError, match="spills on sm_90"), target.compiling():
        _transpose[(1,)](source, out, 64, num_warps=1, maxnreg=32)
