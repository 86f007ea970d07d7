"""Train a small GPT on paragraphs of Python's documentation, with and without padding. Then decode.

Run it as it is, or on two processes:

    torchrun --standalone --nproc-per-node 2 tutorials/3_train_gpt.py
"""

import argparse
import itertools
import os
import time
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import njt
from njt import JaggedTensor

CONTEXT, WIDTH, HEADS, LAYERS = 512, 64, 2, 2
TOKENS_PER_STEP = 2048


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x, attend):
        q, k, v = (each.unflatten(2, (HEADS, -1)).transpose(1, 2) for each in self.qkv(x).chunk(3, 2))
        x = x + self.out(attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def causal_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class GPT(nn.Module):
    """An ordinary model over bytes. Nothing in it knows about jagged tensors."""

    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, ids, targets):
        x = self.tokens(ids) + self.places(torch.arange(ids.size(1), device=ids.device))
        for block in self.blocks:
            x = block(x, causal_attention)
        return F.cross_entropy(self.head(x).view(-1, 256), targets.view(-1))


def make_loader():
    """Each batch holds about the same number of real tokens, on every process."""
    texts = sorted({" ".join(each.split()) for text in topics.values() for each in text.split("\n\n")})
    rows = [list(text.encode())[:CONTEXT] for text in texts if len(text) > 20]
    samples = [(row[:-1], row[1:]) for row in rows]
    sampler = njt.data.TokenBudgetSampler([len(ids) for ids, _ in samples], TOKENS_PER_STEP)
    return torch.utils.data.DataLoader(samples, batch_sampler=sampler, collate_fn=njt.data.collate)


def epochs(loader):
    for epoch in itertools.count():
        loader.batch_sampler.set_epoch(epoch)
        yield from loader


def train(name, loader, steps, device):
    """Returns the model, and the time and the loss after each step."""
    torch.manual_seed(0)
    model = GPT().to(device)
    shared = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    compiled, optimiser = torch.compile(shared, dynamic=True), torch.optim.AdamW(model.parameters(), 3e-3)
    times, losses = [time.perf_counter()], []
    for ids, targets in tqdm(itertools.islice(epochs(loader), steps), name, steps, leave=False):
        ids, targets = ids.to(device), targets.to(device)
        if name == "padded":
            ids, targets = ids.to_padded(), targets.to_padded(-100)
        loss = compiled(ids, targets)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
        times.append(time.perf_counter())
    # Steps that compile take seconds. Count them as ordinary ones.
    durations = torch.tensor(times, dtype=torch.float64).diff()
    durations = torch.where(durations > 10 * durations.median(), durations.median(), durations)
    return model, durations.cumsum(0).tolist(), losses


class Cache:
    """One layer's keys and values. They grow at each sequence's own end."""

    keys = values = None

    def __call__(self, q, k, v):
        self.keys = k if self.keys is None else njt.append(self.keys, k)
        self.values = v if self.values is None else njt.append(self.values, v)
        return njt.attention(q, self.keys, self.values, causal=True)


@torch.inference_mode()
def decode(model, prompts, count, device):
    text = JaggedTensor([list(each.encode()) for each in prompts], device=device)
    caches = [Cache() for _ in model.blocks]
    # First the whole prompts, which are jagged. After that one token each, which is dense.
    ids, positions = text, text.positions()
    for _ in range(count):
        x = model.tokens(ids) + model.places(positions)
        for block, cache in zip(model.blocks, caches, strict=True):
            x = block(x, cache)
        ids, positions = torch.multinomial((model.head(x[:, -1]) * 2).softmax(1), 1), text.lengths()[:, None]
        text = njt.append(text, ids)
    return [bytes(each).decode(errors="replace") for each in text.tolist()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    loader = make_loader()
    runs = {name: train(name, loader, steps, device) for name in ("padded", "jagged")}

    if not dist.is_initialized() or dist.get_rank() == 0:
        figure = Figure(layout="constrained")
        axes = figure.subplots()
        for name, (_, times, losses) in runs.items():
            print(f"{name}: loss {losses[-1]:.3f} after {times[-1]:.1f} s")
            axes.plot(times, losses, label=name)
        axes.set(xlabel="seconds", ylabel="loss", title="The same batches, with and without padding")
        axes.legend()
        figure.savefig("loss.png")
        print("Wrote loss.png.")
        print(
            *decode(runs["jagged"][0], ["The ", "A class definition is ", "If the expression "], 40, device),
            sep="\n",
        )
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
