"""Hugging Face models, unmodified, beside padding and beside the same models rewritten by hand."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor

from benchmarks import harness, rewrites
from benchmarks.harness import Case
from benchmarks.training import report_memory, saved_for_backward, step_of
from njt import JaggedTensor
from njt_kernels.ops import linear

main_job = importlib.import_module("tutorials.2_pretrained_encoder")


def _packing_alone(device: torch.device, case: Case) -> Iterator[Case]:
    """The case, and again without the faster matrix product that njt has on some CPUs."""
    yield case
    if device.type == "cpu" and linear.is_faster():
        ours = mock.patch.object(linear, "is_faster", lambda: False)(case.ours)
        yield dataclasses.replace(case, work=f"{case.work}, torch's products", ours=ours)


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
    report_memory(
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
    yield from _packing_alone(device, Case("MiniLM", shape, ours, peers, target=0.95))
    compiled = functools.partial(embed, functools.partial(jagged, run=torch.compile(model, fullgraph=True)))
    yield Case("MiniLM, compiled", shape, compiled, {"rewritten": peers["rewritten"]}, target=1)


def _llama(device: torch.device) -> Iterator[Case]:
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=2048, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config).to(device)
    batch, longest = (32, 256) if device.type == "cpu" else (256, 1024)
    sequences = [torch.randint(1, 2048, (length,)).tolist() for length in harness.fifth_real(batch, longest)]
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
    report_memory("Llama, activations", lambda loss: saved_for_backward(loss, model), losses)
    steps = {name: step_of(loss, model) for name, loss in losses.items()}
    shape = f"{batch} x {longest}, a fifth real"
    yield from _packing_alone(device, Case("Llama step", shape, steps.pop("njt"), steps, target=0.95))
    if device.type == "cpu":
        compiled = torch.compile(model, fullgraph=True)
        ours = step_of(lambda: compiled(ids, labels=ids).loss, model)
        yield Case("Llama step, compiled", shape, ours, {"rewritten": steps["rewritten"]}, target=1)

    full = torch.randint(1, 2048, (batch // 4, longest), device=device)
    jagged, shape = JaggedTensor.from_padded(full), f"{batch // 4} x {longest}"
    ours, peer = (step_of(lambda x=x: model(x, labels=x).loss, model) for x in (jagged, full))
    yield from _packing_alone(
        device, Case("Llama step, no padding", shape, ours, {"dense": peer}, target=0.95)
    )


def cases(device: torch.device) -> Iterator[Case]:
    if device.type == "cpu":
        yield from _minilm(device)
    yield from _llama(device)
