"""torch.nested."""

from typing import Any

import torch
from torch import Tensor

from njt.interop.checks import require_layout
from njt.structure import Ragged
from njt.tensor import JaggedTensor
from njt_kernels import entries, metadata
from njt_kernels.ops.copy import segment_copy


def to_nested(x: JaggedTensor) -> Tensor:
    """A nested tensor of layout `torch.jagged` over x's values and offsets. Differentiable."""
    require_layout("to_nested", x, "b( d)* t( d)*", "(B, ..., T, ...)")
    dim, lengths = x._frame.layout.ragged, x._frame.rows.nearest_lengths().cpu()
    shortest, longest = map(int, lengths.aminmax()) if len(lengths) else (0, 0)
    return torch.nested.nested_tensor_from_jagged(
        x.values().movedim(0, dim - 1), x.offsets(), jagged_dim=dim, min_seqlen=shortest, max_seqlen=longest
    )


def from_nested(nested: Tensor) -> JaggedTensor:
    """A nested tensor of either layout as a JaggedTensor. Differentiable.

    The values are shared, unless there are gaps between the sequences.
    """
    if not (isinstance(nested, Tensor) and nested.is_nested):
        raise TypeError(f"from_nested takes a nested tensor, got {type(nested).__name__}")
    return _from_jagged(nested) if nested.layout == torch.jagged else _from_strided(nested)


def _from_jagged(nested: Any) -> JaggedTensor:
    dim = next(i for i, size in enumerate(nested.shape) if isinstance(size, torch.SymInt))
    values, offsets = nested.values().movedim(dim - 1, 0), nested.offsets()
    if nested.lengths() is None:
        host = torch.from_numpy(metadata.host_offsets(offsets)).long()
        entries.check_ranges("from_nested", host[:-1].numpy(), host.numpy(), len(values))
        x = JaggedTensor.from_offsets(values[host[0] : host[-1]], host - host[0])
    else:
        rows = Ragged.from_lengths(nested.lengths(), values.device)
        values = segment_copy(values, offsets[: rows.batch].long().contiguous(), rows.offsets, rows.rows)
        x = JaggedTensor.from_offsets(values, rows.nearest_offsets())
    return x if dim == 1 else x.movedim(1, dim)  # type: ignore[return-value]


def _from_strided(nested: Tensor) -> JaggedTensor:
    pieces = nested.unbind()
    shapes = {each.shape[1:] for each in pieces}
    if len(shapes) != 1 or nested.dim() < 2 or not nested.is_contiguous():
        return JaggedTensor(pieces, dtype=nested.dtype, device=nested.device)
    lengths, row = [len(each) for each in pieces], shapes.pop()
    values = nested.values()[: sum(lengths) * row.numel()]
    return JaggedTensor.from_lengths(values.view(sum(lengths), *row), lengths)
