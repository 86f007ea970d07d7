"""Training steps of blocks written in plain torch, beside padding and torch.nested."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks import harness, rewrites
from benchmarks.harness import Case
from benchmarks.training import report_memory, saved_for_backward, step_of
from njt import JaggedTensor


def _attention_by_hand(device: torch.device) -> Iterator[Case]:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        future = torch.ones(q.size(2), q.size(2), dtype=torch.bool, device=device).triu(1)
        scores = (q @ k.mT * q.size(3) ** -0.5).masked_fill(future, -torch.inf)
        return (scores.softmax(-1) @ v).transpose(1, 2)

    for batch, longest, heads, width in ((32, 256, 4, 64), (64, 128, 8, 32), (512, 32, 4, 16)):
        batch *= 1 if device.type == "cpu" else 32
        lengths = harness.fifth_real(batch, longest)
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
        report_memory(f"attention by hand, {shape}, activations", saved_for_backward, losses)

        def step(qkv: list[Tensor], weights: Tensor) -> Tensor:
            return torch.stack([each.sum(1) for each in torch.autograd.grad(attend(*qkv), qkv, weights)])

        steps = {name: functools.partial(step, *each) for name, each in inputs.items()}
        yield Case("attention by hand, step", shape, steps.pop("njt"), steps, target=3)


def _compiled_encoder(device: torch.device) -> Iterator[Case]:
    model = rewrites.Encoder(width=768, heads=12, layers=4).to(device, torch.bfloat16)
    lengths = harness.fifth_real(256, 512)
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
        "padding": step_of(on_padded, model),
        "torch.nested": step_of(lambda: on_rows(nested), model),
    }
    ours = step_of(lambda: on_rows(x), model)
    yield Case(
        "encoder step, compiled",
        "256 x 512 x 768 bfloat16, a fifth real",
        ours,
        peers,
        target=1.3,
        tolerance=0.05,
    )


def cases(device: torch.device) -> Iterator[Case]:
    yield from _attention_by_hand(device)
    if device.type == "cuda":
        yield from _compiled_encoder(device)
