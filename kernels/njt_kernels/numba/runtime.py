"""Runs Numba loops on torch's own threads.

    @loop
    def _double(begin, end, values, out):
        for row in range(begin, end):
            out[row] = 2 * values[row]

    _double(rows, values.nbytes + out.nbytes, array(values), array(out))

Numba's `parallel=True` kills forked workers, and a second pool of threads competes with torch's, which spin
between ops. So the compiled loop is handed to the OpenMP runtime that torch has loaded.
"""

import concurrent.futures
import ctypes
import functools
import inspect
import itertools
import mmap
import os
import sys
import types
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from njt_kernels import internals

SERIAL_COST = 1 << 20
PIECES_PER_THREAD = 4
HUGE_PAGE = 1 << 21

_OPTIONS = {"nogil": True, "error_model": "numpy"}
_BYTES, _INT32, _INT64 = ir.IntType(8).as_pointer(), ir.IntType(32), ir.IntType(64)
_WORKER = ir.FunctionType(ir.VoidType(), [_BYTES])
_GOMP_PARALLEL = ir.FunctionType(ir.VoidType(), [_WORKER.as_pointer(), _BYTES, _INT32, _INT32])
_INDEX_DTYPES = (torch.int64, torch.int32)
_forked = False


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """`numba.njit` that releases the GIL, and caches its code on disk where it may write."""
    # The cache watches only the function's own file, though its machine code includes what it calls.
    sources = b"".join(map(_source, sorted(_modules_used(function.__globals__, set()))))
    function.__qualname__ += f"_{zlib.crc32(sources):x}"
    try:
        return numba.njit(function, cache=True, **_OPTIONS, **options)
    except RuntimeError:
        return numba.njit(function, **_OPTIONS, **options)


def loop(body: Callable[..., None] | None = None, **options: Any) -> Any:
    """Turn `body(begin, end, *args)` into `run(count, cost, *args)`, which covers `range(count)` in pieces.

    `cost` is about the bytes that the whole job moves; a small job runs on the calling thread. Pieces hold
    equally many items and vary with the thread count, so items should cost alike and results must not depend
    on the cuts. `@loop(fastmath=...)` passes options to Numba.
    """
    if body is None:
        return functools.partial(loop, **options)
    drive = _driver(body, options)

    def run(count: int, cost: int, *args: Any) -> None:
        threads = 1 if cost < SERIAL_COST or count < 2 else threads_for(cost)
        if threads == 1:
            failed = count > 0 and drive(0, 1, 0, count, count, args)
        elif openmp := _openmp():
            failed = drive(openmp, threads, 0, count, -(-count // (threads * PIECES_PER_THREAD)), args)
        else:
            pieces = itertools.pairwise(count * part // threads for part in range(threads + 1))
            failed = any(list(_pool(threads).map(lambda piece: drive(0, 1, *piece, count, args), pieces)))
        if failed:
            raise RuntimeError(f"the Numba loop {body.__name__} raised, or ran out of memory")

    return run


def threads_for(cost: int) -> int:
    """How many threads share a job of this cost."""
    return 1 if cost < SERIAL_COST or _forked else torch.get_num_threads()


def array(tensor: Tensor) -> np.ndarray:
    """The tensor's memory as an array."""
    return (tensor.detach() if tensor.requires_grad else tensor).numpy()


def are_indices(*tensors: Tensor) -> bool:
    """Whether all are contiguous int32 or int64 on the CPU, and not empty."""
    for each in tensors:
        if not (each.dtype in _INDEX_DTYPES and each.is_cpu and each.is_contiguous() and each.numel()):
            return False
    return True


def integers(tensor: Tensor) -> np.ndarray:
    """The entries as contiguous int64, so that one compiled loop serves every dtype. Not to be modified."""
    return np.ascontiguousarray(tensor.numpy(), np.int64)


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A fresh CPU tensor. Page faults bound the first pass over a large one, so it asks for huge pages."""
    tensor = internals.empty_on_cpu(tuple(shape), dtype)
    if tensor.nbytes >= 2 * HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        _libc().madvise(start, size, mmap.MADV_HUGEPAGE)
    return tensor


def converted(result: Tensor, dtype: torch.dtype) -> Tensor:
    """`result.to(dtype)`, which is slow to find that it has nothing to do."""
    return result if result.dtype is dtype else result.to(dtype)


def _modules_used(scope: dict[str, Any], found: set[str]) -> set[str]:
    """Add to `found` the modules of this package that `scope` imports from, directly or not."""
    for value in scope.values():
        name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
        if isinstance(name, str) and name.startswith(f"{__package__}.") and name not in found:
            found.add(name)
            _modules_used(vars(sys.modules[name]), found)
    return found


@functools.cache
def _source(module: str) -> bytes:
    return Path(inspect.getfile(sys.modules[module])).read_bytes()


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@functools.cache
def _openmp() -> int:
    """The address of `GOMP_parallel` in torch's OpenMP runtime, or 0 on a platform without it."""
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        return ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0


@functools.lru_cache(maxsize=1)
def _pool(threads: int) -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(threads, thread_name_prefix="njt")


def _after_fork() -> None:
    """A child inherits the pool's bookkeeping but not its threads, and would wait for them for ever."""
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _driver(body: Callable[..., None], options: dict[str, Any]) -> Any:
    """The compiled entry to `body`, filed in Numba's cache under the name and source file of `body`."""

    def drive(openmp: int, threads: int, begin: int, end: int, piece: int, args: tuple[Any, ...]) -> bool:
        return spread(openmp, threads, begin, end, piece, args)  # type: ignore[name-defined]  # noqa: F821

    source = body.__code__
    code = drive.__code__.replace(co_filename=source.co_filename, co_firstlineno=source.co_firstlineno)
    scope = {**body.__globals__, "spread": _spread(numba.njit(body, **_OPTIONS, **options))}
    entry = types.FunctionType(code, scope)
    entry.__qualname__ = body.__name__
    return jit(entry)


def _spread(body: Any) -> Any:
    """An intrinsic that runs `body` over a range on a team of threads, and returns whether it raised."""

    def typed(typing: Any, openmp: Any, threads: Any, begin: Any, end: Any, piece: Any, args: Any) -> Any:
        inputs = (numba.int64, numba.int64, *args)
        body.compile(inputs)
        compiled = body.overloads[inputs]

        def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
            address, team, *fields = values
            context.add_linking_libs([compiled.library])
            job = cgutils.make_anonymous_struct(builder, [*fields, cgutils.false_byte])
            shared = cgutils.alloca_once_value(builder, job)
            worker, opaque = (
                _emit_worker(context, builder.module, compiled, job.type),
                builder.bitcast(shared, _BYTES),
            )
            with builder.if_else(builder.icmp_signed(">", team, _INT64(1))) as (parallel, serial):
                with parallel:
                    launch = builder.inttoptr(address, _GOMP_PARALLEL.as_pointer())
                    builder.call(launch, [worker, opaque, builder.trunc(team, _INT32), _INT32(0)])
                with serial:
                    builder.call(worker, [opaque])
            return cgutils.as_bool_bit(builder, builder.load(cgutils.gep_inbounds(builder, shared, 0, 4)))

        return numba.boolean(*[numba.int64] * 5, args), emit

    return intrinsic(typed)


def _emit_worker(context: Any, module: Any, compiled: Any, job_type: Any) -> Any:
    """What each thread runs: claim pieces of the job `(next, end, piece, args, failed)` while any last."""
    worker = ir.Function(module, _WORKER, module.get_unique_name("njt_worker"))
    worker.linkage = "internal"
    builder = ir.IRBuilder(worker.append_basic_block())
    claim, work, done = (worker.append_basic_block() for _ in range(3))
    job = builder.bitcast(worker.args[0], job_type.as_pointer())
    following, *fields, failed = (cgutils.gep_inbounds(builder, job, 0, field) for field in range(5))
    end, piece, args = map(builder.load, fields)
    builder.branch(claim)

    builder.position_at_end(claim)
    first = builder.atomic_rmw("add", following, piece, "monotonic")
    builder.cbranch(builder.icmp_signed("<", first, end), work, done)

    builder.position_at_end(work)
    last = builder.add(first, piece)
    last = builder.select(builder.icmp_signed("<", last, end), last, end)
    inputs = [first, last, *cgutils.unpack_tuple(builder, args)]
    status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, inputs)
    with builder.if_then(status.is_error, likely=False):
        builder.store(cgutils.true_byte, failed)
    builder.branch(claim)

    builder.position_at_end(done)
    builder.ret_void()
    return worker
