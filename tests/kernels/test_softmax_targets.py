import pytest
import torch

from njt_kernels.ops.softmax import segment_softmax, segment_softmax_backward
from tests.support.segments import CHANGING_BATCHES, assert_compiled_once, offsets_of


def test_wide_rows(target):
    offsets, values = offsets_of([3, 5000]), torch.zeros(5003, 72, dtype=torch.bfloat16)
    with target.compiling() as reports:
        segment_softmax(values, offsets)
        segment_softmax_backward(values, values, offsets, False)
    forward, backward = reports[2], reports[5]
    assert forward.loads_128 and forward.stores_128 and backward.loads_128 and backward.stores_128


@pytest.mark.parametrize("target", ["sm_90"], indirect=True)
@pytest.mark.parametrize("backward", [False, True])
def test_no_size_of_the_batch_recompiles(target, backward):
    with target.compiling() as reports:
        for lengths in CHANGING_BATCHES:
            offsets, values = offsets_of(lengths), torch.zeros(sum(lengths))
            if backward:
                segment_softmax_backward(values, values, offsets, True)
            else:
                segment_softmax(values, offsets, True)
    assert_compiled_once(reports)
