"""Whole models, unmodified, beside padding and beside the same models rewritten by hand."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks import harness, rewrites
from benchmarks.harness import Case
from njt import JaggedTensor

main_job = importlib.import_module("tutorials.2_pretrained_encoder")


def _fifth_real(batch: int, longest: int) -> list[int]:
    """Log-normal lengths that fill a fifth of the padded batch, to within a hundredth."""
    while True:
        lengths = harness.lengths("lognormal", batch, longest).clamp(min=2)
        if abs(lengths.sum() / (batch * longest) - 0.2) < 0.01:
            return lengths.tolist()


def _gradients(loss: Callable[[], Tensor], model: torch.nn.Module) -> harness.Call:
    """A training step, less the optimiser. Two gradients stand for all in the check of agreement."""
    parameters = list(model.parameters())
    return lambda: torch.autograd.grad(loss(), parameters)[:: len(parameters) - 1]


def _report_memory(work: str, measure: Callable[[Any], int], calls: dict[str, Any]) -> None:
    sizes = {name: measure(call) for name, call in calls.items()}
    figures = "; ".join(
        f"{name} {size / 1e6:.0f} MB ({size / sizes['njt']:.1f}x)" for name, size in sizes.items()
    )
    print(f"{work}: {figures}", file=sys.stderr)


def _saved_for_backward(loss: Callable[[], Tensor], model: torch.nn.Module | None = None) -> int:
    """The bytes of activations that the forward pass keeps."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss()
    for parameter in model.parameters() if model else ():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storages.values())


def _minilm(device: torch.device) -> Iterator[Case]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(main_job.MODEL)
    model = transformers.AutoModel.from_pretrained(main_job.MODEL).to(device).eval()
    texts = main_job.python_documentation()
    tokens = tokenizer(texts, truncation=True, max_length=main_job.MAX_TOKENS)["input_ids"]
    by_length = torch.tensor([len(each) for each in tokens]).argsort()

    def padded(batch: list[list[int]]) -> Tensor:
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for each in batch], True).to(device)
        mask = ids != 0
        return (model(ids, mask).last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def rewritten(batch: list[list[int]]) -> Tensor:
        ids, positions, lengths = rewrites.pack(batch, device)
        rows = rewrites.bert(model, ids, positions, rewrites.attention_in_a_loop(lengths))
        return torch.stack([each.mean(0) for each in rows.split(lengths)])

    def jagged(batch: list[list[int]], run: Any = model) -> Tensor:
        return run(JaggedTensor(batch, device=device)).last_hidden_state.mean(1)

    @torch.inference_mode()
    def embed(function: Callable[..., Tensor], size: int = 64, sequences: Any = tokens) -> Tensor:
        return torch.cat(
            [function(sequences[start : start + size]) for start in range(0, len(sequences), size)]
        )

    ours, padding = functools.partial(embed, jagged), functools.partial(embed, padded)
    if not (ours() - padding()).abs().max() <= 1e-4:
        raise AssertionError("the embeddings differ by more than 1e-4")
    _report_memory(
        "MiniLM, peak", lambda call: main_job.peak_memory(call, device), {"njt": ours, "padding": padding}
    )
    peers = {
        "padding": padding,
        "sorted": lambda: embed(padded, 64, [tokens[i] for i in by_length])[by_length.argsort()],
        "one at a time": functools.partial(embed, padded, 1),
        "rewritten": functools.partial(embed, rewritten),
    }
    slots = sum(64 * max(map(len, tokens[start : start + 64])) for start in range(0, len(tokens), 64))
    shape = f"256 paragraphs, 64 a batch, {sum(map(len, tokens)) / slots:.0%} real"
    yield Case("MiniLM", shape, ours, peers, target=0.95)
    compiled = functools.partial(embed, functools.partial(jagged, run=torch.compile(model, fullgraph=True)))
    yield Case("MiniLM, compiled", shape, compiled, {"rewritten": peers["rewritten"]}, target=1)


def _llama(device: torch.device) -> Iterator[Case]:
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=2048, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config).to(device)
    batch, longest = (32, 256) if device.type == "cpu" else (256, 1024)
    sequences = [torch.randint(1, 2048, (length,)).tolist() for length in _fifth_real(batch, longest)]
    ids = JaggedTensor(sequences, device=device)
    dense, mask, labels = ids.to_padded(), ids.mask(), ids.to_padded(-100)
    packed, positions, lengths = rewrites.pack(sequences, device)
    losses = {
        "njt": lambda: model(ids, labels=ids).loss,
        "padding": lambda: model(dense, mask, labels=labels).loss,
        "rewritten": lambda: rewrites.llama_loss(
            model, packed, positions, rewrites.attention_in_a_loop(lengths)
        ),
    }
    _report_memory("Llama, activations", lambda loss: _saved_for_backward(loss, model), losses)
    steps, shape = {name: _gradients(loss, model) for name, loss in losses.items()}, f"{batch} x {longest}"
    yield Case("Llama step", f"{shape}, a fifth real", steps.pop("njt"), steps, target=0.95)
    if device.type == "cpu":
        compiled = torch.compile(model, fullgraph=True)
        ours = _gradients(lambda: compiled(ids, labels=ids).loss, model)
        yield Case(
            "Llama step, compiled",
            f"{shape}, a fifth real",
            ours,
            {"rewritten": steps["rewritten"]},
            target=1,
        )

    full = torch.randint(1, 2048, (batch // 4, longest), device=device)
    steps = [
        _gradients(lambda x=x: model(x, labels=x).loss, model) for x in (JaggedTensor.from_padded(full), full)
    ]
    yield Case(
        "Llama step", f"{batch // 4} x {longest}, no padding", steps[0], {"dense": steps[1]}, target=0.95
    )


def _attention_by_hand(device: torch.device) -> Iterator[Case]:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        future = torch.ones(q.size(2), q.size(2), dtype=torch.bool, device=device).triu(1)
        return ((q @ k.mT * q.size(3) ** -0.5).masked_fill(future, -torch.inf).softmax(-1) @ v).transpose(
            1, 2
        )

    for batch, longest, heads, width in ((32, 256, 4, 64), (64, 128, 8, 32)):
        batch *= 1 if device.type == "cpu" else 32
        lengths = _fifth_real(batch, longest)
        rows = [torch.randn(sum(lengths), heads, width, device=device, requires_grad=True) for _ in range(3)]
        jagged = JaggedTensor.from_lengths(rows[0], lengths)
        padded = [jagged.with_values(each).to_padded().detach().requires_grad_() for each in rows]
        weights = jagged.with_values(torch.randn_like(rows[0]))
        # Causal queries never see the padding, so the padded code needs no other mask.
        inputs = {
            "njt": ([jagged.with_values(each) for each in rows], weights),
            "padding": (padded, weights.to_padded()),
        }
        losses = {name: functools.partial(attend, *each) for name, (each, _) in inputs.items()}
        shape = f"{batch} x {longest}, {heads} heads of {width}, a fifth real"
        _report_memory(f"attention by hand, {shape}, activations", _saved_for_backward, losses)

        def step(qkv: list[Tensor], weights: Tensor) -> Tensor:
            return torch.stack([each.sum(1) for each in torch.autograd.grad(attend(*qkv), qkv, weights)])

        steps = {name: functools.partial(step, *each) for name, each in inputs.items()}
        yield Case("attention by hand, step", shape, steps.pop("njt"), steps, target=3)


def _compiled_encoder(device: torch.device) -> Iterator[Case]:
    model = rewrites.Encoder(width=768, heads=12, layers=4).to(device, torch.bfloat16)
    lengths = _fifth_real(256, 512)
    x = JaggedTensor.from_lengths(
        torch.randn(sum(lengths), 768, dtype=torch.bfloat16, device=device), lengths
    )
    dense, mask = x.to_padded(), x.mask()
    nested = torch.nested.nested_tensor_from_jagged(
        x.values(), x.offsets(), None, 1, min(lengths), max(lengths)
    )
    on_rows = torch.compile(lambda x: model(x).values().float().square().sum())
    on_padded = torch.compile(
        lambda: (model(dense, mask[:, None, None]).float().square().sum(2) * mask).sum()
    )
    peers = {
        "padding": _gradients(on_padded, model),
        "torch.nested": _gradients(lambda: on_rows(nested), model),
    }
    ours = _gradients(lambda: on_rows(x), model)
    yield Case(
        "encoder step, compiled",
        "256 x 512 x 768 bfloat16, a fifth real",
        ours,
        peers,
        target=1.3,
        tolerance=0.05,
    )


def cases(device: torch.device) -> Iterator[Case]:
    yield from _minilm(device) if device.type == "cpu" else _compiled_encoder(device)
    yield from _llama(device)
    yield from _attention_by_hand(device)
