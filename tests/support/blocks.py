"""Small models, written for padded batches."""

import torch
import torch.nn.functional as F
from torch import nn


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


class Block(nn.Module):
    """A pre-norm causal transformer block with rotary positions."""

    def __init__(self, width=16, heads=2, by_hand=False):
        super().__init__()
        self.heads, self.by_hand = heads, by_hand
        self.norm, self.mlp_norm = nn.LayerNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.register_buffer("frequencies", 100 ** -torch.linspace(0, 1, width // heads // 2))

    def attend(self, q, k, v):
        if not self.by_hand:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)
        T = q.size(2)
        future = torch.ones(T, T, dtype=torch.bool, device=q.device).triu(1)
        return (q @ k.mT * q.size(-1) ** -0.5).masked_fill(future, -torch.inf).softmax(-1) @ v

    def forward(self, x):
        B, T, C = x.shape
        q, k, v = (t.view(B, T, self.heads, -1).transpose(1, 2) for t in self.qkv(self.norm(x)).split(C, 2))
        angles = (torch.arange(T, device=x.device)[:, None] * self.frequencies).repeat(1, 2)
        q, k = (t * angles.cos() + rotate_half(t) * angles.sin() for t in (q, k))
        x = x + self.out(self.attend(q, k, v).transpose(1, 2).contiguous().view(B, T, C))
        return x + self.mlp(self.mlp_norm(x))


class LanguageModel(nn.Module):
    def __init__(self, vocabulary=23, width=16, by_hand=False):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(64, width)
        self.block, self.head = Block(width, by_hand=by_hand), nn.Linear(width, vocabulary)

    def forward(self, ids, targets):
        places = self.places(torch.arange(ids.size(1), device=ids.device))
        logits = self.head(self.block(self.tokens(ids) + places))
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1))
