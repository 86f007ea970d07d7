"""The private torch APIs that the primitives use."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

_Function = TypeVar("_Function", bound=Callable[..., Any])


def version(tensor: Tensor) -> int:
    """How many times the tensor has been modified in place."""
    return tensor._version


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail unless the one-element `condition` holds, without waiting for the device that holds it."""
    torch.ops.aten._assert_async.msg(condition, message)


def never_compiled(function: _Function) -> _Function:
    """Keep Dynamo from compiling a function by itself, as it would when it skips the caller's frame."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def is_recording() -> bool:
    """Whether `make_fx` is recording a graph, which it may do on real tensors."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def require(condition: bool | torch.SymBool, message: str) -> None:
    """Check a relation between sizes. Where they depend on data, the compiled graph checks it."""
    torch._check_value(condition, lambda: message)


# The kernels behind `scaled_dot_product_attention` on the CPU, which also give and take the logsumexp.
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

# FlashAttention on packed rows. The public `varlen_attn` has no backward pass that takes a given logsumexp.
flash_attention = torch.ops.aten._flash_attention_forward.default
flash_attention_backward = torch.ops.aten._flash_attention_backward.default
