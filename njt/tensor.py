"""The JaggedTensor class. Its methods are ops, so that compilers and exporters can follow them."""

import functools
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from njt import aliases, formatting, internals, packing, routing
from njt.aliases import Aliases
from njt.fingerprint import SOURCE_HASH
from njt.internals import never_compiled
from njt.layout import layout as spelled
from njt.sizes import holds
from njt.structure import Frame, Ragged

Side = Literal["left", "right"]
_ops = torch.ops.njt
# The bodies of the ops that njt.construction defines.
CONSTRUCTORS: dict[str, Any] = {}


def _inner(dim: str, part: str) -> Any:
    """One tensor of the frame as an attribute, which is how torch reads and replaces inner tensors."""

    def get(x: "JaggedTensor") -> Tensor:
        return getattr(getattr(x._frame, dim), part)

    def replace(x: "JaggedTensor", tensor: Tensor) -> None:
        ragged = getattr(x._frame, dim)
        parts = {"offsets": ragged.offsets, "extent": ragged.extent, part: tensor}
        changed: dict[str, Any] = {dim: Ragged(**parts)}
        x._frame = x._frame._replace(**changed)

    return property(never_compiled(get), replace)


class JaggedTensor(Tensor):
    """A right-padded batch whose padding does not exist.

    Its shape is a plain `(B, T, ...)`, and its storage is `values (N, ...)` and `offsets (B + 1,)`.

    Args:
        sequences: Tensors, arrays or lists that differ only in their first dim. Gradients flow back to them.
        max_length: T, if it is to be more than the longest length.
    """

    _values: Tensor  # type: ignore[assignment]
    _frame: Frame
    _stride: Any  # The strides, where they do not follow from those of the values.
    _aliases: Aliases | None = None
    _offsets, _extent = _inner("rows", "offsets"), _inner("rows", "extent")
    _column_offsets, _column_extent = _inner("columns", "offsets"), _inner("columns", "extent")
    # With the values first, torch 2.16 would compare their shape with the outer one, and guard on B*T != N.
    _INNER: ClassVar = ("_extent", "_values", "_offsets", "_column_offsets", "_column_extent")

    @never_compiled
    def __new__(
        cls,
        sequences: Iterable[Any],
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        requires_grad: bool = False,
        max_length: int | None = None,
    ) -> "JaggedTensor":
        values, lengths = packing.pack(sequences, dtype, device)
        if max_length is None:
            max_length = functools.reduce(torch.sym_max, lengths) if lengths else 0
        x = cls.from_lengths(values, packing.lengths_tensor(lengths), max_length=max_length)
        # Nobody else holds these values.
        x._aliases = None
        return x.requires_grad_() if requires_grad and not x.requires_grad else x  # type: ignore[return-value]

    @never_compiled
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @staticmethod
    def from_lengths(values: Any, lengths: Any, *, max_length: int | None = None) -> "JaggedTensor":
        """Cut `values (N, ...)` into sequences of these lengths. Shares the values.

        Lengths on a GPU are read back once, unless `max_length` is given.
        """
        return _construct("from_lengths", packing.as_tensor(values), packing.as_integers(lengths), max_length)

    @staticmethod
    def from_offsets(values: Any, offsets: Any, *, max_length: int | None = None) -> "JaggedTensor":
        """Cut `values (N, ...)` at offsets that run from 0 to N. Shares the values and copies the offsets."""
        return _construct("from_offsets", packing.as_tensor(values), packing.as_integers(offsets), max_length)

    @staticmethod
    def from_padded(
        padded: Any, lengths: Any = None, *, mask: Any = None, side: Side = "right", fill: Any = None
    ) -> "JaggedTensor":
        """Drop the padding of `padded (B, T, ...)`, and keep its shape.

        Args:
            lengths: Each sequence's length. With neither this nor `mask`, every sequence is T long.
            mask: `(B, T)`, nonzero at the real rows, which must be the first (or last) of each sequence.
            side: Where the padding is.
            fill: The value of the missing rows of a sequence that is longer than T. T then grows to fit.
        """
        lengths = None if lengths is None else packing.as_integers(lengths)
        mask = None if mask is None else packing.as_tensor(mask)
        return _construct("from_padded", packing.as_tensor(padded), lengths, mask, _is_left(side), fill)

    @never_compiled
    def to_padded(self, value: Any = 0, *, max_length: int | None = None, side: Side = "right") -> Tensor:
        """The dense batch, with `value` as padding. A shorter `max_length` keeps the first rows."""
        return _ops.to_padded.default(self, value, max_length, _is_left(side))

    @never_compiled
    def values(self) -> Tensor:
        """`(N, ...)`: a view of the rows of all sequences, followed by the dense dims in order."""
        return _ops.values.default(self)

    @never_compiled
    def offsets(self) -> Tensor:
        """`(B + 1,)` int64: where each sequence starts, and then N. Not to be modified."""
        return _ops.offsets.default(self)

    @never_compiled
    def lengths(self) -> Tensor:
        """`(B,)` int64."""
        return self.offsets().diff()

    @never_compiled
    def _max_length(self) -> int:
        layout, rows, _ = self._frame
        return self.shape[layout.ragged] if layout.dims[layout.ragged] == "t" else rows.max_length

    max_length = property(_max_length, doc="T: the size of the ragged dim, at least the longest length.")

    @never_compiled
    def with_values(self, values: Tensor) -> "JaggedTensor":
        """The same sequences over other values `(N, ...)`, which it shares."""
        return _ops.with_values.default(self, packing.as_tensor(values))

    @never_compiled
    def trim(self) -> "JaggedTensor":
        """The same sequences, with T the longest length."""
        return _ops.trim.default(self)

    @never_compiled
    def mask(self) -> Tensor:
        """Dense `(B, T)` bool: True where a row exists."""
        return torch.arange(self.max_length, device=self.device) < self.lengths()[:, None]

    @never_compiled
    def positions(self) -> "JaggedTensor":
        """Jagged `(B, T)` int64: each row's position in its sequence."""
        return _ops.positions.default(self)

    @never_compiled
    def _is_view(self) -> bool:
        """Dynamo replays the view that made an input with a new symbol for each argument, and crashes."""
        return type(self._values) is not Tensor and super()._is_view()

    @never_compiled
    def __copy__(self) -> Tensor:
        """Shares the values, which the stored form of a slice does not."""
        return self.detach().requires_grad_(self.requires_grad)

    @never_compiled
    def __repr__(self) -> str:  # type: ignore[override]
        return formatting.text(self, self._values, self._frame)

    @classmethod
    @never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = routing.FUNCTIONS.get(function, above_autograd)
        return handler(function, *args, **kwargs) if kwargs else handler(function, *args)

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        recording = torch.is_grad_enabled()
        if recording and op is torch.ops.aten.copy_.default and _same_frames(*args[:2]):
            # Compilers drop from the gradient a change to an input that is made with gradients off.
            with internals.counting_versions():
                args[0]._values.copy_(args[1]._values)
            return args[0]
        with torch.set_grad_enabled(False), internals.counting_versions():
            result = routing.run_op(op, args, kwargs or {}, () if recording else routing.LAST_RESORTS)
        if op.is_view and type(result) is cls and result._frame.rows is args[0]._frame.rows:
            return result
        if recording:
            _refuse_crossing(op, (args, kwargs), result)
        # Autograd is about to make a view of the wrapper out of it.
        return result.detach() if op.is_view and type(result) is Tensor else result

    @never_compiled
    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, ...]]:
        layout, rows, columns = self._frame
        is_real = type(self._values) is Tensor
        if is_real:
            aliases.note_compiled_boundary(self, self._values)
        if self._aliases is not None and (is_real or internals.is_functional(self._values)):
            # The tensor is entering or leaving a graph, and its record of copies will not go with it.
            self._aliases.verify(self._values)
        # Compilers call this before they look for dynamic dims, so eager ops need not pay for the marks.
        varying = {0} if layout.column is None else {0, layout.stored_column}
        setattr(self._values, internals.DYNAMIC_DIMS, varying)
        for ragged in filter(None, (rows, columns)):
            setattr(ragged.offsets, internals.DYNAMIC_DIMS, {0})
            setattr(ragged.extent, internals.DYNAMIC_DIMS, {1, 2, 3})
        return list(self._INNER[: 3 if columns is None else 5]), layout.dims

    @staticmethod
    @never_compiled
    def __tensor_unflatten__(inner: dict[str, Tensor], dims: Any, size: Any, stride: Any) -> "JaggedTensor":
        values, layout = inner["_values"], spelled(dims)
        rows, columns = Ragged(inner["_offsets"], inner["_extent"]), None
        if layout.column is not None:
            columns = Ragged(inner["_column_offsets"], inner["_column_extent"])
        frame = Frame(layout, rows, columns)
        if type(values) is not Tensor:
            frame.relate_sizes(values)
            return make(values, frame, stride)
        x = make(values, frame, None if internals.RUNTIME_STRIDES_ARE_WRONG else stride)
        aliases.note_compiled_boundary(x, values)
        return x

    @never_compiled
    def __coerce_same_metadata_as_tangent__(self, dims: Any, expected_type: type | None = None) -> Any:
        """A compiled function's dense output may get a jagged gradient from a dense operand's consumer."""
        return self.to_padded() if expected_type is Tensor else None

    def _stable_hash_for_caching(self) -> str:
        # Which inputs share offsets decides whether the graph compares them, so it is part of the key.
        layout, *raggeds = self._frame
        seen = internals.tracing_scope(self._values).setdefault("_njt_offsets", {})
        sharing = [seen.setdefault(id(each.offsets), len(seen)) for each in raggeds if each]
        inner = [getattr(self, name) for name in self.__tensor_flatten__()[0]]
        tensors = [(each.shape, each.stride(), each.dtype, each.device) for each in (self, *inner)]
        return repr((SOURCE_HASH, layout, sharing, tensors, self.requires_grad, self._values.is_conj()))


def make(values: Tensor, frame: Frame, stride: Any = None) -> JaggedTensor:
    """A wrapper that autograd knows nothing about. It reports the padded tensor's sizes and strides."""
    if values.requires_grad or internals.view_base(values) is not None:
        values = values.detach()
    if type(values) is not Tensor and internals.dynamo_is_loaded():
        internals.teach_dynamo(JaggedTensor, aliases.note_graph_input, aliases.is_selection)
    size, twin_stride = frame.geometry(values)
    x = internals.make_wrapper(JaggedTensor, values, size, stride or twin_stride)
    x._values, x._frame, x._stride = values, frame, stride
    return x


def _construct(name: str, *args: Any) -> JaggedTensor:
    if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
        # An exported graph cannot take a size that depends on data from inside a subclass. Show it the steps.
        return CONSTRUCTORS[name](*args, SOURCE_HASH)
    return getattr(_ops, name).default(*args, SOURCE_HASH)


def _is_left(side: str) -> bool:
    if side not in ("left", "right"):
        raise ValueError(f'side must be "left" or "right", got {side!r}')
    return side == "left"


def above_autograd(function: Any, *args: Any, **kwargs: Any) -> Any:
    if internals.in_transform():
        raise NotImplementedError(_NO_TRANSFORMS)
    return internals.AboveAutograd(JaggedTensor, routing.run_op).run(function, args, kwargs)


_NO_TRANSFORMS = (
    "torch.func transforms and forward-mode differentiation do not work on a JaggedTensor. "
    "Use backward() or torch.autograd.grad, or transform a function of x.values()."
)


def _same_frames(a: Tensor, b: Tensor) -> bool:
    return isinstance(a, JaggedTensor) and isinstance(b, JaggedTensor) and a._frame == b._frame


def _refuse_crossing(op: Any, arguments: Any, result: Any) -> None:
    """The op came by __torch_dispatch__, so autograd will use its stock derivative.

    That is right only between JaggedTensors of the same sequences.
    """
    tensors = [
        each
        for each in routing.tensors_in((arguments, result))
        if each.is_floating_point() or each.is_complex()
    ]
    jagged = [each._frame.rows for each in tensors if isinstance(each, JaggedTensor)]
    same_rows = all(holds(each.rows == jagged[0].rows) for each in jagged)
    if jagged and not (len(jagged) == len(tensors) and same_rows):
        raise NotImplementedError(
            f"{op} mixes jagged and dense tensors while __torch_function__ is bypassed, so its gradient "
            f"would count the padding. {_NO_TRANSFORMS}"
        )


def _dynamic_dims(x: JaggedTensor) -> set[int]:
    return {dim for dim, axes in enumerate(x._frame.layout.dims) if axes != "d"}


def _returned_by_compiled_function(x: JaggedTensor, dims: Any) -> None:
    """AOTAutograd marks the dynamic dims of each output, which is the one chance to meet its node."""
    aliases.note_compiled_boundary(x, x._values)
    frame, shape, dtype, device = x._frame, x._values.shape, x.dtype, x.device
    internals.supply_unused_gradient(x, lambda: make(torch.zeros(shape, dtype=dtype, device=device), frame))


setattr(
    JaggedTensor,
    internals.DYNAMIC_DIMS,
    property(never_compiled(_dynamic_dims), never_compiled(_returned_by_compiled_function), lambda x: None),
)
