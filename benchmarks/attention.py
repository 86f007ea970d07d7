"""Attention beside padded SDPA and a loop on the CPU, and beside torch's variable-length kernels on a GPU."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import harness
from njt_kernels import metadata
from njt_kernels.ops.attention import attention

ATEN = torch.ops.aten
Forward = Callable[..., Tensor]


class Shape(NamedTuple):
    distribution: str
    batch: int
    longest: int
    heads: int
    width: int
    dtype: torch.dtype = torch.float32
    causal: bool = False
    bias: bool = False
    target: float | None = None


CPU = [
    Shape("lognormal", 4096, 32, 4, 32, target=3),
    Shape("uniform", 2048, 32, 4, 64, causal=True, target=3),
    Shape("lognormal", 64, 256, 12, 32, target=2),
    Shape("lognormal", 32, 512, 4, 64, causal=True, target=2),
    Shape("uniform", 32, 128, 8, 64, target=2),
    Shape("uniform", 32, 128, 8, 64, torch.bfloat16, target=2),
    Shape("lognormal", 32, 256, 8, 64, bias=True, target=2),
    Shape("giant", 32, 512, 4, 64, target=2),
    Shape("lognormal", 8, 2048, 2, 64, causal=True, target=2),
    Shape("uniform", 4, 2048, 2, 128, target=2),
]
CUDA = [
    Shape("lognormal", 64, 127, 12, 64, torch.bfloat16, target=1.5),
    Shape("lognormal", 4096, 127, 12, 64, torch.bfloat16, target=1.5),
    Shape("uniform", 1024, 127, 8, 128, torch.bfloat16, causal=True, target=1.5),
    Shape("uniform", 8192, 32, 12, 32, torch.float16, target=1.5),
    Shape("lognormal", 256, 512, 12, 64, torch.bfloat16, target=0.97),
    Shape("uniform", 32, 2048, 16, 64, torch.bfloat16, target=0.97),
    Shape("lognormal", 32, 8192, 16, 128, torch.bfloat16, causal=True, target=0.97),
    Shape("giant", 1024, 4096, 8, 64, torch.bfloat16, target=0.97),
    Shape("lognormal", 256, 256, 12, 32),
    Shape("uniform", 32, 1024, 8, 64, causal=True),
    Shape("lognormal", 128, 512, 12, 64, torch.bfloat16, bias=True),
]


class Batch:
    """One batch's lengths in the form that each contender takes, made before the timing starts."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape = shape
        lengths = harness.lengths(shape.distribution, shape.batch, shape.longest).clamp(min=1)
        self.lengths = lengths.tolist()
        self.host = F.pad(lengths.cumsum(0), (1, 0))
        self.offsets = metadata.own(self.host.to(device), self.host.numpy())
        self.offsets_32 = self.offsets.int()
        self.real = (torch.arange(shape.longest) < lengths[:, None]).to(device)

    def ours(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        sizes = self.offsets, self.offsets, self.shape.longest, self.shape.longest
        window = None, 0 if self.shape.causal else None, False
        return attention(q, k, v, *sizes, bias, "dense", None, self.shape.width**-0.5, 0.0, *window)[0]

    def ours_fresh(self, *inputs: Tensor) -> Tensor:
        self.offsets = metadata.own(self.offsets.clone(), self.host.numpy())
        return self.ours(*inputs)

    def loop(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        split = (x.transpose(0, 1)[None].split(self.lengths, 2) for x in (q, k, v))
        masks = (None if bias is None else bias[..., :length, :length] for length in self.lengths)
        attend = functools.partial(F.scaled_dot_product_attention, is_causal=self.shape.causal)
        return torch.cat([attend(*each)[0].transpose(0, 1) for each in zip(*split, masks, strict=True)])

    def padded(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        """Takes and gives padded tensors, so that it pays for no conversion."""
        mask = None if self.shape.causal else self.real[:, None, None]
        if bias is not None:
            mask = bias.where(mask, -torch.inf)
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(*heads_first, mask, is_causal=self.shape.causal)

    def pad(self, values: Tensor) -> Tensor:
        return values.new_zeros(*self.real.shape, *values.shape[1:]).index_put_((self.real,), values)

    def flash(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return ATEN._flash_attention_forward(q, k, v, *self._sizes(), 0.0, self.shape.causal, False)[0]

    def cudnn(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return ATEN._cudnn_attention_forward(q, k, v, None, *self._sizes(), True, 0.0, self.shape.causal)[0]

    def efficient(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        options = 0.0, int(self.shape.causal), True
        out, *_ = ATEN._efficient_attention_forward(q[None], k[None], v[None], None, *self._sizes(), *options)
        return out[0]

    def flex(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        heads_first = (x.transpose(0, 1)[None] for x in (q, k, v))
        return _compiled_flex()(*heads_first, block_mask=self._block_mask)[0].transpose(0, 1)

    @functools.cached_property
    def _block_mask(self) -> Any:
        from torch.nn.attention.flex_attention import create_block_mask

        sequence, causal = torch.repeat_interleave(self.offsets.diff()), self.shape.causal
        rows = len(sequence)

        def shown(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            same = sequence[query] == sequence[key]
            return same & (key <= query) if causal else same

        return torch.compile(create_block_mask, dynamic=False)(shown, None, None, rows, rows, sequence.device)

    def _sizes(self) -> tuple[Tensor, Tensor, int, int]:
        return self.offsets_32, self.offsets_32, self.shape.longest, self.shape.longest


@functools.cache
def _compiled_flex() -> Forward:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, dynamic=False)


def _peers(batch: Batch, device: torch.device) -> dict[str, Forward]:
    if device.type == "cpu":
        return {"loop": batch.loop, "padded": batch.padded}
    if batch.shape.bias:
        return {"padded": batch.padded}
    if batch.shape.dtype == torch.float32:
        return {"efficient": batch.efficient, "padded": batch.padded}
    # FlexAttention takes seconds to compile, so it joins only where its packed tiles could win.
    flex = {"flex": batch.flex} if batch.shape.batch == 4096 else {}
    return {"flash": batch.flash, "cudnn": batch.cudnn, **flex}


def _call(forward: Forward, inputs: list[Tensor], train: bool) -> harness.Call:
    return harness.with_backward(forward, *inputs) if train else functools.partial(forward, *inputs)


def _padded_call(batch: Batch, inputs: list[Tensor], train: bool, ours: harness.Call) -> harness.Call:
    """The padded layout cannot be compared as it is, so this checks the forward pass and echoes `ours`."""
    padded = [*map(batch.pad, inputs[:3]), *inputs[3:]]
    expected, found = batch.ours(*inputs).float(), batch.padded(*padded).transpose(1, 2)[batch.real]
    if not (expected - found).norm() <= expected.norm() * (2e-2 if found.itemsize < 4 else 1e-4):
        raise AssertionError(f"njt and padded attention differ on {batch.shape}")
    call, result = _call(batch.padded, padded, train), ours()
    return lambda: (call(), result)[1]


def cases(device: torch.device) -> Iterator[harness.Case]:
    for shape in CUDA if device.type == "cuda" else CPU:
        batch = Batch(shape, device)
        inputs = [
            harness.random((sum(batch.lengths), shape.heads, shape.width), shape.dtype, device) for _ in "qkv"
        ]
        if shape.bias:
            inputs.append(harness.random((1, shape.heads, shape.longest, shape.longest), shape.dtype, device))
        name = harness.describe(*shape[:3], f"{shape.heads} x {shape.width}", shape.dtype)
        name += " causal" * shape.causal + " learned bias" * shape.bias
        for train, fresh in itertools.product((False, True), {False, shape.batch == 64}):
            ours = _call(batch.ours_fresh if fresh else batch.ours, inputs, train)
            peers = {
                peer: _padded_call(batch, inputs, train, ours)
                if peer == "padded"
                else _call(forward, inputs, train)
                for peer, forward in _peers(batch, device).items()
            }
            work = "attention and its backward" if train else "attention"
            yield harness.Case(work, name + " fresh offsets" * fresh, ours, peers, target=shape.target)
