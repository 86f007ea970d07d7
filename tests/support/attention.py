"""A call of attention, and its oracle: dense float64 attention on each sequence alone."""

import dataclasses
import math

import torch
import torch.nn.functional as F

from njt_kernels.ops.attention import attention
from tests.support.segments import offsets_of

TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
LENGTHS = (3, 0, 21, 1, 2, 9)


@dataclasses.dataclass
class Case:
    device: torch.device
    q_lengths: tuple = LENGTHS
    k_lengths: tuple | None = None
    heads: tuple = (2, 1)
    widths: tuple = (16, 16)
    dtype: torch.dtype = torch.float32
    bias: torch.Tensor | None = None
    layout: str = "dense"
    left: int | None = None
    right: int | None = None
    align_end: bool = False
    dropout: float = 0.0
    seed: int = -(2**40) - 12345
    scale: float = 0.3

    def __post_init__(self):
        self.q_offsets = offsets_of(self.q_lengths, self.device)
        self.k_offsets = offsets_of(self.k_lengths, self.device) if self.k_lengths else self.q_offsets
        self.k_lengths = self.k_lengths or self.q_lengths
        self.max_q, self.max_k = max(self.q_lengths, default=0), max(self.k_lengths, default=0)
        self.q, self.k, self.v, self.grad = (
            torch.randn(sum(lengths), heads, width).to(self.device, self.dtype)
            for lengths, heads, width in [
                (self.q_lengths, self.heads[0], self.widths[0]),
                (self.k_lengths, self.heads[1], self.widths[0]),
                (self.k_lengths, self.heads[1], self.widths[1]),
                (self.q_lengths, self.heads[0], self.widths[1]),
            ]
        )

    def arguments(self):
        seed = torch.tensor(self.seed, device=self.device) if self.dropout else None
        sizes = self.q_offsets, self.k_offsets, self.max_q, self.max_k
        window = self.left, self.right, self.align_end
        return self.q, self.k, self.v, *sizes, self.bias, self.layout, seed, self.scale, self.dropout, *window

    def leaves(self):
        learned = [self.bias] if self.bias is not None and self.bias.requires_grad else []
        return [x.requires_grad_() for x in (self.q, self.k, self.v, *learned)]

    def run(self):
        leaves = self.leaves()
        out, logsumexp = attention(*self.arguments())
        return out, logsumexp, *torch.autograd.grad(out, leaves, self.grad)

    def mask(self, index, queries, keys):
        q_length, k_length = queries.stop - queries.start, keys.stop - keys.start
        distance = torch.arange(k_length) - torch.arange(q_length)[:, None]
        distance -= (k_length - q_length) * self.align_end
        left, right = (math.inf if side is None else side for side in (self.left, self.right))
        shown = ((distance >= -left) & (distance <= right)).to(self.device)
        if self.bias is None:
            bias = shown
        elif self.layout == "dense":
            bias = self.bias[index % len(self.bias), :, :q_length, :k_length]
        elif self.layout == "query":
            bias = self.bias[queries, :, :k_length].transpose(0, 1)
        else:
            bias = self.bias[keys, :, :q_length].permute(1, 2, 0)
        return (bias.log() if bias.dtype == torch.bool else bias).double().where(shown, -math.inf)

    def expected(self):
        leaves, outs, totals = self.leaves(), [], []
        q_offsets, k_offsets = self.q_offsets.tolist(), self.k_offsets.tolist()
        for index in range(len(self.q_lengths)):
            queries, keys = slice(*q_offsets[index : index + 2]), slice(*k_offsets[index : index + 2])
            q = self.q[queries].double().transpose(0, 1)
            k, v = (
                x[keys].double().transpose(0, 1).repeat_interleave(len(q) // x.shape[1], 0)
                for x in (self.k, self.v)
            )
            mask = self.mask(index, queries, keys)
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
                out = F.scaled_dot_product_attention(q * self.scale, k, v, mask, scale=1.0)
            outs.append(out.transpose(0, 1))
            totals.append((q @ k.mT * self.scale + mask).logsumexp(-1).nan_to_num(math.nan, neginf=0))
        out = torch.cat(outs)
        return out, torch.cat(totals, 1), *torch.autograd.grad(out, leaves, self.grad.double())

    def check(self):
        for actual, expected in zip(self.run(), self.expected(), strict=True):
            assert actual.is_contiguous()
            tolerance = max(TOLERANCE[self.dtype], TOLERANCE[actual.dtype])
            torch.testing.assert_close(actual.double(), expected.double(), atol=tolerance, rtol=tolerance)
