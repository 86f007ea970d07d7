"""Files, pickles, copies and shared memory."""

import copy
import io
import os
import pickle
import pickletools
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.multiprocessing as mp
from torch import nn
from torch.testing import assert_close

import njt
from njt import JaggedTensor
from tests.support.layouts import LAYOUTS, assert_same, counting

# Written once by format 1. Never write it again: a new format gets a file of its own.
FORMAT_1 = Path(__file__).parent / "fixtures" / "format_1.pt"


def saved(batch, **options):
    file = io.BytesIO()
    torch.save(batch, file, **options)
    return file.getvalue()


def reloaded(batch, **options):
    return torch.load(io.BytesIO(saved(batch)), **options)


ROUND_TRIPS = {
    "torch": reloaded,
    "old torch format": lambda x: torch.load(
        io.BytesIO(saved(x, _use_new_zipfile_serialization=False)), weights_only=False
    ),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
}


@pytest.mark.parametrize("trip", ROUND_TRIPS)
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_comes_back(name, trip):
    x = LAYOUTS[name]()
    back = ROUND_TRIPS[trip](x)
    assert_same(back, x)
    assert back.is_contiguous() == x.is_contiguous()
    assert_same((back * x).detach(), (x * x).detach())


def test_format_1_opens():
    stored = torch.load(FORMAT_1)
    assert stored["ids"].tolist() == [[0, 1], [], [2, 3, 4]]
    assert len(stored) == 14
    for name, x in stored.items():
        assert_same(x, LAYOUTS[name]())


def test_a_fresh_process_loads_with_default_arguments(tmp_path):
    torch.save({"x": JaggedTensor([[1, 2], [3]])}, tmp_path / "batch.pt")
    code = "import sys, torch, njt; print(torch.load(sys.argv[1])['x'].tolist())"
    output = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "batch.pt"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert output.stdout.strip() == "[[1, 2], [3]]"


def test_a_file_names_no_module_of_the_package():
    stream = pickletools.genops(pickle.dumps(LAYOUTS["cross scores"](), protocol=2))
    names = {argument for op, argument, _ in stream if op.name == "GLOBAL" and "njt" in argument}
    assert names == {"njt _rebuild_offsets", "njt _rebuild_tensor"}


@pytest.mark.parametrize("select", [lambda x: x[3:5], lambda x: x[..., :2], lambda x: x[:2].transpose(1, 2)])
def test_a_slice_is_stored_without_the_rest(select):
    x = counting([10] * 100, 256)
    assert len(saved(select(x))) < x.nbytes / 20
    assert len(pickle.dumps(select(x))) < x.nbytes / 20
    assert_same(reloaded(select(x)), select(x))
    assert copy.deepcopy(select(x)).values().untyped_storage().nbytes() == select(x).nbytes


def test_absent_elements_are_not_written():
    scores = LAYOUTS["cross scores"]() * 0 + 1234.5
    assert saved(scores).count(np.float32(1234.5).tobytes()) == scores.numel()


@pytest.mark.parametrize("trip", ROUND_TRIPS)
def test_a_conjugate_view_keeps_its_numbers(trip):
    x = JaggedTensor([[1 + 2j], [3j, 4]]).conj()
    assert ROUND_TRIPS[trip](x).tolist() == [[1 - 2j], [-3j, 4]]


@pytest.mark.parametrize("trip", ["torch", "pickle", "deepcopy"])
def test_shared_offsets_stay_shared_and_values_are_independent(trip):
    x = counting([2, 1])
    first, second, again = ROUND_TRIPS[trip]([x, x * 2, x])
    assert first.offsets() is second.offsets()
    assert again is first
    first.add_(1)
    assert (x.tolist(), first.tolist()) == ([[0, 1], [2]], [[1, 2], [3]])


def test_a_shallow_copy_of_a_slice_shares_its_values():
    x = counting([2, 1])[..., None].repeat(1, 1, 2)
    copy.copy(x[..., :1]).fill_(7)
    assert x.tolist() == [[[7, 0], [7, 1]], [[7, 2]]]


def test_a_result_with_history_loads_as_a_leaf_and_refuses_deepcopy():
    y = LAYOUTS["trainable"]() * 2
    back = reloaded(y)
    back.sum().backward()
    assert_same(back.grad, torch.ones_like(y))
    with pytest.raises(RuntimeError, match="only graph leaves"):
        copy.deepcopy(y)


def test_deepcopy_takes_the_gradient_and_attributes():
    x = LAYOUTS["trainable"]()
    x.square().sum().backward()
    x.note = ["a"]
    twin = copy.deepcopy(x)
    assert_same(twin.grad, x.grad)
    assert twin.note == x.note and twin.note is not x.note and twin.grad is not x.grad


@pytest.mark.parametrize("trip", ["torch", "deepcopy"])
def test_a_module_keeps_its_jagged_parameters_and_buffers(trip):
    def module(scale):
        result = nn.Module()
        result.prompts = nn.Parameter(counting([2, 1], 3) * scale)
        result.register_buffer("ids", counting([1, 3], dtype=torch.int64) * scale)
        return result

    source, target = module(1), module(0)
    assert isinstance(ROUND_TRIPS[trip](source.prompts), nn.Parameter)
    target.load_state_dict(ROUND_TRIPS[trip](source.state_dict()))
    assert_same(target.prompts, source.prompts)
    assert_same(target.ids, source.ids)


def test_mmap_and_inference_mode(tmp_path):
    x = LAYOUTS["features"]()
    with torch.inference_mode():
        torch.save(x * 1, tmp_path / "x.pt")
        assert_same(torch.load(tmp_path / "x.pt", mmap=True) + x, x * 2)


@pytest.mark.parametrize("where", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["wide", "cross scores"])
def test_map_location_moves_values_and_offsets(name, where):
    x = LAYOUTS[name]()
    back = reloaded(x, map_location=where)
    assert (back.device.type, back.offsets().device.type, back.shape) == (where, where, x.shape)
    if where != "meta":
        assert_same(reloaded(back, map_location="cpu"), x)
        assert reloaded(back).device == back.device


def double(inbox, outbox):
    x = inbox.get()
    x.mul_(2)
    outbox.put(x.sum(1).tolist())


def test_another_process_sees_the_same_memory():
    x = counting([2, 0, 3])
    assert not x.is_shared()
    assert x.share_memory_() is x and x.is_shared()
    context = mp.get_context("fork")
    inbox, outbox = context.SimpleQueue(), context.Queue()
    process = context.Process(target=double, args=(inbox, outbox), daemon=True)
    process.start()
    inbox.put(x)
    assert outbox.get(timeout=60) == [2, 0, 18]
    process.join()
    assert x.tolist() == [[0, 2], [], [4, 6, 8]]


def test_a_gradient_cannot_cross_processes():
    with pytest.raises(RuntimeError, match="detach"):
        mp.SimpleQueue().put(LAYOUTS["trainable"]() * 2)


class Call:
    """Is stored as a call of `function`."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def offsets(*entries):
    return Call(njt._rebuild_offsets, np.array(entries, "<i8").tobytes())


def written_by_hand(version=1, **changes):
    record = {
        "values": torch.arange(6.0),
        "dims": "b t",
        "offsets": (offsets(0, 2, 3, 6),),
        "max_lengths": (3,),
        "contiguous": True,
        "requires_grad": False,
        "parameter": False,
    }
    return Call(njt._rebuild_tensor, version, record | changes)


def test_the_documented_format_loads():
    assert reloaded(written_by_hand()).tolist() == [[0, 1], [2], [3, 4, 5]]


SCORES = {"values": torch.zeros(6, 2), "dims": "b t s", "max_lengths": (3, 2)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "format 2.*upgrade njt"),
        ({"extra": 1}, "must have the fields"),
        ({"values": [1.0]}, "values must be a Tensor"),
        ({"values": torch.zeros(6).to_sparse()}, "must be a dense tensor"),
        ({"values": torch.zeros(5)}, "6 rows in all.*5 rows"),
        ({"values": torch.zeros(())}, "does not fit values of 0 dims"),
        ({"values": torch.arange(6), "requires_grad": True}, "cannot require a gradient"),
        ({"offsets": (offsets(0, 4, 2, 6),)}, r"offsets\[2\] is 2"),
        ({"offsets": (offsets(1, 2, 3, 6),)}, "must start at 0"),
        ({"offsets": (offsets(0, 2**63 - 1, -(2**63), 6),)}, "must not decrease"),
        ({"offsets": (Call(njt._rebuild_offsets, b"abc"),)}, "int64 entries"),
        ({"offsets": (torch.tensor([0, 2, 3, 6]),)}, "must come from"),
        ({"offsets": ()}, "needs 1 of offsets"),
        ({"max_lengths": (2,)}, "sequence 2 has 3 rows"),
        ({"max_lengths": (3.0,)}, "not a max_length"),
        ({"max_lengths": (2**62,)}, "overflows"),
        *(({"dims": dims}, "not a layout") for dims in ("", "b b", "t d", "b x", "b  t", "b ts", "b t s s")),
        ({"dims": "b t d"}, "does not fit"),
        (SCORES, "needs 2 of offsets"),
        (SCORES | {"offsets": (offsets(0, 2, 3, 6), offsets(0, 2))}, "hold 3 and 1 sequences"),
        (SCORES | {"offsets": (offsets(0, 2, 3, 6),) * 2}, "more than max_length=2"),
        (SCORES | {"offsets": (offsets(0, 2, 3, 6),) * 2, "max_lengths": (3, 3)}, "values have 2"),
    ],
)
def test_a_bad_record_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        reloaded(written_by_hand(**changes))


def test_random_offsets_load_as_written_or_are_refused():
    generator, loaded = random.Random(0), 0
    for _ in range(200):
        entries = [0, 2, 3, 6]
        entries[generator.randrange(4)] = generator.choice([-1, 0, 1, 2, 3, 4, 6, 7, 2**40])
        stored = written_by_hand(offsets=(offsets(*entries),), max_lengths=(4,))
        steps = np.diff(entries)
        if (entries[0], entries[-1]) == (0, 6) and steps.min() >= 0 and steps.max() <= 4:
            assert_close(reloaded(stored).unbind(), torch.arange(6.0).split(steps.tolist()))
            loaded += 1
        else:
            with pytest.raises(ValueError, match="invalid stored JaggedTensor"):
                reloaded(stored)
    assert 20 < loaded < 180
