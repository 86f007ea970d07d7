import pytest
import torch

from njt_kernels.ops.matmul import segment_matmul, segment_outer
from tests.support.segments import CHANGING_BATCHES, assert_compiled_once, offsets_of


def attend(lengths, longest):
    """The scores and the gradient of the keys, as hand-written attention computes them."""
    offsets, q = offsets_of(lengths), torch.zeros(sum(lengths), 2, 64, dtype=torch.bfloat16)
    keys = q.new_zeros(len(lengths), longest, 2, 64).permute(0, 2, 3, 1)
    segment_outer(q, segment_matmul(q, offsets, keys), offsets)


def test_aligned_operands(target):
    with target.compiling() as reports:
        attend([3, 40], 40)
    for report in reports:
        assert report.loads_128
        # AMD's matrix units leave each thread four neighbouring results: 64 bits.
        assert report.stores_128 or target.name == "gfx942"
        assert bool(report.wgmma) == (target.name == "sm_90")


@pytest.mark.parametrize("target", ["sm_90"], indirect=True)
@pytest.mark.parametrize(
    "padded_lengths", [(8, 16, 64, 264), (1, 17, 100, 301)], ids=["aligned", "unaligned"]
)
def test_no_size_of_the_batch_recompiles(target, padded_lengths):
    with target.compiling() as reports:
        for lengths, longest in zip(CHANGING_BATCHES, padded_lengths, strict=True):
            attend(lengths, longest)
    assert_compiled_once(reports)


@pytest.mark.parametrize("target", ["sm_90"], indirect=True)
@pytest.mark.parametrize("precision", ["highest", "high"])
def test_float32_follows_the_precision_setting(target, precision, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(precision)
    with target.compiling() as reports:
        segment_matmul(torch.zeros(5, 1, 32), offsets_of([5]), torch.zeros(1, 1, 32, 32))
    assert bool(reports[0].wgmma) == (precision == "high")
