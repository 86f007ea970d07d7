"""What the Triton kernels that cut segments into pieces promise together."""

import importlib

import pytest
import torch

from njt_kernels.backends import backend
from njt_kernels.ops import matmul, reduce, scan, softmax
from tests.support.segments import offsets_of, shrink_pieces

pytest.importorskip("triton")

TRITON = [
    pytest.param(("triton", "cpu"), id="interpreter", marks=pytest.mark.interpreter),
    pytest.param(("triton", "cuda"), id="cuda", marks=pytest.mark.cuda),
]
# For 64 rows.
BAD_OFFSETS = [[0, 60, 2, 64], [0, 5, 9, 1 << 62], [-(1 << 62), 3, 20, 64], [90, 0, 70, 0]]


def run_all(families, values, offsets, matrices):
    reduce, scan, softmax, matmul = families
    return [
        reduce.segment_reduce(values, offsets, "sum"),
        reduce.segment_reduce(values, offsets, "amax"),
        reduce.segment_repeat(matrices[:, :, :, 0], offsets, len(values)),
        scan.segment_cumsum(values, offsets, True),
        softmax.segment_softmax(values, offsets, False),
        softmax.segment_softmax_backward(values, values, offsets, False),
        matmul.segment_matmul(values, offsets, matrices),
        matmul.segment_outer(values, values, offsets),
    ]


@pytest.mark.parametrize("device", TRITON, indirect=True)
@pytest.mark.parametrize("entries", BAD_OFFSETS, ids=str)
def test_bad_offsets_stay_in_bounds(device, tiles, entries):
    """On a GPU the kernels run before the check of their offsets fails, so this calls them without it."""
    shrink_pieces(tiles)
    tiles("triton.matmul", PIECE=8)
    names = ("reduce", "scan", "softmax", "matmul")
    launchers = [importlib.import_module(f"njt_kernels.triton.{name}") for name in names]
    values, matrices = torch.ones(64, 1, 2, device=device), torch.ones(3, 1, 2, 2, device=device)
    results = run_all(launchers, values, torch.tensor(entries, device=device), matrices)
    assert [len(result.cpu()) for result in results] == [3, 3, 64, 64, 64, 64, 64, 3]


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize(
    ("width", "dtype"),
    [(1, torch.float32), (37, torch.float32), (72, torch.bfloat16), (256, torch.float16)],
    ids=str,
)
def test_usual_tiles_on_skewed_lengths_without_a_host_read(width, dtype):
    lengths = [*torch.randint(0, 20, (1500,)).tolist(), 30_000, 0, *torch.randint(0, 3000, (10,)).tolist()]
    offsets = offsets_of(lengths, "cuda").clone()
    values = torch.randn(sum(lengths), 1, width, dtype=dtype, device="cuda") / 2
    matrices = torch.randn(len(lengths), 1, width, width, dtype=dtype, device="cuda")
    families = reduce, scan, softmax, matmul
    with backend("reference"):
        expected = run_all(families, values.double(), offsets, matrices.double())
    torch.cuda.set_sync_debug_mode("error")
    try:
        first, second = (run_all(families, values, offsets, matrices) for _ in range(2))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for actual, again, want in zip(first, second, expected, strict=True):
        assert torch.equal(actual, again)
        error = (actual - want).nan_to_num(0).norm() / want.nan_to_num(0, 0, 0).norm()
        assert error < max(torch.finfo(dtype).eps, 1e-5) and not actual.isnan().any()


@pytest.mark.cuda
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB of GPU memory")
    rows = (1 << 25) + 4
    offsets = offsets_of([rows - 2, 2], "cuda")
    dense = torch.tensor([[0.0], [3.0]], dtype=torch.bfloat16, device="cuda").repeat(1, 64)
    values = reduce.segment_repeat(dense, offsets, rows)[:, None]
    assert reduce.segment_reduce(values, offsets, "sum")[:, 0, -1].tolist() == [0, 6]
    assert scan.segment_cumsum(values, offsets)[-3:, 0, -1].tolist() == [0, 3, 6]
    assert softmax.segment_softmax(values, offsets)[-3:, 0, -1].tolist() == [2**-25, 0.5, 0.5]
    outer = matmul.segment_outer(values, values, offsets)
    assert outer[:, 0, -1, -1].tolist() == [0, 18]
    assert matmul.segment_matmul(values, offsets, outer)[-3:, 0, -1].tolist() == [0, 3456, 3456]
