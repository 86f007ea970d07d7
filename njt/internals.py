"""Every private torch API that the tensor uses. Each has a test that fails when torch changes it."""

import collections
import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor, mb_unwrap_functional_tensor

from njt_kernels.internals import applying, in_transform, never_compiled  # noqa: F401

_C: Any = torch._C
_Key = _C.DispatchKey
_Subclass = TypeVar("_Subclass", bound=Tensor)

Op = torch._ops.OpOverload
without_torch_function = _C.DisableTorchFunctionSubclass
any_requires_grad = _C._any_requires_grad
any_autocast = _C._is_any_autocast_enabled
check = torch._check
softmax_backward = torch._softmax_backward_data

_BEFORE_2_13 = torch.__version__ < "2.13"
# torch 2.11 hands __tensor_unflatten__ the wrong outer strides at run time.
RUNTIME_STRIDES_ARE_WRONG = _BEFORE_2_13
# The attribute that makes dims dynamic from the first compilation on, and that no guard reads.
DYNAMIC_DIMS = "_dynamo_weak_dynamic_indices" if _BEFORE_2_13 else "_dynamo_propagated_dynamic_indices"


def make_wrapper(cls: type[_Subclass], values: Tensor, size: Any, stride: Any) -> _Subclass:
    """A tensor with no data, that counts in-place changes together with `values`."""
    inference = values.is_inference()
    if inference != torch.is_inference_mode_enabled():
        with torch.inference_mode(inference):
            return make_wrapper(cls, values, size, stride)
    shell = Tensor._make_wrapper_subclass(cls, size, stride, dtype=values.dtype, device=values.device)
    if inference or type(values) is not Tensor:
        return shell
    # Assigning to .data takes over everything but the version counter.
    wrapper = Tensor._make_subclass(cls, values)
    with without_torch_function(), _C._DisableTorchDispatch():
        wrapper.data = shell
    return wrapper


def version(tensor: Tensor) -> int | None:
    """How many times the tensor was modified in place. Inference tensors do not count."""
    return None if tensor.is_inference() else tensor._version


def version_counter(tensor: Tensor) -> Tensor:
    """A tensor that counts changes together with this one, and does not keep its memory alive."""
    counter = tensor.detach()
    if type(counter) is Tensor:
        counter.data = counter.new_empty(0)
    return counter


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def same_traced_tensor(a: Tensor, b: Tensor) -> bool:
    """Whether two stand-ins are one tensor. Functionalization wraps a shared input once for each use."""
    return mb_unwrap_functional_tensor(a) is mb_unwrap_functional_tensor(b)


def is_functional(tensor: Tensor) -> bool:
    """Whether a stand-in is AOTAutograd's, which traces a whole graph after Dynamo has found it."""
    return isinstance(tensor, FunctionalTensor)


def tracing_scope(tensor: Tensor) -> dict[str, Any]:
    """A namespace that lasts as long as the compilation that `tensor` is an input of."""
    return getattr(tensor, "fake_mode", types.SimpleNamespace()).__dict__


def in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def counting_by_shape() -> str | None:
    """The name of the torch.masked function that is running, if it is about to count elements by shape."""
    frame: Any = sys._getframe(1)
    for _ in range(4):
        if frame.f_globals.get("__name__") == "torch.masked._ops" and frame.f_locals.get("mask", 0) is None:
            return {"mean": "mean", "_std_var": "var"}.get(frame.f_code.co_name)
        frame = frame.f_back or frame
    return None


def schema(op: Op) -> Any:
    return op._schema


def op_names(op: Op) -> tuple[str, str]:
    """("sum", "dim_IntList") for aten.sum.dim_IntList. Ops outside aten keep their namespace."""
    return op._schema.name.removeprefix("aten::"), op._overloadname


def decompose(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Run torch's own definition of a composite op."""
    return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


_VIEW_KEY = _C.DispatchKeySet(_Key.ADInplaceOrView)
_AUTOGRAD_KEYS = (
    _VIEW_KEY
    | _C.DispatchKeySet(_Key.AutogradFunctionality)
    | _C.DispatchKeySet(_Key.AutogradOther)
    | _C.DispatchKeySet(_Key.AutogradNestedTensor)
)
_EXPORT_KEY = _C.DispatchKeySet(_Key.PreDispatch)


class AboveAutograd:
    """Runs a torch function so that each ATen op in it reaches `handler` first: whole, and unrecorded.

    Ops that involve `subclass` go to `handler(op, args, kwargs)`, which runs with autograd as the caller
    had it. So does every other op, such as one that transposes a weight.
    """

    __slots__ = ("excluded", "handler", "included", "subclass")

    def __init__(self, subclass: type, handler: Callable[..., Any]) -> None:
        self.subclass, self.handler = subclass, handler
        self.included = _C._dispatch_tls_local_include_set()
        # torch.export has recorded an op by the time that it gets here.
        self.excluded = _C._dispatch_tls_local_exclude_set() | _EXPORT_KEY

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        with without_torch_function(), _C._ExcludeDispatchKeyGuard(_AUTOGRAD_KEYS):
            _C._push_on_torch_dispatch_stack(self)
            try:
                return function(*args, **kwargs)
            finally:
                _C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _C._ForceDispatchKeyGuard(self.included, self.excluded):
            if self.subclass not in types:
                return op(*args, **(kwargs or {}))
            with _C._EnableTorchFunction():
                return self.handler(op, args, kwargs or {})


def counting_versions() -> Any:
    """Inside __torch_dispatch__, makes views share, and in-place ops raise, their version counters."""
    return _C._SetExcludeDispatchKeyGuard(_Key.ADInplaceOrView, False)


def ignoring_overrides(function: Any) -> Callable[..., Any]:
    """A Python torch function that skips its own __torch_function__ check, but not those of its callees."""
    names = {**function.__globals__}
    names.update({f"has_torch_function{kind}": lambda *_: False for kind in ("", "_unary", "_variadic")})
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def dynamo_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


@functools.cache
def teach_dynamo(
    subclass: type[Any], note_input: Callable[[Tensor], None], is_selection: Callable[[Tensor], bool]
) -> None:
    """Amend what Dynamo does with a subclass, for this one alone.

    It takes `numel()` from a static shape, which counts the padding. It takes a property for a constant. It
    binds an input's outer sizes before the inner ones, and cannot bind a product such as B*T.
    """
    from torch._dynamo import output_graph, source
    from torch._dynamo.variables import tensor

    variable: Any = tensor.TensorVariable
    tracer: Any = output_graph.SubgraphTracer
    valid_size, bind_sizes = variable.valid_size, tracer._lift_basic_symbols

    def is_ours(self: Any) -> bool:
        return type(self.proxy.node.meta.get("example_value")) is subclass

    def max_length(self: Any, translator: Any) -> Any:
        return self.call_method(translator, "_max_length", [], {}) if is_ours(self) else None

    def bind_inner_sizes_first(self: Any, value: Any, origin: Any) -> None:
        if type(value) is subclass:
            if origin is not None and self.parent is None:
                note_input(value._values)
            bind_sizes(self, value._extent, origin and source.AttrSource(origin, "_extent"))
        bind_sizes(self, value, origin)

    variable.valid_size = lambda self: not is_ours(self) and valid_size(self)
    variable.method_attr_max_length = max_length
    tracer._lift_basic_symbols = bind_inner_sizes_first
    _keep_graphs_whole_under_ddp(subclass)
    _skip_graphs_that_change_views(subclass, is_selection)


def _skip_graphs_that_change_views(subclass: type[Any], is_selection: Callable[[Tensor], bool]) -> None:
    """AOTAutograd takes a subclass's memory to be its own, so a change would not reach its other views.

    Such a frame runs eagerly. So does one that changes a selection, whose source must see the change.
    """
    from torch._dynamo import exc, output_graph

    graph_class: Any = output_graph.OutputGraph
    compile_graph = graph_class.call_user_compiler

    def values_of(x: Any) -> Any:
        return x._values if type(x) is subclass else x

    def compile_or_skip(self: Any, module: Any, real_inputs: list[Any], *args: Any) -> Any:
        inputs = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
        ours = [x._values.untyped_storage() for x in inputs if type(x) is subclass]
        strided = [
            (x, real)
            for x, real in zip(map(values_of, inputs), map(values_of, real_inputs), strict=False)
            if ours and type(x) is FakeTensor and x.layout == torch.strided
        ]
        readers = collections.Counter(x.untyped_storage() for x, _ in strided)
        for x, real in strided:
            is_shared = x.untyped_storage() in ours and readers[x.untyped_storage()] > 1
            if version(x) and (is_shared or is_selection(real)):
                raise exc.SkipFrame("it changes in place a view or a selection of a JaggedTensor")
        return compile_graph(self, module, real_inputs, *args)

    graph_class.call_user_compiler = compile_or_skip


def _keep_graphs_whole_under_ddp(subclass: type[Any]) -> None:
    """Dynamo cuts a graph at DDP's buckets, and crashes on pieces that pass a subclass with symbolic sizes.

    It cuts once it has counted a bucket's worth of parameters. In graphs that hold this subclass, count none.
    """
    from torch._dynamo.backends.distributed import DDPOptimizer

    optimizer: Any = DDPOptimizer
    count = optimizer.add_param_args
    is_ours: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def count_unless_ours(self: Any, bucket: Any, node: Any) -> None:
        graph = node.graph
        if graph not in is_ours:
            is_ours[graph] = any(type(each.meta.get("example_value")) is subclass for each in graph.nodes)
        if not is_ours[graph]:
            count(self, bucket, node)

    optimizer.add_param_args = count_unless_ours


def supply_unused_gradient(output: Tensor, zeros: Callable[[], Tensor]) -> None:
    """If `output` of a compiled function gets no gradient, give it `zeros()`.

    Autograd would make dense zeros of the padded size, which the compiled backward pass rejects.
    """
    node: Any = output.grad_fn
    if node is None or not type(node).__name__.startswith("CompiledFunction"):
        return
    if "_njt_zeros" not in node.__dict__:
        node._njt_zeros = {}
        node.set_materialize_grads(False)
        for name in ("apply", "apply_boxed"):
            if hasattr(type(node), name):
                setattr(node, name, _with_zeros(weakref.ref(node), getattr(type(node), name)))
    node._njt_zeros[output.output_nr] = zeros


def _with_zeros(node_reference: Callable[[], Any], apply: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        node = node_reference()
        boxed = len(arguments) == 1 and isinstance(arguments[0], list)
        gradients = arguments[0] if boxed else list(arguments)
        for i, expected in enumerate(node._input_metadata):
            if gradients[i] is None and i in node._njt_zeros:
                gradients[i] = node._njt_zeros[i]()
            elif gradients[i] is None:
                gradients[i] = torch.zeros(expected.shape, dtype=expected.dtype, device=expected.device)
        return apply(node, gradients) if boxed else apply(node, *gradients)

    return run
