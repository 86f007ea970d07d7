"""Model code as people write it for padded batches."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from njt import JaggedTensor
from tests.support.alone import assert_as_alone, assert_same_gradients, ids, sequences
from tests.support.blocks import Block, LanguageModel

einops = pytest.importorskip("einops")

# In the second, B == T == D.
pytestmark = pytest.mark.parametrize("lengths", [[3, 1, 5, 2], [8, 1, 2, 3, 4, 5, 6, 7], [4]], ids=str)

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def heads(x):
    return x.unflatten(-1, (2, 4)).transpose(1, 2)


def lower_triangle(x):
    return torch.ones(16, 16).tril()[: x.size(1), : x.size(1)]


@case
def rope_complex(x, w):
    turns = torch.polar(torch.ones(16, 2, dtype=x.dtype), torch.arange(32.0, dtype=x.dtype).view(16, 2))
    pairs = torch.view_as_complex(w(x).reshape(*x.shape[:2], 2, 2, 2))
    return torch.view_as_real(pairs * turns[: x.size(1)].view(1, x.size(1), 1, 2)).flatten(2)


@case
def rope_interleaved(x, w):
    q, angles = heads(w(x)), torch.arange(x.size(1), dtype=x.dtype)[:, None] * torch.tensor([1, 0.1])
    even, odd = q[..., ::2], q[..., 1::2]
    out = torch.empty_like(q)
    out[..., ::2], out[..., 1::2] = (
        even * angles.cos() - odd * angles.sin(),
        even * angles.sin() + odd * angles.cos(),
    )
    return out, torch.stack([-odd, even], -1).flatten(-2)


@case
def einops_heads(x, w):
    q, k, v = (einops.rearrange(t, "b n (h d) -> b h n d", h=2) for t in (w(x), x, x * 2))
    weights = torch.einsum("b h i d, b h j d -> b h i j", q, k).softmax(-1)
    return einops.rearrange(einops.einsum(weights, v, "b h i j, b h j d -> b h i d"), "b h n d -> b n (h d)")


@case
def einops_merged_heads(x, w):
    q, k = (einops.rearrange(t, "b n (h d) -> (b h) n d", h=2) for t in (w(x), x))
    weights = torch.baddbmm(torch.zeros(1, 1, 1, dtype=x.dtype), q, k.transpose(1, 2), alpha=0.5).softmax(-1)
    return einops.rearrange(torch.bmm(weights, k), "(b h) n d -> b n (h d)", h=2)


@case
def einops_merged_tokens(x, w):
    return einops.rearrange(w(einops.rearrange(x, "b t d -> (b t) d")), "(b t) d -> b t d", b=x.size(0))


@case
def einops_reduce_and_repeat(x, w):
    pooled = [einops.reduce(w(x), "b t d -> b d", kind) for kind in ("mean", "max", "sum")]
    return pooled, einops.repeat(x, "b t d -> b t (r d)", r=2)


@case
def einsum_heads_last(x, w):
    q, k = w(x).unflatten(-1, (2, 4)), x.unflatten(-1, (2, 4))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k).masked_fill(lower_triangle(x) == 0, -1e9)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), k)


@case
def linear_attention(x, w):
    q, k, v = heads(F.elu(w(x)) + 1), heads(F.elu(x) + 1), heads(x)
    return (q @ (k.mT @ v)) / torch.einsum("bhtd,bhd->bht", q, k.sum(2))[..., None]


@case
def relative_positions(x, w):
    q, places = heads(w(x)), torch.arange(x.size(1))
    table = w.weight.view(16, 4)[(places[:, None] - places).clamp(-7, 7) + 7]
    scores = (q @ heads(x).mT + torch.einsum("bhld,lrd->bhlr", q, table)) * w.bias[0]
    return scores.softmax(-1) @ heads(x)


@case
def attention_entropy(x, w):
    weights = (heads(w(x)) @ heads(x).mT / 4).softmax(-1)
    return -(weights * weights.log() * w.bias[0]).sum(-1), weights.mean(2), weights.amax((2, 3))


@case
def outer_mask(x, w):
    real = x[..., 0] == x[..., 0]
    scores = (w(x) @ x.mT).masked_fill(~(real[:, :, None] & real[:, None, :]), -math.inf)
    return (scores + scores.mT).softmax(-1) @ x


@case
def din_target_attention(x, w):
    target = w(x.mean(1, keepdim=True))
    spread = target.expand(-1, x.size(1), -1)
    scores = torch.cat([spread, x, spread - x, spread * x], -1) @ w.weight.flatten()[:32, None]
    return (scores.transpose(1, 2).softmax(-1) @ x).squeeze(1), F.scaled_dot_product_attention(target, x, x)


@case
def sasrec(x, w):
    x = x * 8**0.5
    x += w.weight[torch.arange(x.size(1)).repeat(x.size(0), 1)]
    q = torch.cat(w(x).split(4, 2), 2)
    x = q + F.scaled_dot_product_attention(q, x, x, lower_triangle(x).bool())
    x = x + F.conv1d(x.transpose(-1, -2), w.weight[..., None], w.bias).relu().transpose(-1, -2)
    return x, x[:, -1, :] @ w.weight


@case
def hstu(x, w):
    u, v, q, k = F.silu(w(F.layer_norm(x, (8,)))).split(2, -1)
    times = x[..., 0].detach().cumsum(1)
    bias = w.bias[(times[:, :, None] - times[:, None, :]).abs().long().clamp(max=7)]
    scores = F.silu(torch.einsum("bnd,bmd->bnm", q, k) + bias) / 16 * lower_triangle(x)
    return u * torch.einsum("bnm,bmd->bnd", scores, v)


@case
def pooling(x, w):
    x, mask = w(x), x.mask() if isinstance(x, JaggedTensor) else torch.ones(x.shape[:2])
    spread = mask.unsqueeze(-1).expand(x.size()).to(x.dtype)
    last = x[torch.arange(x.size(0)), mask.sum(1).long() - 1]
    return x.mean(1), (x * spread).sum(1) / spread.sum(1).clamp(min=1e-9), x[:, 0], x[:, -1], x[:, [-1]], last


@case
def class_token(x, w):
    return torch.cat([w.bias.expand(x.size(0), 1, -1), x], 1).softmax(1)


@case
def convolutions(x, w):
    kernel, x = w.weight.view(-1)[:48].view(2, 8, 3), x.transpose(1, 2)
    causal = F.conv1d(F.pad(x, (2, 0)), kernel)
    depthwise = F.conv1d(x, w.weight[:, None, :4], w.bias, padding=3, groups=8)
    strided = F.conv1d(x, kernel, stride=2, padding=1)
    return causal, depthwise, strided, F.conv1d(x, kernel, padding="same", dilation=2)


@case
def routed_experts(x, w):
    tokens = x.reshape(-1, 8)
    weights, chosen = w(tokens)[:, :3].softmax(-1).topk(2)
    out = torch.zeros_like(tokens)
    for expert in range(3):
        token, slot = torch.where(chosen == expert)
        out[token] += (w(tokens[token]) * (expert + 1)) * weights[token, slot, None]
    return out.view(x.shape)


@pytest.mark.parametrize("name", CASES)
def test_case(name, lengths):
    w = nn.Linear(8, 8, dtype=torch.float64)
    assert_as_alone(lambda x: CASES[name](x, w), sequences(lengths, 8), parameters=w.parameters())


@pytest.mark.parametrize("by_hand", [False, True])
def test_block(by_hand, lengths):
    block = Block(8, by_hand=by_hand).double()
    assert_as_alone(block, sequences(lengths, 8), parameters=block.parameters())
    assert_as_alone(block, sequences(lengths, 8), parameters=block.parameters(), max_length=11)


@pytest.mark.parametrize("by_hand", [False, True])
def test_language_model_loss(by_hand, lengths):
    model, tokens, targets = LanguageModel(by_hand=by_hand).double(), ids(lengths, 23), ids(lengths, 23)
    found = model(JaggedTensor(tokens), JaggedTensor(targets))[1]
    expected = sum(model(a[None], b[None])[1] * len(a) for a, b in zip(tokens, targets, strict=True)) / sum(
        lengths
    )
    assert_close(found, expected)
    assert_same_gradients(found, expected, list(model.parameters()))
