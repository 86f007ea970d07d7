import functools

import pytest
import torch

from tests.support.attention import Case
from tests.support.segments import CHANGING_BATCHES

CPU = torch.device("cpu")
only_hopper = pytest.mark.parametrize("target", ["sm_90"], indirect=True)


def passes(target, *cases):
    with target.compiling() as reports:
        for case in cases:
            case.run()
    return reports


def test_sixteen_bits(target):
    reports = passes(target, Case(CPU, dtype=torch.bfloat16, widths=(64, 64)))
    tiled = [report for report in reports if report.name == "attention_kernel"]
    assert len(tiled) == 3
    for report in tiled:
        assert report.loads_128
        assert bool(report.wgmma) == (target.name == "sm_90")


@pytest.mark.parametrize("target", ["sm_90", "gfx942"], indirect=True)
def test_float32_with_a_key_mask_and_odd_widths(target):
    mask = torch.ones(36, 1, 1, dtype=torch.bool)
    assert len(passes(target, Case(CPU, widths=(20, 4), bias=mask, layout="key"))) == 5


@only_hopper
def test_no_size_of_the_batch_recompiles_a_learned_bias_with_dropout(target):
    def case(lengths):
        lengths = [min(length, 97) for length in lengths]
        bias = torch.zeros(1, 2, max(*lengths, 2), max(*lengths, 2), requires_grad=True)
        return Case(CPU, lengths, dtype=torch.float16, bias=bias, dropout=1 / (1 + len(lengths)))

    reports = passes(target, *map(case, CHANGING_BATCHES))
    assert len({report.key for report in reports}) == 4


@only_hopper
@pytest.mark.slow
@pytest.mark.parametrize("width", [32, 64, 128, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_no_common_variant_spills(target, dtype, width):
    if dtype == torch.float32 and width == 256:
        pytest.skip("three TF32 products of this width spill at any tiling")
    case = functools.partial(Case, CPU, dtype=dtype, widths=(width, width), heads=(4, 4))
    cases = [case(), case(heads=(8, 2)), case(dropout=0.1), case(bias=torch.ones(6, 1, 21, 21).bool())]
    if dtype == torch.bfloat16:
        cases.append(case(dropout=0.1, bias=torch.zeros(1, 4, 21, 21, dtype=dtype, requires_grad=True)))
    assert len({report.key for report in passes(target, *cases)}) > 3 * len(cases)
