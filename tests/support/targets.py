"""Compiles the launches of an unmodified launcher for a named GPU, on a machine that need not have one."""

import contextlib
import dataclasses
import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from njt_kernels.backends import backend

# Each GPU, and the bytes of shared memory that one of its programs may use.
_GPUS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "sm_100": (GPUTarget("cuda", 100, 32), 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
}
_PTX_VECTOR = r"\.global\S*\.(?:v4\.[bf]32|v2\.[bf]64|v8\.b32|v4\.b64)"


@dataclasses.dataclass(frozen=True)
class Report:
    """What the compiler made of one launch. Accesses and matrix products count instructions."""

    name: str
    key: str  # equal for launches that share one compilation
    registers: int
    spills: int
    shared_memory: int
    loads_128: int
    stores_128: int
    wgmma: int


@dataclasses.dataclass(frozen=True)
class Target:
    name: str

    @contextlib.contextmanager
    def compiling(self) -> Iterator[list[Report]]:
        """Compile, and do not run, what the Triton backend launches in the block. Outputs hold garbage.

        Fails if nothing was launched, or if a kernel spills or needs more shared memory than there is.
        """
        reports: list[Report] = []
        run = JITFunction.run

        def compile_only(kernel: JITFunction, *args: Any, warmup: bool, **kwargs: Any) -> None:
            reports.append(_report(run(kernel, *args, warmup=True, **kwargs)))

        with (
            backend("triton"),
            mock.patch.object(driver, "_active", _AbsentDriver(self.name)),
            mock.patch.object(JITFunction, "run", compile_only),
        ):
            yield reports
        assert reports, "no Triton kernel was launched"
        for report in reports:
            assert report.spills == 0, f"spills on {self.name}: {report}"
            assert report.shared_memory <= _GPUS[self.name][1], f"too big for {self.name}: {report}"


@dataclasses.dataclass
class _AbsentDriver:
    name: str

    def get_current_target(self) -> GPUTarget:
        return _GPUS[self.name][0]

    def get_current_device(self) -> str:
        """Keys each kernel's cache of compilations."""
        return self.name

    def get_current_stream(self, device: str) -> int:
        return 0


def _report(kernel: Any) -> Report:
    measured = _measure_amd(kernel.asm["amdgcn"]) if "amdgcn" in kernel.asm else _measure_nvidia(kernel.asm)
    return Report(name=kernel.name, key=kernel.hash, shared_memory=kernel.metadata.shared, **measured)


def _measure_amd(assembly: str) -> dict[str, int]:
    return {
        "registers": _number(r"\.vgpr_count:\s+", assembly),
        "spills": _number(r"\.vgpr_spill_count:\s+", assembly),
        "loads_128": len(re.findall(r"(?:global|buffer)_load_dwordx4", assembly)),
        "stores_128": len(re.findall(r"(?:global|buffer)_store_dwordx4", assembly)),
        "wgmma": 0,
    }


def _measure_nvidia(stages: dict[str, Any]) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(stages["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    ptx = stages["ptx"]
    return {
        "registers": _number("REG:", usage),
        "spills": _number("STACK:", usage),
        # cp.async.cg always moves 16 bytes.
        "loads_128": len(re.findall(rf"ld{_PTX_VECTOR}|cp\.async\.cg", ptx)),
        "stores_128": len(re.findall(rf"st{_PTX_VECTOR}", ptx)),
        "wgmma": ptx.count("wgmma.mma_async"),
    }


def _number(label: str, text: str) -> int:
    return int(re.findall(rf"{label}(\d+)", text)[0])
