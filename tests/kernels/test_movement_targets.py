"""What the compiler makes of the kernels for offsets, padding and copies."""

import pytest
import torch

from njt_kernels.ops.copy import range_rows, segment_copy, segment_scatter
from njt_kernels.ops.offsets import copy_offsets, lengths_to_offsets, row_index, select_offsets
from njt_kernels.ops.padding import combine, pad, position_sum, unpad
from tests.support.segments import offsets_of


def move_rows(lengths: list[int], width: int, dtype: torch.dtype) -> None:
    offsets, rows, longest = offsets_of(lengths), sum(lengths), max(lengths)
    values = torch.ones(rows, width, dtype=dtype)
    dense = pad(values, offsets, longest, longest)
    unpad(dense, offsets, rows, longest, True)
    combine(values, offsets, dense, "mul")
    segment_copy(values, offsets[:-1].clone(), offsets, rows)
    segment_scatter(values.float(), offsets[:-1].clone(), offsets, rows)


def make_offsets(lengths: list[int]) -> None:
    offsets, rows = offsets_of(lengths), sum(lengths)
    lengths_to_offsets(torch.tensor(lengths), rows, max(lengths))
    select_offsets(offsets, torch.zeros(len(lengths), dtype=torch.int32), rows)
    row_index(offsets, rows)
    range_rows(offsets[:-1].clone(), offsets, rows, rows)


def test_wide_rows_move_128_bits_at_a_time(target):
    with target.compiling() as reports:
        move_rows([3, 5], 72, torch.bfloat16)
    assert all(report.loads_128 for report in reports), reports
    assert all(report.stores_128 for report in reports[:-1]), reports


def test_offsets_compile(target):
    with target.compiling() as reports:
        make_offsets([3, 5])
    assert [report.name for report in reports] == ["_scan", "_scan", "_row_index", "_range_rows"]


@pytest.mark.parametrize("target", ["sm_90"], indirect=True)
@pytest.mark.targets
def test_other_variants_compile(target, tiles):
    tiles("triton.offsets", DIRECT_TILES=0)
    offsets, values = offsets_of([3, 5]), torch.ones(8, 2, 4)
    with target.compiling() as reports:
        copy_offsets(offsets)
        pad(values[:1, :, :1].expand(8, 2, 4) > 0, offsets, 5, True, True)
        combine(values, offsets, torch.ones(2, 5, 2, 1).expand(2, 5, 2, 4), "add")
        position_sum(values.double(), offsets, 5)
    assert len(reports) == 5


@pytest.mark.parametrize("target", ["sm_90"], indirect=True)
@pytest.mark.parametrize(("width", "dtype"), [(1, torch.float32), (72, torch.bfloat16)], ids=str)
@pytest.mark.targets
def test_batch_sizes_cause_no_compilation(target, width, dtype):
    keys = []
    for lengths in ([1], [16] * 16, [3, 0, 7]):
        with target.compiling() as reports:
            move_rows(lengths, width, dtype)
            make_offsets(lengths)
        keys.append([report.key for report in reports])
    assert keys[0] == keys[1] == keys[2]
