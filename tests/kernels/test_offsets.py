import itertools

import pytest
import torch

from njt_kernels import checks, metadata
from njt_kernels.ops.offsets import (
    cached_row_index,
    copy_offsets,
    lengths_to_offsets,
    row_index,
    same_offsets,
    select_offsets,
)
from njt_kernels.reference import offsets as reference
from tests.support.movement import BAD_OFFSETS, no_host_reads, on_the_host, on_triton, run_python
from tests.support.segments import EDGE_LENGTHS, MIXED, offsets_of


@pytest.fixture(autouse=True)
def _small_tiles(tiles):
    tiles("triton.offsets", TILE=4, DIRECT_TILES=4)
    tiles("triton.chunks", BLOCK=32, PROBES=4)
    tiles("numba.runtime", SERIAL_COST=0)


def running_sums(lengths) -> list[int]:
    return [0, *itertools.accumulate(lengths)]


@pytest.mark.parametrize("count", [0, 1, 4, 15, 16, 37])
def test_scans_across_tiles(device, count):
    lengths = torch.randint(0, 9, (count,))
    expected, index = running_sums(lengths.tolist()), torch.randperm(count)
    offsets = lengths_to_offsets(lengths.to(device), expected[-1], 8)
    assert (offsets.tolist(), offsets.dtype, offsets.device.type) == (expected, torch.int64, device.type)
    assert copy_offsets(offsets.int(), None, expected[-1], 8).tolist() == expected
    starts, selected = select_offsets(offsets, index.to(device), expected[-1])
    assert starts.tolist() == [expected[i] for i in index]
    assert selected.tolist() == running_sums(lengths[index].tolist())


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.uint64], ids=str)
def test_lengths_of_any_integer_dtype_and_stride(device, dtype):
    lengths = torch.tensor([200, 9, 0, 9, 100, 9], dtype=dtype, device=device)
    assert lengths_to_offsets(lengths[::2]).tolist() == [0, 200, 200, 300]
    assert lengths_to_offsets(lengths[:1].expand(3)).tolist() == [0, 200, 400, 600]
    assert copy_offsets(lengths[2::2]).tolist() == [0, 100]


def test_int32_lengths_do_not_wrap(device):
    lengths = torch.full((3,), 2**30, dtype=torch.int32, device=device)
    assert lengths_to_offsets(lengths).tolist() == [0, 2**30, 2**31, 3 * 2**30]


def test_offsets_are_owned_even_in_inference_mode(device):
    with torch.inference_mode():
        first = lengths_to_offsets(torch.tensor([2, 1], device=device))
        made = [first, copy_offsets(first), select_offsets(first, torch.tensor([1], device=device), 3)[1]]
    for offsets in made:
        assert metadata.lookup(offsets) is not None
        offsets.add_(1)
        with pytest.raises(RuntimeError, match="modified in place"):
            metadata.lookup(offsets)


@pytest.mark.parametrize(
    ("lengths", "hints", "message"),
    [
        ([2, -1, 3], {}, r"lengths\[1\] is -1"),
        ([2, 1], {"total": 4}, "sum to 3, but there should be 4"),
        ([], {"total": 1}, "sum to 0, but there should be 1"),
        ([2, 5], {"max_length": 4}, "sequence 1 has 5 rows, more than max_length=4"),
        ([2**62] * 5, {}, r"overflows int64 at lengths\[1\]"),
        ([1], {"total": -1}, "must not be negative"),
        ([[1]], {}, "1-D tensor of integers"),
    ],
)
@on_the_host
def test_bad_lengths_are_named(device, lengths, hints, message):
    with pytest.raises(ValueError, match=message):
        lengths_to_offsets(torch.tensor(lengths, dtype=torch.int64), **hints)


@pytest.mark.parametrize(
    ("offsets", "hints", "message"),
    [
        (torch.tensor([0, 4, 2, 6]), {}, r"offsets\[2\] is 2, after 4"),
        (torch.tensor([0, 4, 2], dtype=torch.uint8), {}, r"offsets\[2\] is 2, after 4"),
        (torch.tensor([1, 2]), {}, "must start at 0"),
        (torch.tensor([0, 2, 7]), {"total": 6}, "hold 7 rows"),
        (torch.tensor([0, 2, 7]), {"max_length": 4}, "sequence 1 has 5 rows"),
        (torch.tensor([0.0, 2.0]), {}, "1-D tensor of integers"),
        (torch.zeros(0, dtype=torch.int64), {}, "got none"),
    ],
)
@on_the_host
def test_bad_offsets_are_named(device, offsets, hints, message):
    with pytest.raises(ValueError, match=message):
        copy_offsets(offsets, **hints)


def test_a_copy_keeps_identity_and_host_copy_but_no_memory(device):
    source = offsets_of([2, 1])
    there = copy_offsets(source, device)
    back = copy_offsets(copy_offsets(there), torch.device("cpu"))
    assert metadata.lookup(back).identity is metadata.lookup(source).identity
    source.zero_()
    assert there.tolist() == back.tolist() == metadata.known_host_offsets(there).tolist() == [0, 2, 3]


def test_equal_offsets_are_compared_once(device, monkeypatch):
    batches = [offsets_of([2, 0, 1], device) for _ in range(4)]
    for pair in itertools.combinations(batches, 2):
        result = same_offsets(*pair)
        assert (result.item(), result.shape, result.device.type) == (True, (), "cpu")
    assert same_offsets(batches[0], batches[0].clone())
    monkeypatch.setattr(reference, "_compare", lambda *_: pytest.fail("compared again"))
    assert all(same_offsets(*pair) for pair in itertools.permutations(batches, 2))


def test_unequal_offsets_are_named_every_time(device):
    first, second = offsets_of([2, 4, 1], device), offsets_of([2, 3, 2], device)
    for _ in range(2):
        with pytest.raises(ValueError, match="sequence 1 has 4 rows in one batch and 3 in the other"):
            same_offsets(first, second)
    with pytest.raises(ValueError, match="hold 3 and 1 sequences"):
        same_offsets(first, offsets_of([7], device))


@pytest.mark.parametrize("lengths", [MIXED, [0] * 70 + [2] + [0] * 70 + [1], *EDGE_LENGTHS.values()])
def test_row_index(device, lengths):
    pairs = [[sequence, position] for sequence, length in enumerate(lengths) for position in range(length)]
    assert row_index(offsets_of(lengths, device), len(pairs)).T.tolist() == pairs


def test_only_the_plain_function_returns_the_cached_row_index(device):
    offsets = offsets_of([2, 1], device)
    cached = cached_row_index(offsets, 3)
    row_index(offsets, 3).fill_(9)
    assert cached_row_index(offsets, 3) is cached
    assert cached.tolist() == [[0, 0, 1], [0, 1, 0]]
    with pytest.raises(ValueError, match="hold 3 rows"):
        cached_row_index(offsets, 4)


@pytest.mark.parametrize("bad", BAD_OFFSETS, ids=str)
@on_triton
def test_triton_gives_safe_results_for_bad_input(device, tiles, monkeypatch, bad):
    tiles("triton.chunks", ASSERTING={})
    monkeypatch.setattr(checks, "_check_entries", lambda *_: None)
    for name in ("lengths_to_offsets", "copy_offsets", "select_offsets"):
        monkeypatch.setattr(f"njt_kernels.triton.offsets.reference.{name}", lambda *_: None)
    bad = torch.tensor(bad, device=device)
    made = [lengths_to_offsets(bad, 64), copy_offsets(bad, None, 64), select_offsets(bad, bad, 64, 64)[1]]
    assert all(0 <= offsets.min() <= offsets.max() <= 64 for offsets in made)
    assert set(row_index(bad, 64)[0].tolist()) <= {0, 1, 2}


@pytest.mark.parametrize(
    "op", [lengths_to_offsets, copy_offsets, select_offsets, same_offsets, row_index], ids=str
)
def test_ops_are_sound(op):
    offsets = offsets_of([2, 0, 3])
    others = {select_offsets: (torch.tensor([2, 2]), 5), same_offsets: (offsets.clone(),), row_index: (5,)}
    args = offsets, *others.get(op, ())
    torch.library.opcheck(op.op, args)
    on_meta, real = op(*(arg.to("meta") if torch.is_tensor(arg) else arg for arg in args)), op(*args)
    assert on_meta[0].shape == real[0].shape if op is select_offsets else on_meta.shape == real.shape


def test_copy_to_the_meta_device():
    assert copy_offsets(offsets_of([2, 1]), torch.device("meta")).is_meta


@pytest.mark.cuda
def test_no_host_reads():
    lengths, host = torch.tensor([2, 0, 3], device="cuda"), offsets_of([2, 0, 3])
    with no_host_reads():
        scanned, sent = lengths_to_offsets(lengths, 5, 3), copy_offsets(host, lengths.device)
        same_offsets(copy_offsets(scanned), sent)
        index = row_index(scanned, 5)
    assert index[0].tolist() == [0, 0, 2, 2, 2]


@pytest.mark.cuda
@pytest.mark.parametrize(
    "call",
    [
        "lengths_to_offsets(gpu(2, -1))",
        "lengths_to_offsets(gpu(2, 1), 4)",
        "lengths_to_offsets(gpu(2, 5), None, 4)",
        "lengths_to_offsets(gpu(*[2**62] * 5))",
        "copy_offsets(gpu(1, 2))",
        "same_offsets(gpu(0, 1, 3), gpu(0, 2, 3))",
        "select_offsets(gpu(0, 1, 3), gpu(2), 3)",
        "segment_copy(gpu(7, 8), gpu(1), gpu(0, 2), 2)",
    ],
)
def test_bad_entries_on_a_gpu_fail_an_assertion(call):
    """A failed assertion ends the use of the GPU, so each takes a process."""
    process = run_python(
        "import torch, njt_kernels.ops.copy\n"
        "gpu = lambda *entries: torch.tensor(entries, device='cuda')\n"
        f"torch.ops.njt.{call}\n"
        "torch.cuda.synchronize()"
    )
    assert "device-side assert" in process.stderr
