import concurrent.futures
import functools
import multiprocessing
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.movement import run_python

runtime = pytest.importorskip("njt_kernels.numba.runtime")
LARGE = 1 << 30


@runtime.loop
def _mark(begin, end, visits, firsts):
    for item in range(begin, end):
        visits[item] += 1
        firsts[item] = begin


@runtime.loop
def _refuse(begin, end, bad):
    if begin <= bad < end:
        raise ValueError


def pieces(count: int, cost: int) -> int:
    """How many pieces a loop ran in, once it has visited each item once."""
    visits, firsts = np.zeros((2, count), np.int64)
    _mark(count, cost, visits, firsts)
    assert (visits == 1).all()
    return len(set(firsts))


@pytest.fixture(autouse=True)
def _two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=["openmp", "python_threads"])
def team(request, monkeypatch):
    if request.param == "python_threads":
        monkeypatch.setattr(runtime, "_openmp", lambda: 0)


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms use Python's threads")
def test_torch_s_openmp_runtime_is_found():
    assert runtime._openmp()


@pytest.mark.parametrize("count", [0, 1, 2, 7, 1001])
def test_only_large_jobs_are_split(team, count):
    assert pieces(count, 0) == min(count, 1)
    assert pieces(count, LARGE) >= min(count, 2)


def test_loops_follow_torch_s_thread_count():
    torch.set_num_threads(1)
    assert pieces(1000, LARGE) == 1
    assert torch.get_num_threads() == 1


def test_an_error_in_any_piece_is_raised(team):
    _refuse(100, LARGE, -1)
    with pytest.raises(RuntimeError, match="_refuse raised"):
        _refuse(100, LARGE, 99)


def test_python_threads_may_run_loops_at_once(team):
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert all(pool.map(pieces, [1000] * 12, [LARGE] * 12))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_loops_alone(team):
    assert pieces(1000, LARGE) > 1
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(10 + pieces(1000, LARGE)), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 11


def test_a_second_process_compiles_nothing():
    call = "torch.ops.njt.pad(torch.ones(3), torch.tensor([0, 3]), 4)"
    code = (
        "import torch, njt_kernels.ops.padding, numba.core.event\n"
        f"with numba.core.event.install_recorder('numba:compile') as events: {call}\n"
        "print(len(events.buffer))"
    )
    from njt_kernels.ops.padding import pad

    pad(torch.ones(3), torch.tensor([0, 3]), 4)
    process = run_python(code)
    assert process.stdout == "0\n", process.stderr


def test_the_cache_depends_on_the_modules_that_a_loop_calls():
    from njt_kernels.numba import padding

    used = runtime._modules_used(vars(padding), set())
    assert {f"njt_kernels.numba.{name}" for name in ("runtime", "memory", "simd")} <= used


def test_a_large_output_is_an_ordinary_tensor():
    tensor = runtime.empty((runtime.HUGE_PAGE + 1,), torch.float32).fill_(2)
    assert tensor.resize_(tensor.numel() + 1)[:-1].eq(2).all()


@pytest.fixture
def compile_for(monkeypatch):
    """Make child processes compile AVX2 as LLVM does for this CPU, whose unrolling differs from others'."""
    if not torch.cpu.get_capabilities().get("avx2"):
        pytest.skip("needs AVX2")
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "+avx2,+fma,-sse4a")
    return functools.partial(monkeypatch.setenv, "NUMBA_CPU_NAME")


def test_an_address_with_a_term_of_zero_is_not_taken_for_null(compile_for):
    compile_for("znver3")
    process = run_python("""
import numba, numpy as np
from njt_kernels.numba.routines import routine
from njt_kernels.numba.simd import hide_outside, load, store

@routine
def hide(tile, count, keys, diagonal):
    for lane in range(0, count, 8):
        for key in range(keys):
            cell, centre = tile + key * 64 + lane, diagonal + key - lane
            store(cell, hide_outside(load(cell), centre, centre + 1))

tile = np.zeros((2, 64), np.float32)
numba.njit(lambda *args: hide(*args))(tile.ctypes.data // 4, 16, 1, 0)
print(np.isinf(tile).sum(1))
""")
    assert process.stdout == "[15  0]\n", process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["haswell", "znver3"])
def test_the_loops_in_vectors_of_avx2(compile_for, cpu):
    compile_for(cpu)
    files = [
        f"tests/kernels/test_{name}.py" for name in ("attention", "linear", "pairs", "reduce", "softmax")
    ]
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-k", "not (reference or interpreter)", *files]
    process = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert process.returncode == 0, process.stdout[-3000:]
