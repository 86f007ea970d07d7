"""Models rewritten by hand for packed rows or for torch.nested: what a user would do without njt."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Takes q, k and v as `(N, H, D)`, and whether the attention is causal.
Attend = Callable[[Tensor, Tensor, Tensor, bool], Tensor]


def attention_in_a_loop(lengths: list[int]) -> Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        parts = zip(*(each.transpose(0, 1)[None].split(lengths, 2) for each in (q, k, v)), strict=True)
        return torch.cat(
            [F.scaled_dot_product_attention(*each, is_causal=causal)[0].transpose(0, 1) for each in parts]
        )

    return attend


def pack(sequences: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor, list[int]]:
    """The ids, their positions, and the lengths."""
    lengths = [len(each) for each in sequences]
    ids, positions = (list(itertools.chain(*each)) for each in (sequences, map(range, lengths)))
    return torch.tensor(ids, device=device), torch.tensor(positions, device=device), lengths


def bert(model: Any, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    tables, heads = model.embeddings, model.config.num_attention_heads
    x = (
        tables.word_embeddings(ids)
        + tables.token_type_embeddings.weight[0]
        + tables.position_embeddings(positions)
    )
    x = tables.LayerNorm(x)
    for layer in model.encoder.layer:
        own = layer.attention.self
        q, k, v = (each(x).unflatten(1, (heads, -1)) for each in (own.query, own.key, own.value))
        x = layer.attention.output(attend(q, k, v, False).flatten(1), x)
        x = layer.output(layer.intermediate(x), x)
    return x


def llama_loss(model: Any, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    body = model.model
    x = body.embed_tokens(ids)
    cos, sin = (each[0, :, None] for each in body.rotary_emb(x, positions[None]))

    def rotated(heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        return heads * cos + torch.cat([-second, first], -1) * sin

    for layer in body.layers:
        own, normed = layer.self_attn, layer.input_layernorm(x)
        q, k, v = (
            each(normed).unflatten(1, (-1, own.head_dim)) for each in (own.q_proj, own.k_proj, own.v_proj)
        )
        x = x + own.o_proj(attend(rotated(q), rotated(k), v, True).flatten(1))
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    targets = ids.masked_fill(positions == 0, -100).roll(-1)
    return F.cross_entropy(model.lm_head(body.norm(x)).float(), targets)


class Encoder(nn.Module):
    """Written with only what torch.nested supports, so that dense, nested and jagged input all run."""

    def __init__(self, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.heads = heads
        self.layers = nn.ModuleList(
            nn.ModuleDict(
                {
                    **{name: nn.Linear(width, width) for name in ("q", "k", "v", "out")},
                    "norm": nn.LayerNorm(width),
                    "mlp": nn.Sequential(
                        nn.LayerNorm(width),
                        nn.Linear(width, 4 * width),
                        nn.GELU(),
                        nn.Linear(4 * width, width),
                    ),
                }
            )
            for _ in range(layers)
        )

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        for layer in self.layers:
            normed = layer["norm"](x)
            q, k, v = (layer[name](normed).unflatten(-1, (self.heads, -1)).transpose(1, 2) for name in "qkv")
            x = x + layer["out"](F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(-2))
            x = x + layer["mlp"](x)
        return x
