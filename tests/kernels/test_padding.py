import math

import pytest
import torch
from torch import Tensor

from njt_kernels import checks
from njt_kernels.ops.padding import combine, pad, position_sum, unpad
from tests.support.movement import (
    BAD_OFFSETS,
    DTYPES,
    ROW_SHAPES,
    any_bits,
    assert_same_bits,
    no_host_reads,
    on_triton,
)
from tests.support.segments import (
    EDGE_LENGTHS,
    assert_matches,
    assert_op_is_sound,
    layouts,
    offsets_of,
    sample,
)

LENGTHS = [3, 0, 17, 1, 0, 0, 8, 5, 2, 0]
B, N = len(LENGTHS), sum(LENGTHS)


@pytest.fixture(autouse=True)
def _small_tiles(tiles, request):
    tiles("triton.chunks", BLOCK=256 if "200" in request.node.name else 32, PROBES=4)
    tiles("numba.runtime", SERIAL_COST=0)


def pad_each(values: Tensor, lengths, length: int, value=0, left=False) -> Tensor:
    filler = torch.tensor([value], dtype=values.dtype)[0].expand(length, *values.shape[1:])
    batch = [values[:0].reshape(0, *filler.shape)]
    for rows in values.split(lengths) if lengths else []:
        parts = [rows[:length], filler[len(rows) :]]
        batch.append(torch.cat(parts[::-1] if left else parts)[None])
    return torch.cat(batch)


def unpad_each(dense: Tensor, lengths, fill=0, left=False) -> Tensor:
    filler, length = torch.tensor([fill], dtype=dense.dtype)[0], dense.shape[1]
    parts = [dense.flatten(0, 1)[:0]]
    for slots, rows in zip(dense.expand(len(lengths), *dense.shape[1:]), lengths, strict=True):
        kept = min(rows, length)
        parts += [
            slots[length - kept :] if left else slots[:kept],
            filler.expand(rows - kept, *dense.shape[2:]),
        ]
    return torch.cat(parts)


def combine_each(values: Tensor, lengths, dense: Tensor, op: str) -> Tensor:
    return getattr(torch, op)(values, unpad_each(dense, lengths))


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("length", [0, 1, 6, 19])
def test_pad_and_unpad_truncate_or_fill(device, length, left):
    offsets = offsets_of(LENGTHS, device)
    assert_matches(
        lambda values: pad(values, offsets, length, -2.5, left),
        lambda values: pad_each(values, LENGTHS, length, -2.5, left),
        sample(N, 3, device=device),
    )
    assert_matches(
        lambda dense: unpad(dense, offsets, N, 7, left),
        lambda dense: unpad_each(dense, LENGTHS, 7, left),
        sample(B, length, 3, device=device),
    )


@pytest.mark.parametrize("row", ROW_SHAPES, ids=str)
def test_any_row_shape(device, row):
    offsets, values = offsets_of(LENGTHS, device), sample(N, *row, device=device)
    assert_matches(lambda v: pad(v, offsets, 9), lambda v: pad_each(v, LENGTHS, 9), values)
    assert_matches(
        lambda v, d: combine(v, offsets, d, "add"),
        lambda v, d: combine_each(v, LENGTHS, d, "add"),
        values,
        sample(1, 9, *row, device=device),
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_keeps_its_bits(device, dtype):
    offsets, values = offsets_of(LENGTHS, device), any_bits(N, 4, dtype=dtype, device=device)
    padded = pad(values, offsets, 6, 1)
    assert_same_bits(padded, pad_each(values.cpu(), LENGTHS, 6, 1))
    assert_same_bits(unpad(padded, offsets, N, 1), unpad_each(padded.cpu(), LENGTHS, 1))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.int64, 2**53 + 1),
        (torch.int64, -(2**63)),
        (torch.uint8, 255),
        (torch.int32, 3.0),
        (torch.bool, True),
        (torch.float32, -0.0),
        (torch.float64, 0.1),
        (torch.float16, -math.inf),
        (torch.bfloat16, math.nan),
        (torch.complex64, 1 - 2j),
        (torch.complex128, 0.1 + 0.2j),
    ],
    ids=str,
)
def test_the_padding_value_is_exact(device, dtype, value):
    values, expected = torch.ones(1, dtype=dtype, device=device), torch.tensor([1, value], dtype=dtype)
    pad(values, offsets_of([1], device), 2, 0.0)
    assert_same_bits(pad(values, offsets_of([1], device), 2, value)[0], expected)
    assert_same_bits(unpad(values[None], offsets_of([2], device), 2, value), expected)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.int64, 2.5),
        (torch.int64, 2.0**63),
        (torch.int32, math.nan),
        (torch.uint8, -1),
        (torch.bool, 2),
        (torch.float16, -1e9),
        (torch.float8_e4m3fn, math.inf),
        (torch.float32, 1j),
    ],
    ids=str,
)
def test_a_value_that_the_dtype_cannot_hold_raises(dtype, value):
    with pytest.raises(ValueError, match="cannot hold"):
        pad(torch.ones(1, dtype=dtype), offsets_of([1]), 2, value)
    with pytest.raises(ValueError, match="cannot hold"):
        unpad(torch.ones(1, 1, dtype=dtype), offsets_of([2]), 2, value)


@pytest.mark.parametrize("op", ["add", "mul"])
@pytest.mark.parametrize(("batch", "length"), [(B, 17), (B, 4), (1, 20), (1, 4), (1, 0)])
def test_combine(device, op, batch, length):
    offsets = offsets_of(LENGTHS, device)
    assert_matches(
        lambda values, dense: combine(values, offsets, dense, op),
        lambda values, dense: combine_each(values, LENGTHS, dense, op),
        sample(N, 4, device=device),
        sample(batch, length, 4, device=device),
    )


@pytest.mark.parametrize("op", ["add", "mul"])
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.int8, torch.complex64], ids=str
)
def test_combine_in_other_dtypes(device, op, dtype):
    offsets = offsets_of(LENGTHS, device)
    assert_matches(
        lambda values, dense: combine(values, offsets, dense, op),
        lambda values, dense: combine_each(values, LENGTHS, dense, op),
        sample(N, 4, dtype=dtype, device=device),
        sample(1, 9, 4, dtype=dtype, device=device),
    )


@pytest.mark.parametrize("op", ["add", "mul"])
def test_combine_rounds_bfloat16_as_torch_does(device, op):
    values, dense = (
        any_bits(*shape, dtype=torch.bfloat16, device=device) for shape in [(16, 64), (1, 16, 64)]
    )
    expected = getattr(torch, op)(values, dense[0])
    actual = combine(values, offsets_of([16], device), dense, op)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_position_sum_accumulates_bfloat16_in_float32(device):
    values = torch.ones(600, dtype=torch.bfloat16, device=device)
    assert position_sum(values, offsets_of([1] * 600, device), 2).tolist() == [600, 0]


def test_a_position_table_s_gradient_is_never_padded(device):
    lengths = [1] * 200 + [1000]
    offsets, values, table = (
        offsets_of(lengths, device),
        sample(1200, device=device),
        sample(1, 1000, device=device),
    )
    with torch.profiler.profile(profile_memory=True) as profile:
        combine(values, offsets, table, "mul").sum().backward()
    largest = max(
        max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in profile.events()
    )
    assert 0 < largest < 201 * 1000


@pytest.mark.parametrize("layout", layouts(torch.ones(1, 1)))
def test_strided_values(device, layout):
    offsets, values = offsets_of(LENGTHS, device), layouts(sample(N, 2, 4, device=device))[layout]
    dense = sample(B, 6, 2, 4, device=device).detach()
    assert_same_bits(pad(values, offsets, 6), pad_each(values.cpu(), LENGTHS, 6))
    assert_same_bits(
        combine(values, offsets, dense, "mul"), combine_each(values.cpu(), LENGTHS, dense.cpu(), "mul")
    )
    assert_matches(lambda v: position_sum(v, offsets, 6), lambda v: pad_each(v, LENGTHS, 6).sum(0), values)


DENSE_LAYOUTS = {
    "batch_expanded": lambda dense: dense[:1].expand_as(dense),
    "position_expanded": lambda dense: dense[:, :1].expand_as(dense),
    "heads_expanded": lambda dense: dense[:, :, :1].expand_as(dense),
    "columns_expanded": lambda dense: dense[..., :1].expand_as(dense),
    "time_first": lambda dense: dense.transpose(0, 1).contiguous().transpose(0, 1),
    "heads_first": lambda dense: dense.transpose(1, 2).contiguous().transpose(1, 2),
    "reversed_dims": lambda dense: dense.permute(4, 3, 2, 1, 0).contiguous().permute(4, 3, 2, 1, 0),
    "misaligned": lambda dense: torch.cat([dense, dense[..., :1]], -1)[..., 1:],
}


@pytest.mark.parametrize("layout", DENSE_LAYOUTS)
def test_strided_dense(device, layout):
    offsets, values = offsets_of(LENGTHS, device), sample(N, 2, 2, 4, device=device).detach()
    dense = DENSE_LAYOUTS[layout](sample(B, 6, 2, 2, 4, device=device).detach())
    assert_same_bits(unpad(dense, offsets, N, 3, True), unpad_each(dense.cpu(), LENGTHS, 3, True))
    assert_same_bits(
        combine(values, offsets, dense, "add"), combine_each(values.cpu(), LENGTHS, dense.cpu(), "add")
    )


def test_expanded_dense_is_never_copied(device):
    row = sample(2, 3, device=device).detach().T
    assert torch.equal(
        unpad(row.expand(B, 1 << 40, 3, 2), offsets_of(LENGTHS, device), N), row.expand(N, 3, 2)
    )


@pytest.mark.parametrize("lengths", EDGE_LENGTHS.values(), ids=EDGE_LENGTHS)
def test_edge_lengths(device, lengths):
    offsets, values = offsets_of(lengths, device), sample(sum(lengths), 2, device=device)
    assert_matches(lambda v: pad(v, offsets, 3, 1), lambda v: pad_each(v, lengths, 3, 1), values)
    assert_matches(
        lambda v, d: combine(v, offsets, d, "mul"),
        lambda v, d: combine_each(v, lengths, d, "mul"),
        values,
        sample(1, 3, 2, device=device),
    )


def test_autocast_and_default_device_change_nothing(device):
    offsets, values = offsets_of(LENGTHS, device), sample(N, 2, dtype=torch.float16, device=device)
    with torch.autocast(device.type, torch.bfloat16), torch.device("meta"):
        padded = pad(values, offsets, 17)
        doubled = combine(values, offsets, padded, "add")
    assert torch.equal(doubled, 2 * values)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda o: pad(torch.ones(4), o, 2), "hold 3 rows in all"),
        (lambda o: pad(torch.ones(3), o, -1), "max_length must not be negative"),
        (lambda o: unpad(torch.ones(2, 2), o, 2), "hold 3 rows in all"),
        (lambda o: unpad(torch.ones(3, 2), o, 3), "expected 2 sequences"),
        (lambda o: unpad(torch.ones(2), o, 3), "at least 2-D"),
        (lambda o: combine(torch.ones(3), o, torch.ones(2, 2), "sub"), '"add" or "mul"'),
        (lambda o: combine(torch.ones(3), o, torch.ones(3, 2), "add"), "expected 2 sequences"),
        (lambda o: combine(torch.ones(3), o, torch.ones(2, 2).double(), "add"), "2-D torch.float32"),
        (lambda o: combine(torch.ones(3, 4), o, torch.ones(2, 2, 1), "add"), "expected 4 elements"),
    ],
)
def test_bad_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call(offsets_of([2, 1]))


@pytest.mark.parametrize("bad", BAD_OFFSETS, ids=str)
@pytest.mark.parametrize("left", [False, True])
@on_triton
def test_triton_stays_in_bounds_on_bad_offsets(device, monkeypatch, bad, left):
    """The interpreter raises on a stray access, and so does compute-sanitizer."""
    monkeypatch.setattr(checks, "_check_entries", lambda *_: None)
    offsets, values = torch.tensor(bad, device=device), torch.ones(64, 2, device=device)
    padded = pad(values, offsets, 8, 1, left)
    assert padded.eq(1).all()
    assert unpad(padded, offsets, 64, 1, left).eq(1).all()
    assert combine(values, offsets, padded, "mul").le(1).all()
    assert position_sum(values, offsets, 8).le(64).all()


@pytest.mark.parametrize("name", ["pad", "unpad", "combine", "position_sum"])
def test_ops_are_sound(name):
    offsets, values = offsets_of([2, 0, 4]), sample(6, 2, dtype=torch.float64)
    calls = {
        "pad": (pad, values, offsets, 3, 1.5, True),
        "unpad": (unpad, sample(3, 3, 2, dtype=torch.float64), offsets, 6),
        "combine": (combine, values, offsets, sample(1, 3, 2, dtype=torch.float64), "mul"),
        "position_sum": (position_sum, values, offsets, 3),
    }
    assert_op_is_sound(*calls[name])


@pytest.mark.cuda
def test_no_host_reads():
    offsets, values = offsets_of(LENGTHS, "cuda").clone(), sample(N, 4, device="cuda")
    with no_host_reads():
        padded = pad(values, offsets, 17, 1.5)
        result = combine(unpad(padded, offsets, N), offsets, padded[:1] * 0, "add")
        result.sum().backward()
    assert torch.equal(result, values)


@pytest.mark.cuda
def test_more_than_2_to_the_31_elements(tiles):
    tiles("triton.chunks", BLOCK=1024)
    lengths = [5, 2**21, 2**20 + 3]
    offsets = offsets_of(lengths, "cuda")
    values = torch.randint(1, 100, (sum(lengths), 1024), dtype=torch.int8, device="cuda")
    padded = pad(values, offsets, 2**21)
    assert torch.equal(padded[2, : lengths[2]], values[-lengths[2] :])
    assert torch.equal(unpad(padded, offsets, sum(lengths)), values)
