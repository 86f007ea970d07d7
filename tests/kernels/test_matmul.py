import math
import os
import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from njt_kernels.ops.matmul import segment_matmul, segment_outer
from tests.support.segments import (
    EDGE_LENGTHS,
    assert_matches,
    assert_op_is_sound,
    layouts,
    offsets_of,
    sample,
)

LENGTHS = [2, 0, 69, 2, 2, 16]


def check_matmul(x, lengths, matrices):
    def oracle(x, matrices):
        products = [
            torch.einsum("nhk,hkm->nhm", *pair) for pair in zip(x.split(lengths), matrices, strict=True)
        ]
        return torch.cat([x.new_empty(0, x.shape[1], matrices.shape[3]), *products])

    offsets = offsets_of(lengths, x.device)
    assert_matches(lambda x, matrices: segment_matmul(x, offsets, matrices), oracle, x, matrices)


def check_outer(x, y, lengths):
    def oracle(x, y):
        pairs = zip(x.split(lengths), y.split(lengths), strict=True)
        products = [torch.einsum("nhk,nhm->hkm", *pair)[None] for pair in pairs]
        return torch.cat([x.new_empty(0, *x.shape[1:], y.shape[2]), *products])

    offsets = offsets_of(lengths, x.device)
    assert_matches(lambda x, y: segment_outer(x, y, offsets), oracle, x, y)


@pytest.mark.parametrize(("heads", "inner", "columns"), [(2, 16, 37), (1, 150, 8), (1, 1, 1)])
def test_matmul(device, heads, inner, columns):
    x = sample(sum(LENGTHS), heads, inner, device=device)
    check_matmul(x, LENGTHS, sample(len(LENGTHS), heads, inner, columns, device=device))


def test_outer(device):
    x, y = (sample(sum(LENGTHS), 2, width, device=device) for width in (16, 37))
    check_outer(x, y, LENGTHS)


def test_one_segment_far_longer_than_the_rest(device, tiles):
    tiles("triton.matmul", PIECE=40)
    tiles("numba.pieces", PIECE=8)
    lengths = [1, 200, 0, 2, 100]
    check_outer(*(sample(303, 2, width, device=device) for width in (8, 3)), lengths)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.complex64], ids=str)
def test_dtypes(device, dtype):
    x, matrices = (sample(*shape, dtype=dtype, device=device) for shape in [(23, 1, 16), (2, 1, 16, 5)])
    check_matmul(x, [3, 20], matrices)


@pytest.mark.parametrize("lengths", EDGE_LENGTHS.values(), ids=EDGE_LENGTHS)
def test_edge_lengths(device, lengths):
    x, matrices = sample(sum(lengths), 1, 8, device=device), sample(len(lengths), 1, 8, 3, device=device)
    check_matmul(x, lengths, matrices)


@pytest.mark.parametrize(("heads", "inner", "columns"), [(0, 8, 3), (1, 0, 3), (1, 8, 0)])
def test_empty_dims(device, heads, inner, columns):
    x, matrices = sample(5, heads, inner, device=device), sample(2, heads, inner, columns, device=device)
    check_matmul(x, [2, 3], matrices)


def test_strides(device):
    x, matrices = torch.randn(9, 2, 8, device=device), torch.randn(2, 2, 8, 19, device=device)
    for strided in layouts(x).values():
        check_matmul(strided, [2, 7], matrices)
        check_outer(strided, strided, [2, 7])
    for strided in layouts(matrices).values():
        check_matmul(x, [2, 7], strided)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_transposed_keys(device, dtype):
    q, keys = (sample(*shape, dtype=dtype, device=device) for shape in [(9, 2, 20), (2, 43, 2, 20)])
    check_matmul(q, [2, 7], keys.permute(0, 2, 3, 1))


def test_operands_larger_than_what_is_packed_at_once(device):
    x, matrices = sample(270, 1, 140, device=device), sample(1, 1, 140, 520, device=device)
    check_matmul(x, [270], matrices)


def test_nan_stays_in_its_segment(device):
    x, matrices = torch.randn(sum(LENGTHS), 1, 8), torch.randn(len(LENGTHS), 1, 8, 3)
    x[[1, 71], 0, 2] = matrices[1] = matrices[4, 0, 0, 0] = math.nan
    check_matmul(x.to(device).requires_grad_(), LENGTHS, matrices.to(device).requires_grad_())


def test_autocast_changes_nothing(device):
    x, matrices = sample(9, 1, 8, device=device), sample(2, 1, 8, 3, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        check_matmul(x, [2, 7], matrices)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_both_are_sound(dtype):
    x, y, matrices = (sample(*shape, dtype=dtype) for shape in [(5, 2, 3), (5, 2, 4), (3, 2, 3, 4)])
    assert_op_is_sound(segment_matmul, x, offsets_of([3, 0, 2]), matrices)
    assert_op_is_sound(segment_outer, x, y, offsets_of([3, 0, 2]))


def test_flops_count_real_rows():
    with FlopCounterMode(display=False) as counter:
        segment_matmul(sample(5, 2, 3), offsets_of([4, 1]), sample(2, 2, 3, 7)).sum().backward()
    assert counter.get_total_flops() == 3 * (2 * 5 * 2 * 3 * 7)


def test_flop_formulas_wait_for_the_counter():
    script = """
import sys, torch, njt_kernels.ops.matmul
assert "triton" not in sys.modules
from torch.utils.flop_counter import flop_registry
assert torch.ops.njt.segment_outer in flop_registry
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("matrices", "error", "message"),
    [
        (torch.zeros(2, 4, 5), ValueError, r"expected x \(N, H, K\)"),
        (torch.zeros(3, 1, 4, 5), ValueError, "needs matrices"),
        (torch.zeros(2, 1, 3, 5), ValueError, "needs matrices"),
        (torch.zeros(2, 1, 4, 5).double(), TypeError, "share a numeric dtype"),
        (torch.zeros(2, 1, 4, 5, device="meta"), ValueError, "share a device"),
    ],
)
def test_matmul_refuses(matrices, error, message):
    with pytest.raises(error, match=message):
        segment_matmul(torch.zeros(3, 1, 4), offsets_of([2, 1]), matrices)


def test_outer_refuses_other_rows():
    with pytest.raises(ValueError, match="needs y"):
        segment_outer(torch.zeros(3, 1, 4), torch.zeros(2, 1, 4), offsets_of([2, 1]))


def test_memory_that_starts_in_mid_element():
    x = torch.frombuffer(bytearray(600), dtype=torch.float32, offset=1, count=144).view(9, 2, 8).normal_()
    offsets, matrices = offsets_of([2, 7], x.device), torch.randn(2, 2, 8, 5)
    expected = segment_matmul(x.clone(), offsets, matrices), segment_outer(x.clone(), x.clone(), offsets)
    torch.testing.assert_close((segment_matmul(x, offsets, matrices), segment_outer(x, x, offsets)), expected)
