import pytest
import torch

from njt_kernels.ops.scan import segment_cumsum
from tests.support.segments import CHANGING_BATCHES, assert_compiled_once, offsets_of


def test_wide_rows(target):
    with target.compiling() as reports:
        segment_cumsum(torch.zeros(5003, 72, dtype=torch.bfloat16), offsets_of([3, 5000]), True)
    assert reports[-1].loads_128 and reports[-1].stores_128


@pytest.mark.parametrize("target", ["sm_90"], indirect=True)
def test_no_size_of_the_batch_recompiles(target):
    with target.compiling() as reports:
        for lengths in CHANGING_BATCHES:
            segment_cumsum(torch.zeros(sum(lengths), dtype=torch.int64), offsets_of(lengths))
    assert_compiled_once(reports)
