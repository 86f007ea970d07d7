import pytest
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from njt_kernels import checks, entries, metadata
from njt_kernels.ops.copy import range_rows, segment_copy, segment_scatter, select_segments
from tests.support.movement import (
    BAD_OFFSETS,
    DTYPES,
    ROW_SHAPES,
    any_bits,
    assert_same_bits,
    no_host_reads,
    on_the_host,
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

# The ranges repeat, overlap, touch both ends and skip rows; the empty ones start anywhere.
STARTS = [4, 99, 0, 29, -5, 4, 22, 10]
LENGTHS = [3, 0, 17, 1, 0, 3, 8, 2]
ROWS, SOURCE_ROWS = sum(LENGTHS), 30


@pytest.fixture(autouse=True)
def _small_tiles(tiles, request):
    tiles("triton.chunks", BLOCK=256 if "200" in request.node.name else 32, PROBES=4)
    tiles("numba.runtime", SERIAL_COST=0)


def copy_each(values: Tensor, starts=STARTS, lengths=LENGTHS) -> Tensor:
    return torch.cat([values[:0], *(values[s : s + n] for s, n in zip(starts, lengths, strict=True))])


def scatter_each(values: Tensor) -> Tensor:
    out = values.new_zeros(SOURCE_ROWS, *values.shape[1:])
    for start, rows in zip(STARTS, values.split(LENGTHS), strict=True):
        out[start : start + len(rows)] += rows
    return out


def ranges(device) -> tuple[Tensor, Tensor]:
    return torch.tensor(STARTS, device=device), offsets_of(LENGTHS, device)


@pytest.mark.parametrize("row", ROW_SHAPES, ids=str)
def test_copy_and_its_gradient(device, row):
    values = sample(SOURCE_ROWS, *row, device=device)
    assert_matches(lambda v: segment_copy(v, *ranges(device), ROWS), copy_each, values)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.int8, torch.complex64], ids=str
)
def test_scatter_and_its_gradient(device, dtype):
    values = sample(ROWS, 4, dtype=dtype, device=device)
    assert_matches(lambda v: segment_scatter(v, *ranges(device), SOURCE_ROWS), scatter_each, values)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_keeps_its_bits(device, dtype):
    values = any_bits(SOURCE_ROWS, 4, dtype=dtype, device=device)
    assert_same_bits(segment_copy(values, *ranges(device), ROWS), copy_each(values.cpu()))


@pytest.mark.parametrize("layout", layouts(torch.ones(1, 1)))
def test_strided_values_and_starts(device, layout):
    starts, offsets = ranges(device)
    starts = starts.int().repeat_interleave(2)[::2]
    values = layouts(sample(ROWS, 2, 4, device=device))[layout]
    assert_matches(lambda v: segment_copy(v, starts, offsets, ROWS), copy_each, values)
    assert_matches(lambda v: segment_scatter(v, starts, offsets, SOURCE_ROWS), scatter_each, values)


@pytest.mark.parametrize("lengths", EDGE_LENGTHS.values(), ids=EDGE_LENGTHS)
def test_edge_lengths(device, lengths):
    starts = torch.zeros(len(lengths), dtype=torch.int64, device=device)
    assert_matches(
        lambda v: segment_copy(v, starts, offsets_of(lengths, device), sum(lengths)),
        lambda v: copy_each(v, starts.tolist(), lengths),
        sample(sum(lengths), 2, device=device),
    )


def test_range_rows(device):
    expected = copy_each(torch.arange(SOURCE_ROWS))
    assert_same_bits(range_rows(*ranges(device), ROWS, SOURCE_ROWS), expected)
    torch.library.opcheck(range_rows.op, (*ranges(device), ROWS, SOURCE_ROWS), test_utils="test_faketensor")


def test_scatter_accumulates_bfloat16_in_float32(device):
    values = torch.ones(600, dtype=torch.bfloat16, device=device)
    starts = torch.ones(600, dtype=torch.int64, device=device)
    assert segment_scatter(values, starts, offsets_of([1] * 600, device), 2).tolist() == [0, 600]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("index", [[2, 0], [0, 0, 1, 7, 0], [1, 4], []], ids=str)
def test_select(device, index, dtype):
    offsets, lengths = offsets_of(LENGTHS, device), [LENGTHS[i] for i in index]
    chosen = torch.tensor(index, dtype=dtype, device=device)
    values = sample(ROWS, 2, device=device)
    assert_matches(
        lambda v: select_segments(v, offsets, chosen)[0],
        lambda v: torch.cat([v[:0], *(v.split(LENGTHS)[i] for i in index)]),
        values,
    )
    selected = select_segments(values, offsets, chosen.cpu(), sum(lengths), 17)[1]
    assert selected.diff().tolist() == lengths
    assert metadata.lookup(selected) is not None


@pytest.mark.parametrize("start", [-1, 3, 2**63 - 1])
@pytest.mark.parametrize("op", [segment_copy, segment_scatter], ids=str)
@on_the_host
def test_a_range_out_of_bounds_is_named(device, op, start):
    with pytest.raises(IndexError, match=rf"starts\[1\] is {start} and its segment has 2 rows"):
        op(torch.ones(4), torch.tensor([0, start]), offsets_of([2, 2]), 4)


@pytest.mark.parametrize(
    ("index", "hints", "error", "message"),
    [
        ([0, 2], {}, IndexError, r"index\[1\] is 2, out of range for 2 sequences"),
        ([-1], {}, IndexError, r"index\[0\] is -1"),
        ([1, 1], {"rows": 5}, ValueError, "sum to 6, but there should be 5"),
        ([1, 1], {"rows": 7}, ValueError, "sum to 6, but there should be 7"),
        ([0, 1], {"max_length": 2}, ValueError, "sequence 1 has 3 rows"),
        ([0.0], {}, ValueError, "1-D tensor of integers"),
        ([True, False], {}, ValueError, "1-D tensor of integers"),
    ],
)
@on_the_host
def test_a_bad_selection_raises(device, index, hints, error, message):
    with pytest.raises(error, match=message):
        select_segments(torch.ones(4), offsets_of([1, 3]), torch.tensor(index), **hints)


@pytest.mark.parametrize("bad", BAD_OFFSETS, ids=str)
@on_triton
def test_triton_stays_in_bounds_on_bad_ranges(device, tiles, monkeypatch, bad):
    """The interpreter raises on a stray access, and so does compute-sanitizer."""
    tiles("triton.chunks", ASSERTING={})
    monkeypatch.setattr(checks, "_check_entries", lambda *_: None)
    monkeypatch.setattr(entries, "check_ranges", lambda *_: None)
    offsets, values = torch.tensor(bad, device=device), torch.ones(64, 2, device=device)
    starts = torch.tensor([-3, 60, 2**62], device=device)
    assert segment_copy(values, starts, offsets, 64).cpu().shape == (64, 2)
    assert set(range_rows(starts, offsets, 64, 64).tolist()) <= set(range(64))
    assert segment_scatter(values, starts, offsets, 64).sum() <= 128


@pytest.mark.parametrize("op", [segment_copy, segment_scatter], ids=str)
def test_ops_are_sound(op):
    assert_op_is_sound(
        op, sample(5, 2, dtype=torch.float64), torch.tensor([1, 0, 2]), offsets_of([2, 0, 3]), 5
    )


def test_select_traces_with_a_size_that_depends_on_data():
    def select(values, offsets, index):
        return select_segments(values, offsets, index)

    traced = make_fx(select, tracing_mode="symbolic")(
        torch.ones(6), offsets_of([1, 3, 2]), torch.tensor([1, 0])
    )
    values, offsets = traced(torch.arange(7), offsets_of([2, 0, 1, 4]), torch.tensor([2, 0, 0]))
    assert (values.tolist(), offsets.tolist()) == ([2, 0, 1, 0, 1], [0, 1, 3, 5])


@pytest.mark.cuda
@pytest.mark.parametrize(("place", "rows"), [("cuda", 20), ("cpu", None)])
def test_no_host_reads(place, rows):
    offsets, values = offsets_of(LENGTHS, "cuda"), sample(ROWS, 4, device="cuda")
    index = torch.tensor([2, 0], device=place)
    with no_host_reads():
        selected = select_segments(values, offsets, index, rows)[0]
        selected.sum().backward()
    assert torch.equal(selected, torch.cat([values[3:20], values[:3]]))


@pytest.mark.cuda
def test_scatter_is_deterministic_on_request():
    values, offsets = torch.randn(40_000, 8, device="cuda"), offsets_of([4] * 10_000, "cuda")
    starts = torch.randint(0, 4, (10_000,), device="cuda")
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (segment_scatter(values, starts, offsets, 8) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(first, second)


@pytest.mark.cuda
def test_more_than_2_to_the_31_elements(tiles):
    tiles("triton.chunks", BLOCK=1024)
    values = torch.randint(1, 100, (2**21 + 8, 1024), dtype=torch.int8, device="cuda")
    swapped = select_segments(values, offsets_of([2**21 + 3, 5], "cuda"), torch.tensor([1, 0]))[0]
    assert torch.equal(swapped, values.roll(5, 0))
