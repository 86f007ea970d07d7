"""Every registered op under inference mode, TorchScript, fake and meta tensors, and torch.compile."""

import io
import uuid

import pytest
import torch
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from njt_kernels import fingerprint
from tests.support.fbgemm_samples import NEED_WHOLE_OFFSETS, assert_same, on_tensors, with_gradients
from tests.support.movement import no_host_reads, run_python
from tests.support.primitive_samples import REGISTERED, arguments_of

every_op = pytest.mark.parametrize("name", REGISTERED)
# The size of their result depends on data, and they take no hint of it.
NO_HINT = ("jagged_slice", "masked_select_jagged_1d")
# The position of the hint of each op that may go without one, and what stands for none.
HINTS = {
    "dense_to_jagged": (2, None),
    "dense_to_jagged_forward": (2, None),
    "jagged_index_select": (3, None),
    "keyed_jagged_index_select_dim1": (6, None),
    "lengths_range": (1, None),
    "permute_1D_sparse_data": (4, None),
    "permute_2D_sparse_data": (4, None),
    "reorder_batched_ad_indices": (6, -1),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def op_of(name):
    return getattr(torch.ops.njt, name).default


def hinted(name, seed=0):
    return arguments_of(name, seed, "hints", "cut", *["loose"] * (name not in NEED_WHOLE_OFFSETS))


def unhinted(name, seed=0):
    arguments = list(hinted(name, seed))
    if name == "reorder_batched_ad_indices" and not arguments[5]:
        return unhinted(name, seed + 100)
    if name in HINTS:
        arguments[HINTS[name][0]] = HINTS[name][1]
    return arguments


def outcome(name, function, arguments):
    """The results and gradients. Attention has no second derivative, and its logsumexp no first."""
    if name == "attention_backward":
        return function(*arguments)
    return with_gradients((lambda *each: function(*each)[0]) if name == "attention" else function, arguments)


def compiled(name, **options):
    op = op_of(name)
    return torch.compile(lambda *arguments: op(*arguments), **options)


def described(results):
    return [(each.shape, each.dtype) for each in tree_leaves(results) if each is not None]


@every_op
def test_inference_mode(name):
    arguments = hinted(name)
    expected = op_of(name)(*arguments)
    with torch.inference_mode():
        assert_same(op_of(name)(*arguments), expected)
        assert_same(op_of(name)(*on_tensors(torch.clone, arguments)), expected)


@every_op
@pytest.mark.skipif(not hasattr(torch.jit, "save"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_saved_and_reloaded_torchscript(name):
    parameters = op_of(name)._schema.arguments
    declared = ", ".join(f"{each.name}: {each.type.annotation_str}" for each in parameters)
    # Modules of one class share their methods.
    module, file = type(name, (torch.jit.ScriptModule,), {})(), io.BytesIO()
    module.define(
        f"def forward(self, {declared}):\n"
        f"    return torch.ops.njt.{name}({', '.join(each.name for each in parameters)})\n"
    )
    torch.jit.save(module, file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    # TorchScript profiles its first runs, and then runs an optimised graph.
    for seed in range(3):
        arguments = hinted(name, seed)
        with torch.inference_mode():
            assert_same(loaded(*arguments), op_of(name)(*arguments))


@every_op
@pytest.mark.parametrize(
    "checks",
    [
        pytest.param(("test_schema", "test_autograd_registration", "test_faketensor"), id="eager"),
        pytest.param("test_aot_dispatch_dynamic", id="traced", marks=pytest.mark.slow),
    ],
)
def test_opcheck(name, checks):
    # opcheck adds the results up in the dtype of the first, which for a permutation is that of the lengths.
    is_summable = not (name.startswith("permute_") and checks == "test_aot_dispatch_dynamic")
    gradient = is_summable and name != "attention_backward"
    arguments = on_tensors(
        lambda each: each.requires_grad_(gradient and each.is_floating_point()), hinted(name)
    )
    torch.library.opcheck(op_of(name), arguments, test_utils=checks)


@pytest.mark.parametrize("name", [name for name in REGISTERED if name not in NO_HINT])
def test_meta_device(name):
    for seed in range(3):
        arguments = hinted(name, seed)
        found = op_of(name)(*on_tensors(lambda each: each.to("meta"), arguments))
        assert described(found) == described(op_of(name)(*arguments))


@pytest.mark.parametrize("name", [*HINTS, *NO_HINT])
def test_a_size_that_depends_on_data_is_an_unbacked_symbol(name):
    arguments = unhinted(name)
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        results = op_of(name)(*on_tensors(mode.from_tensor, arguments))
    assert any(free_unbacked_symbols(each.shape) for each in tree_leaves(results) if each is not None)


@every_op
def test_compiles_whole(name):
    function, arguments = compiled(name, backend="aot_eager", fullgraph=True), hinted(name)
    assert_same(outcome(name, function, arguments), outcome(name, op_of(name), arguments))


@every_op
@pytest.mark.slow
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_inductor_with_dynamic_sizes(name, place):
    function = compiled(name, fullgraph=True, dynamic=True)
    for seed in range(2):
        arguments = on_tensors(lambda each: each.to(place), hinted(name, seed))
        assert_same(outcome(name, function, arguments), outcome(name, op_of(name), arguments))


@pytest.mark.parametrize("name", HINTS)
@pytest.mark.parametrize("fullgraph", [True, False])
def test_compiles_without_a_hint(name, fullgraph):
    function, arguments = compiled(name, backend="aot_eager", fullgraph=fullgraph), unhinted(name)
    assert_same(with_gradients(function, arguments), with_gradients(op_of(name), arguments))


@pytest.mark.cuda
@pytest.mark.parametrize("name", [name for name in REGISTERED if name not in NO_HINT])
def test_a_hint_removes_the_host_read(name):
    arguments = on_tensors(torch.Tensor.cuda, hinted(name))
    with no_host_reads():
        found = op_of(name)(*arguments)
    assert_same(found, op_of(name)(*hinted(name)), atol=1e-4, rtol=1e-4)


def test_the_disk_cache_does_not_outlive_the_source(monkeypatch):
    """A cached graph holds the op's composition, though the op's arguments have no room for a version."""

    def misses():
        torch.compiler.reset()
        counters.clear()
        compiled("asynchronous_complete_cumsum", fullgraph=True)(torch.tensor([2, 3]))
        return counters["aot_autograd"]["autograd_cache_miss"]

    misses()
    assert misses() == 0
    version = uuid.uuid4().hex
    monkeypatch.setattr(fingerprint, "source_hash", lambda *packages: version)
    assert (misses(), misses()) == (1, 0)


@pytest.mark.slow
def test_the_first_graph_of_a_process_has_the_source_in_its_key():
    code = (
        "import torch, njt, njt_kernels.fingerprint\n"
        "njt_kernels.fingerprint.source_hash = lambda *packages: {!r}\n"
        "torch.compile(lambda t: torch.ops.njt.asynchronous_complete_cumsum(t))(torch.tensor([2, 3]))\n"
        "print(torch._dynamo.utils.counters['aot_autograd']['autograd_cache_miss'])"
    )
    old, new = uuid.uuid4().hex, uuid.uuid4().hex
    assert [run_python(code.format(each)).stdout for each in (old, old, new)] == ["1\n", "0\n", "1\n"]
