"""Imports run one way, private torch APIs stay in their modules, and optional libraries load on use."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import njt

ROOT = Path(__file__).parent.parent
SOURCES = {
    ".".join(path.relative_to(base).with_suffix("").parts).removesuffix(".__init__"): path.read_text("utf-8")
    for base, package in ((ROOT, "njt"), (ROOT / "kernels", "njt_kernels"))
    for path in (base / package).rglob("*.py")
}


def imported_by(module):
    found = set()
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.Import):
            found.update(each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{each.name}" for each in node.names)
            found.update(name if name in SOURCES else node.module for name in names)
    return found & SOURCES.keys()


def test_imports_run_one_way():
    graph = {module: imported_by(module) for module in SOURCES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)
    for module, imports in graph.items():
        if module.startswith("njt_kernels"):
            assert all(each.startswith("njt_kernels") for each in imports), module
        elif not module.startswith("njt.rules") and module not in ("njt", "njt.decoding"):
            assert not any(each.startswith("njt.rules") for each in imports), module


def test_private_torch_apis_stay_in_their_modules():
    private = re.compile(r"\b(torch|aten|Tensor)(\.[a-z]\w*)*\._[A-Za-z]|\._(base|version|schema)\b")
    users = {module for module, source in SOURCES.items() if private.search(source)}
    assert users == {"njt.internals", "njt_kernels.internals", "njt_kernels.inductor"}


def test_importing_and_running_needs_no_optional_library():
    program = """
import sys
sys.modules.update(triton=None, numba=None, pyarrow=None)
import torch, njt
assert not {"torch._dynamo", "torch._inductor", "sympy"} & sys.modules.keys()
x = njt.JaggedTensor([[1.0, 2], [3]], requires_grad=True)
heads = x[:, None, :, None]
(njt.attention(heads, heads, heads).sum() * 0 + x.to_padded().sum()).backward()
print(x.grad.tolist())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout == "[[1.0, 1.0], [1.0]]\n", done.stderr


def test_every_public_name_has_a_docstring():
    owners = [njt, njt.data, njt.interop, njt.distributed]
    public = [getattr(owner, name) for owner in owners for name in owner.__all__]
    for kind in (njt.JaggedTensor, njt.data.TokenBudgetSampler):
        public += [getattr(kind, name) for name in vars(kind) if not name.startswith("_")]
    assert [each for each in public if not each.__doc__] == []
