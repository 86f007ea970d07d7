"""The private torch APIs that the primitives use."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame, guards
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., Any])
_C: Any = torch._C
_AFTER_VIEWS = _C._after_ADInplaceOrView_keyset
_PLAIN = (_C.DispatchKey.CPU, _C.DispatchKey.CUDA)
_VERDICTS: dict[int, bool] = {}
# The keys that a thread adds to every call when nothing traces or transforms it. Inference mode drops one.
_SELECT = _C.DispatchKeySet(_C.DispatchKey.BackendSelect)
_UNWATCHED = {_SELECT.raw_repr(), _SELECT.add(_C.DispatchKey.ADInplaceOrView).raw_repr()}
_INDICES = (torch.int64, torch.int32)
_PARSED = {int, float, bool, str, type(None), torch.device}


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


def applying(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, less the Python wrapper that only torch.func needs, and that doubles its cost."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def _is_plain(keys: Any) -> bool:
    """Whether only a CPU or CUDA kernel lies below autograd. Operations on key sets are slow."""
    bits = keys.raw_repr()
    if bits not in _VERDICTS:
        _VERDICTS[bits] = (keys & _C._after_autograd_keyset & _AFTER_VIEWS).highestPriorityTypeId() in _PLAIN
    return _VERDICTS[bits]


def needs_dispatcher(args: Iterable[Any]) -> bool:
    """Whether an op on these is recorded, traced or profiled, or its kernel cannot take them as they are."""
    if _C._dispatch_tls_local_include_set().raw_repr() not in _UNWATCHED:
        return True
    for each in args:
        kind = type(each)
        if kind is Tensor:
            # Offsets and indices have neither a gradient nor a lazy sign, which spares a look at their keys.
            if each.is_cpu and each.dtype in _INDICES:
                continue
            if not _is_plain(_C._dispatch_keys(each)) or (each.requires_grad and torch.is_grad_enabled()):
                return True
        elif kind not in _PARSED and (kind is not list or needs_dispatcher(each)):
            return True
    return forward_ad._current_level >= 0 or _C._autograd._profiler_enabled()


def empty_on_cpu(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`torch.empty`, at a third of its cost."""
    return guards._empty_strided_cpu(shape, _strides(shape[1:]) if shape else (), dtype)  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=256)
def _strides(row_shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in row_shape[dim:]) for dim in range(len(row_shape) + 1))


def autograd_kernel(
    op: Any, run: Callable[..., Any], backward: Callable[..., Any], save: Callable[..., None]
) -> Callable[..., Any]:
    """What `torch.library.register_autograd` would register, but it calls `run` itself for plain tensors.

    Going through the dispatcher a second time costs as much as a small kernel.
    """
    defaults = tuple(argument.default_value for argument in op._schema.arguments)

    def below(keys: Any, args: tuple[Any, ...]) -> Any:
        with _C._AutoDispatchBelowAutograd():
            return run(*args) if _is_plain(keys) else op.redispatch(keys & _C._after_autograd_keyset, *args)

    def forward(ctx: Any, *args: Any) -> Any:
        result = below(args[-1], args[:-1])
        save(ctx, args[:-1], result)
        return result

    methods = {"forward": forward, "backward": lambda ctx, *gradients: (*backward(ctx, *gradients), None)}
    function = type(
        op._opname,
        (torch.autograd.Function,),
        {name: staticmethod(never_compiled(each)) for name, each in methods.items()},
    )
    apply = applying(function)

    @never_compiled
    def kernel(keys: Any, *args: Any) -> Any:
        if in_transform():
            raise NotImplementedError(
                f"{op} does not support torch.func transforms or forward-mode differentiation"
            )
        if torch.is_grad_enabled() and _C._any_requires_grad(*args):
            return apply(*args, *defaults[len(args) :], keys)
        return below(keys, args)

    return kernel


def in_transform() -> bool:
    """Whether a torch.func transform or forward-mode differentiation is under way."""
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_recording() -> bool:
    """Whether `make_fx` is recording a graph, which it may do on real tensors."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def require(condition: bool | torch.SymBool, message: str) -> None:
    """Check a relation between sizes. Where they depend on data, the compiled graph checks it."""
    if condition is not True:
        torch._check_value(condition, lambda: message)


# The kernels behind `scaled_dot_product_attention` on the CPU, which also give and take the logsumexp.
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

# FlashAttention on packed rows. The public `varlen_attn` has no backward pass that takes a given logsumexp.
flash_attention = torch.ops.aten._flash_attention_forward.default
flash_attention_backward = torch.ops.aten._flash_attention_backward.default
