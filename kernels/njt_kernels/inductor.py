"""The private Inductor APIs that the primitives use. Importing this module imports none of them."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from njt_kernels import fingerprint

# `source[index]` where `mask` holds and `fill` elsewhere, which Inductor turns into a masked load.
masked_index = torch.ops.aten._unsafe_masked_index.default


def prepare() -> None:
    """Register with Inductor if it is in use. Fakes call this: they run before it compiles their op."""
    if "torch._inductor.compile_fx" in sys.modules:
        _register()
    # A process's first graph is looked up in the cache before any fake sees the compiler imported.
    if "torch._dynamo" in sys.modules:
        _key_caches_by_source()


def _key_caches_by_source() -> None:
    """A cached graph holds an op's gradient and decomposition, though its key has only the op's name.

    This setting is part of every key, and from torch 2.13 each thread has its own. A change in place would
    go unnoticed.
    """
    config: Any = importlib.import_module("torch._inductor.config")
    ours = {"torch.ops.njt": fingerprint.source_hash(fingerprint.PACKAGE)}
    config.unsafe_marked_cacheable_functions = config.unsafe_marked_cacheable_functions | ours


@functools.cache
def _register() -> None:
    importlib.import_module("njt_kernels.fusion").register()
    for name in ("lengths_to_offsets", "copy_offsets", "select_offsets"):
        _never_reuse_outputs(getattr(torch.ops.njt, name).default)


def decompose(op: Any, decomposition: Callable[..., Any], when: Callable[[Node], bool]) -> None:
    """Have Inductor replace the calls of `op` that `when` accepts, after gradients have been traced."""
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

    def accept(match: Any) -> bool:
        return not match.output_node().kwargs and when(match.output_node())

    def replace(match: Any, *args: Any) -> None:
        # Tracing counts a function's parameters, and would miss those left to their defaults.
        match.replace_by_example(lambda *given: decomposition(*given), args)

    patterns: Any = pass_patterns[1]
    register_graph_pattern(CallFunctionVarArgs(op), extra_check=accept, pass_dict=patterns)(replace)


def _never_reuse_outputs(op: Any) -> None:
    """Inductor writes other results into buffers that it is done with, which would keep their metadata."""
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    fallback = lowering.fallback_handler(op, add_to_fallback_set=False)

    def lower(*args: Any, **kwargs: Any) -> Any:
        result = fallback(*args, **kwargs)
        outputs = result if isinstance(result, list | tuple) else [result]
        V.graph.never_reuse_buffers.update(output.get_name() for output in outputs)
        return result

    lowering.register_lowering(op, type_promotion_kind=None)(lower)
