"""Arguments for every op of `torch.ops.njt` that takes and returns plain tensors."""

import importlib
import pkgutil

import torch

import njt  # noqa: F401
import njt_kernels.ops
from tests.support import fbgemm_samples
from tests.support.fbgemm_samples import Draw

for _module in pkgutil.iter_modules(njt_kernels.ops.__path__):
    importlib.import_module(f"njt_kernels.ops.{_module.name}")


# These build or take a JaggedTensor.
_JAGGED = {"append", "attend", "from_lengths", "from_offsets", "from_padded", "offsets", "positions"}
_JAGGED |= {"to_padded", "trim", "values", "with_values", "wrap"}
_NAMES = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
REGISTERED = sorted({name for namespace, _, name in _NAMES if namespace == "njt"} - _JAGGED)


def _primitives(d):
    lengths = d.lengths(d.size() + 1).long()
    offsets, batch, rows = (
        torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]),
        len(lengths),
        int(lengths.sum()),
    )
    values, dense, index = d.values(rows, 2, 4), d.values(batch, 4, 2, 4), d.chosen(batch)
    starts, other = d.integers(batch, 3), d.values(rows, 2, 4)
    operands = (
        values,
        other,
        d.values(rows, 2, 4),
        offsets,
        offsets.clone(),
        5,
        5,
        d.values(rows, 2, 5),
        "query",
    )
    operands += None, 0.5, 0.0, None, 0, False
    return {
        "attention": operands,
        "attention_backward": (
            d.values(rows, 2, 4),
            d.values(rows, 2, 4),
            d.values(2, rows) + 9,
            True,
            *operands,
        ),
        "checked_cumsum": (lengths,),
        "checked_entries": (offsets, 0, rows, True, "op", "offsets"),
        "checked_offsets": (offsets, rows),
        "combine": (values, offsets, dense, "mul"),
        "copy_offsets": (offsets, None, rows, 5),
        "lengths_to_offsets": (lengths, rows, 5),
        "matrix_product": (values.flatten(1), d.values(8, 3), d.values(3)),
        "pad": (values, offsets, 4, 1.5, True),
        "pair_scores": (values, other, offsets, offsets.clone(), 5),
        "sum_over_keys": (d.values(rows, 2, 5), other, offsets, offsets.clone(), rows),
        "sum_over_queries": (d.values(rows, 2, 5), other, offsets, offsets.clone(), rows),
        "position_sum": (values, offsets, 4),
        "range_rows": (starts, offsets, rows, 9),
        "require": (lengths >= 0, None, "ValueError", "sequence {at}"),
        "row_index": (offsets, rows),
        "same_offsets": (offsets, offsets.clone()),
        "segment_copy": (d.values(9, 3), starts, offsets, rows),
        "segment_cumsum": (values, offsets, True),
        "segment_matmul": (values, offsets, d.values(batch, 2, 4, 3)),
        "segment_outer": (values, other, offsets),
        "segment_reduce": (values, offsets, "sum"),
        "segment_repeat": (dense, offsets, rows),
        "segment_scatter": (values, starts, offsets, 9),
        "segment_softmax": (values, offsets, False),
        "segment_softmax_backward": (values, other, offsets, False),
        "select_offsets": (offsets, index, rows, int(lengths[index].sum()), 5),
        "unpad": (dense, offsets, rows, 2, False),
    }


def arguments_of(name, seed, *features):
    """Valid arguments that are not empty. An op that has none here fails every test of the registry."""
    d = Draw(seed, *features, depth=1, index=torch.int64)
    return fbgemm_samples.SAMPLES[name](d) if name in fbgemm_samples.SAMPLES else _primitives(d)[name]
