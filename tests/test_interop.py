"""njt.interop: torch.nested, PackedSequence, Arrow and flash-attn's arguments."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence
from torch.testing import assert_close

from njt import JaggedTensor, interop
from tests.support.alone import assert_same_gradients, sequences
from tests.support.layouts import LAYOUTS, assert_same, counting

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
ROWS = [[1, 2], [], [3], [4, 5, 6]]


def assert_same_pieces(found, expected, leaves):
    assert_close(list(found), list(expected))
    weights = [torch.randn_like(each) for each in expected]
    losses = [
        sum((each * w).sum() for each, w in zip(side, weights, strict=True)) for side in (found, expected)
    ]
    assert_same_gradients(*losses, leaves)


def test_a_bare_import_has_the_modules_but_no_optional_library():
    code = (
        "import sys, njt; njt.data.collate, njt.interop.to_arrow, njt.distributed.all_gather;"
        "print({'pyarrow', 'torch._dynamo', 'numba'} & sys.modules.keys())"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == "set()"
    )


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("dim", [1, 2, 3])
def test_nested_shares_values_and_gradients_both_ways(dim, where):
    rows = sequences([2, 0, 4], 3, 5, device=where)
    x = JaggedTensor(rows).movedim(1, dim)
    nested = interop.to_nested(x)
    assert nested.layout == torch.jagged
    assert_close(nested.unbind(), [each.movedim(0, dim - 1) for each in rows])
    back = interop.from_nested(nested)
    assert x.values().data_ptr() == nested.values().data_ptr() == back.values().data_ptr()
    found = interop.from_nested(nested.sin()).unbind()
    assert_same_pieces(found, [each.movedim(0, dim - 1).sin() for each in rows], rows)


def test_nested_tensors_of_one_batch_combine():
    x = counting([2, 0, 3], 2, max_length=9)
    total = interop.to_nested(x) + interop.to_nested(x * 2)
    assert_close(total.to_padded_tensor(0), (x * 3).trim().to_padded())


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_from_nested_takes_both_layouts(layout):
    rows = sequences([2, 0, 4], 3)
    nested = torch.nested.as_nested_tensor(rows, layout=layout)
    x = interop.from_nested(nested)
    assert x.values().data_ptr() == nested.values().data_ptr()
    assert_same_pieces(x.unbind(), rows, rows)
    assert_close(interop.from_nested(nested.chunk(3, -1)[1]).unbind(), [each[:, 1:2] for each in rows])


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(
    ("offsets", "lengths", "spans"),
    [([0, 3, 4, 9], [2, 0, 3], [(0, 2), (3, 3), (4, 7)]), ([2, 3, 7], None, [(2, 3), (3, 7)])],
)
def test_from_nested_skips_gaps(offsets, lengths, spans, where):
    values = torch.randn(9, 2, device=where, requires_grad=True)
    parts = [torch.tensor(each, dtype=torch.int32, device=where) for each in (offsets, lengths) if each]
    x = interop.from_nested(torch.nested.nested_tensor_from_jagged(values, *parts))
    assert_same_pieces(x.unbind(), [values[start:end] for start, end in spans], [values])


@pytest.mark.parametrize(
    ("offsets", "lengths"),
    [([0, 4, 2, 6], None), ([0, 2, 7], None), ([-2, 2, 6], None), ([0, 4, 6], [2, 3]), ([0, 4, 6], [2, -1])],
)
def test_from_nested_refuses_bad_structure(offsets, lengths):
    parts = [torch.tensor(each) for each in (offsets, lengths) if each]
    with pytest.raises((ValueError, IndexError), match=r"(offsets|starts|lengths)\[\d\]"):
        interop.from_nested(torch.nested.nested_tensor_from_jagged(torch.ones(6), *parts))


def test_from_nested_refuses_two_ragged_dims():
    with pytest.raises(ValueError, match="differ only in their first dim"):
        interop.from_nested(torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(3, 2)]))


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("lengths", [[2, 5, 1, 5, 3], [1], [2, 2]])
def test_packed_sequences_run_through_an_lstm(lengths, where):
    rows, lstm = (
        sequences(lengths, 3, device=where),
        nn.LSTM(3, 4, bidirectional=True).to(where, torch.float64),
    )
    packed = interop.to_packed(JaggedTensor(rows, max_length=8))
    assert_close(unpack_sequence(packed), rows)
    output, (last, _) = lstm(packed)
    assert_close(last, torch.stack([lstm(each)[1][0] for each in rows], 1))
    assert_same_pieces(interop.from_packed(output).unbind(), [lstm(each)[0] for each in rows], rows)


@pytest.mark.parametrize(("lengths", "is_sorted"), [([2, 5, 1, 5], False), ([4, 2, 2], True)])
def test_from_packed_restores_the_order(lengths, is_sorted):
    rows = sequences(lengths, 3)
    assert_same_pieces(interop.from_packed(pack_sequence(rows, is_sorted)).unbind(), rows, rows)


@pytest.mark.parametrize(
    ("sizes", "ranks", "message"),
    [
        ([1, 3], None, "never rise"),
        ([5, -1], None, "positive"),
        ([2, 1], None, "sum to 3"),
        ([2**62, 2**62, 2**62, 2**62, 4], None, "sum to"),
        ([2, 2], [0, 0], "must order 2"),
        ([2, 2], [0, 1, 2], "must order 2"),
    ],
)
def test_from_packed_refuses_bad_structure(sizes, ranks, message):
    with pytest.raises(ValueError, match=message):
        interop.from_packed(
            PackedSequence(torch.ones(4), torch.tensor(sizes), None, ranks and torch.tensor(ranks))
        )


@pytest.mark.parametrize(
    ("name", "message"), [("ids", "sequence 1 is empty"), ("no sequences", "at least one")]
)
def test_to_packed_refuses_empty_sequences(name, message):
    with pytest.raises(ValueError, match=message):
        interop.to_packed(LAYOUTS[name]())


def test_to_varlen_gives_rows_of_heads_in_either_layout():
    x = counting([2, 0, 5], 4, 8)
    for each in (x, x.transpose(1, 2)):
        values, cu_seqlens, max_seqlen = interop.to_varlen(each)
        assert (values.shape, values.data_ptr(), max_seqlen) == ((7, 4, 8), x.values().data_ptr(), 5)
        assert_close(cu_seqlens, torch.tensor([0, 2, 2, 7], dtype=torch.int32))
        assert_same(each.with_values(values * 2), each * 2)


def test_to_varlen_compiles():
    compiled = torch.compile(lambda x: tuple(interop.to_varlen(x)), backend="aot_eager", fullgraph=True)
    for x in (counting([2, 0, 5], 4), counting([3, 9], 4)):
        assert_close(compiled(x), tuple(interop.to_varlen(x)))


def test_to_varlen_never_wraps():
    with pytest.raises(OverflowError, match="int32"):
        interop.to_varlen(JaggedTensor.from_lengths(torch.empty(2**31, 0), [2**30, 2**30]))


@pytest.mark.parametrize("convert", [interop.to_nested, interop.to_packed, interop.to_varlen])
def test_other_layouts_and_types_are_refused(convert):
    with pytest.raises(TypeError, match="takes a JaggedTensor"):
        convert(torch.ones(2, 3))
    with pytest.raises((ValueError, NotImplementedError), match=r"jagged \(B=3, 2, T=5, S=5\)"):
        convert(LAYOUTS["self scores"]())


@pytest.mark.parametrize("convert", [interop.from_nested, interop.from_packed])
def test_a_dense_tensor_is_no_source(convert):
    with pytest.raises(TypeError, match="got Tensor"):
        convert(torch.ones(2, 3))


@pytest.fixture
def pa():
    return pytest.importorskip("pyarrow")


@pytest.mark.parametrize("kind", ["list_", "large_list", "list_view"])
def test_every_slice_and_chunking_of_a_column(pa, kind):
    column = pa.array(ROWS, getattr(pa, kind)(pa.int32()))
    for start in range(5):
        for end in range(start, 5):
            x = interop.from_arrow(column[start:end])
            assert (x.dtype, x.tolist()) == (torch.int32, ROWS[start:end])
            chunked = pa.chunked_array([column[end:], column[:0], column[start:end]])
            assert interop.from_arrow(chunked).tolist() == ROWS[end:] + ROWS[start:end]
    assert interop.from_arrow(pa.chunked_array([], column.type)).shape == (0, 0)


def test_arrow_shares_values_both_ways(pa):
    column = pa.array(ROWS)
    assert interop.from_arrow(column[2:]).values().data_ptr() == column.values.buffers()[1].address + 2 * 8
    x = counting([2, 0, 3], 4)
    assert interop.to_arrow(x).buffers()[-1].address == x.values().data_ptr()
    assert interop.from_arrow(interop.to_arrow(x)).values().data_ptr() == x.values().data_ptr()


@pytest.mark.parametrize("shape", [(), (2,), (2, 3), (0,)])
@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.uint16, torch.int64, torch.half, torch.double]
)
def test_arrow_round_trip(pa, dtype, shape):
    x = counting([2, 0, 3], *shape, dtype=dtype)
    column = interop.to_arrow(x)
    column.validate(full=True)
    assert column.to_pylist() == x.tolist()
    for start in (0, 1, 3):
        back = interop.from_arrow(column[start:])
        assert (back.dtype, back.shape[2:], back.tolist()) == (dtype, shape, x.tolist()[start:])


def test_to_arrow_takes_strided_values_that_need_a_gradient(pa):
    x = LAYOUTS["trainable"]()[..., ::2]
    assert interop.to_arrow(x).to_pylist() == x.tolist()


def test_parquet_row_groups(pa, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    features = [[[0.5 * each, 1.0] for each in row] for row in ROWS]
    table = pa.table({"ids": interop.to_arrow(JaggedTensor(ROWS)), "features": features})
    parquet.write_table(table, tmp_path / "rows.parquet", row_group_size=3)
    table = parquet.read_table(tmp_path / "rows.parquet")
    assert interop.from_arrow(table["ids"]).tolist() == ROWS
    assert interop.from_arrow(table["features"][1:]).tolist() == features[1:]


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_mapped_file_is_shared_only_on_request(pa, tmp_path):
    table, path = pa.table({"ids": ROWS}), str(tmp_path / "rows.arrow")
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write(table)
    column = pa.ipc.open_file(pa.memory_map(path)).read_all()["ids"]
    assert interop.from_arrow(column).add_(1).tolist() == [[2, 3], [], [4], [5, 6, 7]]
    shared = interop.from_arrow(column, share_read_only=True)
    assert (shared.values().data_ptr(), shared.tolist()) == (column.chunk(0).buffers()[-1].address, ROWS)


def test_extension_types_and_untyped_empty_lists(pa):
    storage = pa.array(ROWS)
    column = pa.ExtensionArray.from_storage(pa.opaque(storage.type, "rows", "test"), storage)
    assert interop.from_arrow(column).tolist() == ROWS
    assert interop.from_arrow(pa.array([[], []])).tolist() == [[], []]
    assert np.isnan(interop.from_arrow(pa.array([[np.nan]])).item())


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1], [], None, [2]], "row 5 holds a null"),
        ([[1], [], [None, 3], [2]], "row 5 holds a null"),
        ([[[1, 2]], [], [[3, 4], None], []], "row 5 holds a null"),
        ([[[1, 2]], [], [[3, 4], [5, None]], []], "row 5 holds a null"),
        ([[[1, 2]], [], [[3, 4], [5]], []], "row 5 holds a list of 1 after lists of 2"),
    ],
)
def test_a_bad_row_is_named_and_one_outside_the_slice_is_ignored(pa, rows, message):
    column = pa.array(rows)
    with pytest.raises(ValueError, match=message):
        interop.from_arrow(pa.chunked_array([column[:2], column[:1], column]))
    assert interop.from_arrow(column[:2]).tolist() == rows[:2]


def test_what_arrow_and_torch_do_not_share_is_refused(pa):
    for column in (pa.array([1]), pa.array([["a"]]), pa.array([[{"a": 1}]]), pa.table({"a": ROWS}), ROWS):
        with pytest.raises(TypeError, match="from_arrow takes"):
            interop.from_arrow(column)
    with pytest.raises(TypeError, match="bfloat16"):
        interop.to_arrow(LAYOUTS["wide"]())
    with pytest.raises(ValueError, match="permute or view"):
        interop.to_arrow(LAYOUTS["heads"]())
