"""What only the Triton backend does: bad offsets reach its kernels, and long sequences go to torch's."""

from unittest import mock

import pytest
import torch

from njt_kernels import internals
from njt_kernels.ops.attention import attention
from tests.support.attention import Case

pytest.importorskip("triton")

from njt_kernels.triton import attention as launchers
from njt_kernels.triton import attention_routes as routes
from tests.support.interpreter import interpreting

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
LONG = (700, 1, 1100)


@pytest.mark.parametrize(
    "device",
    [pytest.param(CPU, marks=pytest.mark.interpreter), pytest.param(CUDA, marks=pytest.mark.cuda)],
    ids=str,
)
@pytest.mark.parametrize(
    "bad", [[0, 9, 4, 12], [-5, 4, 8, 2**40], [7, 8, 9, 10], [0, 0, 0, 12], [2**62, -(2**62), 0, 0]]
)
def test_bad_offsets_stay_in_bounds(device, bad):
    """The interpreter raises on a stray access; on a GPU, run this under compute-sanitizer."""
    case = Case(device, (4, 4, 4), bias=torch.randn(3, 2, 4, 4, device=device), right=1, align_end=True)
    good = case.q_offsets
    for case.q_offsets, case.k_offsets in (
        (torch.tensor(bad, device=device), good),
        (good, torch.tensor(bad, device=device)),
    ):
        with interpreting() if device == CPU else torch.cuda.device(device):
            out, logsumexp = launchers.attention(*case.arguments())
            grads = launchers.attention_backward(case.grad, out, logsumexp, True, *case.arguments())
        assert all(x.isfinite().all() for x in (out, logsumexp, grads[0], grads[3]))


@pytest.mark.parametrize(
    ("options", "suits"),
    [
        ({}, True),
        ({"right": 0}, True),
        ({"k_lengths": (900, 900, 3)}, True),
        ({"k_lengths": (900, 900, 3), "right": 0}, False),
        ({"k_lengths": (900, 900, 0)}, False),
        ({"q_lengths": (1100, 1, 1, 1, 1, 1)}, False),
        ({"left": 5, "right": 0}, False),
        ({"widths": (20, 20)}, False),
        ({"widths": (16, 32)}, False),
        ({"dtype": torch.float32}, False),
        ({"dropout": 0.1}, False),
        ({"bias": torch.zeros(1, 1, 1, 1)}, False),
    ],
)
def test_flash_gets_only_what_it_computes_alike(monkeypatch, options, suits):
    monkeypatch.setattr(routes, "_has_flash", lambda device: True)
    q, k, v, *rest = Case(CPU, **{"q_lengths": LONG, "dtype": torch.bfloat16, **options}).arguments()
    assert routes.suits_flash(routes.Terms(*rest), q, k, v) == suits


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"right": 0}, {"k_lengths": (900, 900, 3)}])
def test_long_sequences_on_flash(options):
    case = Case(CUDA, LONG, heads=(4, 2), widths=(64, 64), dtype=torch.float16, scale=0.125, **options)
    case.q = torch.cat([case.q, case.q], 1)[:, 4:]
    with mock.patch.object(
        internals, "flash_attention_backward", wraps=internals.flash_attention_backward
    ) as spy:
        case.check()
    assert spy.call_count == 1


@pytest.mark.cuda
@pytest.mark.parametrize("lengths", [(3, 40, 9), LONG])
def test_no_host_read(lengths):
    case = Case(CUDA, lengths, dtype=torch.bfloat16)
    expected = case.run()
    case.q_offsets = case.k_offsets = case.q_offsets.clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = case.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, expected, atol=6e-2, rtol=3e-2)


@pytest.mark.cuda
def test_rows_beyond_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    case = Case(CUDA, (5, 11), heads=(8, 8), widths=(64, 64), dtype=torch.bfloat16, scale=0.125)
    x = case.q.repeat(2**31 // case.q.numel() + 1, 1, 1)
    offsets = case.q_offsets.new_zeros(len(x) // 8 + 1)
    offsets[1:] = case.q_offsets.diff().repeat(len(x) // 16).cumsum(0)
    out, _ = attention(x, x, x, offsets, offsets, *case.arguments()[5:])
    case.k = case.v = case.q
    torch.testing.assert_close(out[-16:].double(), case.expected()[0], atol=3e-2, rtol=3e-2)
