"""Torch functions that are not ATen ops: metadata, autograd's entry points, and ways out of torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from njt import internals
from njt.boundary import unwrap
from njt.formatting import describe
from njt.internals import Op
from njt.routing import function_rule, natively, rule
from njt.tensor import JaggedTensor

_PROPERTIES = """
    shape ndim dtype device requires_grad grad grad_fn grad_dtype is_leaf output_nr retains_grad data
    names name is_cpu is_cuda is_meta is_mps is_xpu is_xla is_ipu is_mtia is_maia is_vulkan is_sparse
    is_sparse_csr is_mkldnn is_quantized is_nested itemsize _base _version _grad _grad_fn _backward_hooks
    _post_accumulate_grad_hooks _cdata
"""
_METHODS = """
    size dim ndimension stride storage_offset is_contiguous is_floating_point is_complex is_signed
    is_inference element_size get_device has_names untyped_storage requires_grad_ retain_grad register_hook
    register_post_accumulate_grad_hook detach detach_ __len__ __hash__ __format__ __dir__ _is_view
    _view_func _view_func_unsafe _rev_view_func_unsafe dim_order is_same_size
"""


def _native_functions() -> list[Any]:
    properties = [getattr(Tensor, name) for name in _PROPERTIES.split() if hasattr(Tensor, name)]
    accessors = [getattr(each, kind) for each in properties for kind in ("__get__", "__set__", "__delete__")]
    return [*accessors, *(getattr(Tensor, name) for name in _METHODS.split() if hasattr(Tensor, name))]


function_rule(*_native_functions(), torch.is_floating_point, torch.is_complex, torch.result_type)(natively)


@function_rule(Tensor.layout.__get__)  # type: ignore[attr-defined]
def layout(function: Any, x: JaggedTensor) -> torch.layout:
    """torch.masked has no hook. Reading the layout is its last step before it would count the padding."""
    if (name := internals.counting_by_shape()) is not None:
        raise NotImplementedError(f"torch.masked.{name} with no mask would count the padding: use x.{name}()")
    return torch.strided


@function_rule(Tensor.data.__set__)  # type: ignore[attr-defined]
def set_data(function: Any, x: Tensor, data: Tensor) -> None:
    raise NotImplementedError(
        "a JaggedTensor cannot be assigned to or through .data: use copy_() under no_grad"
    )


@function_rule(Tensor.is_conj, Tensor.is_neg, Tensor.is_shared, Tensor.record_stream)
def of_values(function: Callable[..., Any], x: JaggedTensor, *args: Any) -> Any:
    return function(x._values, *args)


_WITH_HOOKS = {
    each: internals.ignoring_overrides(each)
    for each in (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
}


@function_rule(*_WITH_HOOKS)
def differentiate(function: Any, *args: Any, **kwargs: Any) -> Any:
    """The backward pass may run user code, such as a checkpointed block, which needs __torch_function__."""
    return _WITH_HOOKS[function](*args, **kwargs)


@function_rule(Tensor.numel, torch.numel)
@rule("sym_numel")
def numel(function: Any, x: JaggedTensor) -> Any:
    """Real elements only."""
    layout, rows, columns = x._frame
    if columns is None:
        return x._values.numel()
    pairs = (rows.nearest_lengths().cpu() * columns.nearest_lengths().cpu()).sum().item()
    return pairs * x._values.select(layout.stored_column, 0).shape[1:].numel() if pairs else 0


@function_rule(Tensor.nbytes.__get__)  # type: ignore[attr-defined]
def nbytes(function: Any, x: JaggedTensor) -> int:
    return x._values.nbytes


@function_rule(Tensor.tolist)
def tolist(function: Any, x: JaggedTensor) -> list[Any]:
    layout = x._frame.layout
    if layout.dims[0] == "d":
        return [each.tolist() for each in x.detach().unbind()]
    if layout.dims[0] != "b":
        raise NotImplementedError(
            f"tolist() needs the batch dim before the ragged one, but got {describe(x)}"
        )
    return [each.tolist() for each in x.detach().cpu().unbind()]


@function_rule(
    Tensor.data_ptr,
    Tensor.numpy,
    Tensor.__array__,
    Tensor.__dlpack__,
    Tensor.__dlpack_device__,
    Tensor.storage,
)
def refuse_memory(function: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        f"{function.__name__}() needs the memory of a dense tensor, which a JaggedTensor does not have. "
        "Call it on x.values() or on x.to_padded()."
    )


@rule("sym_size sym_stride sym_storage_offset sym_is_contiguous")
def geometry(op: Op, x: JaggedTensor, *args: Any) -> Any:
    """Compiled graphs ask for these by op."""
    return getattr(x, internals.op_names(op)[0].removeprefix("sym_"))(*args)


@rule("is_same_size")
def is_same_size(op: Op, a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape


@rule("_nested_tensor_from_mask_left_aligned")
def never_nested(op: Op, *args: Any) -> bool:
    """nn.TransformerEncoder asks this before it looks for subclasses. A no keeps it off torch.nested."""
    return False


@rule("item _local_scalar_dense is_nonzero")
def scalar(op: Op, x: JaggedTensor) -> Any:
    return op(unwrap(x))
