"""torch.export and AOTInductor on modules that build a JaggedTensor, and the code that Inductor generates."""

import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close

from njt import JaggedTensor
from tests.support.movement import run_python


class Encoder(torch.nn.Module):
    def __init__(self, max_length=None):
        super().__init__()
        self.layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.max_length = max_length

    def forward(self, values, lengths):
        x = self.layer(JaggedTensor.from_lengths(values, lengths, max_length=self.max_length))
        return x.values(), x.sum(1), x.sin().to_padded()


class Features(torch.nn.Module):
    def forward(self, values, lengths):
        ops = torch.ops.njt
        values, lengths = ops.jagged_index_select(values, lengths, lengths.argsort(stable=True) // 2)
        offsets = ops.asynchronous_complete_cumsum(lengths)
        return ops.jagged_to_padded_dense(ops.jagged_softmax(values, offsets, 4)[0], [offsets], [5], -1.0)


def inputs(*lengths):
    return torch.randn(sum(lengths), 8), torch.tensor(lengths)


def exported(model, **options):
    any_size = {0: torch.export.Dim.DYNAMIC}
    return torch.export.export(model.eval(), inputs(2, 3, 4), dynamic_shapes=[any_size] * 2, **options)


def assert_runs_other_batches(found, model):
    for batch in (inputs(7, 1, 6, 3), inputs(0, 12), inputs(2, 2, 2, 2, 2, 9)):
        assert_close(found(*batch), model(*batch))


MODELS = {"encoder": Encoder, "bounded encoder": lambda: Encoder(12), "features": Features}


@pytest.mark.parametrize("name", MODELS)
def test_export_saves_loads_and_runs_on_other_lengths(name, tmp_path):
    model = MODELS[name]()
    program = exported(model)
    torch.export.save(program, tmp_path / "model.pt2")
    for each in (torch.export.load(tmp_path / "model.pt2"), program.run_decompositions()):
        assert_runs_other_batches(each.module(), model)
        with pytest.raises(ValueError, match="the lengths sum to 5"):
            each.module()(torch.randn(6, 8), torch.tensor([2, 3]))


@pytest.mark.slow
def test_a_fresh_process_needs_only_the_import(tmp_path):
    model, batch = Encoder(), inputs(7, 1, 6, 3)
    torch.export.save(exported(model), tmp_path / "model.pt2")
    torch.save((batch, model(*batch)), tmp_path / "data.pt")
    process = run_python(
        "import torch, njt\n"
        f"batch, expected = torch.load({str(tmp_path / 'data.pt')!r})\n"
        f"program = torch.export.load({str(tmp_path / 'model.pt2')!r})\n"
        "with torch.inference_mode():\n"
        "    torch.testing.assert_close(program.module()(*batch), expected)"
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_aot_inductor(name, tmp_path):
    model, path = MODELS[name](), str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(exported(model), package_path=path)
    assert_runs_other_batches(torch._inductor.aoti_load_package(path), model)


def fused(function, *arguments):
    """The ops of njt that the generated code calls, and how many floating buffers it allocates."""
    torch.compiler.reset()
    with torch._inductor.config.patch(fx_graph_cache=False):
        found, (code,) = run_and_get_code(torch.compile(function, fullgraph=True), *arguments)
    results = found, function(*arguments)
    assert_close(*(each.values() if isinstance(each, JaggedTensor) else each for each in results))
    buffers = re.findall(r"= empty_strided_cpu\(\((?![^)]*\b0\)).*torch\.float32\)", code)
    return set(re.findall(r"= torch\.ops\.njt\.(\w+)", code)), len(buffers)


@pytest.mark.parametrize("dim", [0, 2])
def test_a_selection_is_not_written_out(dim):
    def function(x, dim, index, y):
        return torch.index_select(x, dim, index) * y + 17

    x, index = JaggedTensor.from_lengths(*inputs(2, 5, 4)), torch.tensor([2, 0, 2, 1])
    selected = torch.index_select(x, dim, index)
    for y in (torch.randn(selected.shape), torch.randn_like(selected)):
        called, buffers = fused(function, x, dim, index, y)
        assert not called & {"segment_copy", "combine", "unpad"}
        assert buffers == 1


def test_pointwise_work_joins_the_padding():
    called, buffers = fused(
        lambda x: x.sin().to_padded(-1.0) * 2, JaggedTensor.from_lengths(*inputs(2, 5, 4))
    )
    assert "pad" not in called
    assert buffers == 1


def test_pointwise_work_joins_the_unpadding():
    def function(padded, lengths):
        return JaggedTensor.from_padded(padded.cos(), lengths) * 2

    called, buffers = fused(function, torch.randn(3, 5, 8), torch.tensor([2, 5, 4]))
    assert "unpad" not in called
    assert buffers == 1
