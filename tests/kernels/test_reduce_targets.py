import pytest
import torch

from njt_kernels.ops.reduce import segment_reduce, segment_repeat
from tests.support.segments import CHANGING_BATCHES, assert_compiled_once, offsets_of


def test_wide_rows(target):
    offsets, values = offsets_of([3, 5000]), torch.zeros(5003, 72, dtype=torch.bfloat16)
    with target.compiling() as reports:
        segment_repeat(segment_reduce(values, offsets, "mean"), offsets, 5003)
    fold_pieces, _, reduce, repeat = reports
    assert fold_pieces.loads_128 and reduce.loads_128 and repeat.stores_128


@pytest.mark.parametrize("target", ["sm_90"], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "op"), [(torch.float64, "amax"), (torch.bool, "amin"), (torch.int64, "prod")], ids=str
)
def test_narrow_rows_take_one_launch(target, dtype, op):
    with target.compiling() as reports:
        segment_reduce(torch.zeros(503, dtype=dtype), offsets_of([3, 500]), op)
    assert len(reports) == 1


@pytest.mark.parametrize("target", ["sm_90"], indirect=True)
def test_no_size_of_the_batch_recompiles(target):
    with target.compiling() as reports:
        for lengths in CHANGING_BATCHES:
            offsets, values = offsets_of(lengths), torch.zeros(sum(lengths), 72, dtype=torch.bfloat16)
            segment_repeat(segment_reduce(values, offsets, "mean"), offsets, len(values))
    assert_compiled_once(reports)
