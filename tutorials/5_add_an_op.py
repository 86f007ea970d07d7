"""Add an op: a moving average along each sequence, with a reference, a Triton kernel, a rule and a test.

This uses njt's internals, which change between releases. In the repository, each part goes in the file that
its heading names. With no GPU, the kernel runs in Triton's interpreter.
"""

import os

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

from njt import JaggedTensor  # noqa: E402
from njt.boundary import like, rows_of  # noqa: E402
from njt.errors import Unsupported  # noqa: E402
from njt.routing import rule  # noqa: E402
from njt_kernels.ops.offsets import cached_row_index  # noqa: E402


# The dense op, along dim 1: each row's mean with the one before it. It is the oracle.
@torch.library.custom_op("demo::smooth", mutates_args=())
def smooth(x: torch.Tensor) -> torch.Tensor:
    return (x + torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1)) / 2


# kernels/njt_kernels/reference/smooth.py: the definition on packed rows, in plain torch.
def smooth_reference(values, offsets, step):
    """Averages each row with the one `step` rows before it, or with zero where its sequence has none."""
    sequence, _ = cached_row_index(offsets, len(values))
    other = torch.arange(len(values), device=values.device) - step
    inside = (other >= offsets[sequence]) & (other < offsets[sequence + 1])
    return (values + torch.where(inside[:, None], values.roll(step, 0), 0)) / 2


# kernels/njt_kernels/triton/smooth.py: programs share the elements, not the sequences, so skew idles none.
@triton.jit(do_not_specialize=["rows"])
def _smooth(out, values, offsets, sequences, rows, step, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    element = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = element // WIDTH
    live = row < rows
    sequence = tl.load(sequences + row, mask=live, other=0)
    start, end = tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
    inside = live & (row - step >= start) & (row - step < end)
    other = tl.load(values + element - step * WIDTH, mask=inside, other=0)
    tl.store(out + element, (tl.load(values + element, mask=live) + other) / 2, mask=live)


def smooth_triton(values, offsets, step):
    values, sequences = values.contiguous(), cached_row_index(offsets, len(values))[0]
    out = torch.empty_like(values)
    if values.numel():
        grid = (triton.cdiv(values.numel(), 256),)
        _smooth[grid](out, values, offsets, sequences, len(values), step, values.shape[1], 256)
    return out


# kernels/njt_kernels/ops/smooth.py: the op, its fake and its gradient. There, `library.primitive` does this
# and picks the backend.
@torch.library.custom_op("demo::segment_smooth", mutates_args=())
def segment_smooth(values: torch.Tensor, offsets: torch.Tensor, step: int) -> torch.Tensor:
    return smooth_triton(values, offsets, step)


def save(ctx, inputs, output):
    _, ctx.offsets, ctx.step = inputs


segment_smooth.register_fake(lambda values, offsets, step: values.new_empty(values.shape))
# The adjoint of looking one row back is looking one row ahead.
segment_smooth.register_autograd(
    lambda ctx, gradient: (segment_smooth(gradient, ctx.offsets, -ctx.step), None, None), setup_context=save
)


# njt/rules/: check the layout, unwrap, call the primitive, wrap. Autograd needs nothing more.
@rule("demo::smooth")
def smooth_rule(op, x):
    if x._frame.layout.dims != ("b", "t", "d"):
        raise Unsupported("it needs a batch of shape (B, T, D)")
    return like(x, segment_smooth(rows_of(x), x.offsets(), 1))


# tests/: the kernel against the reference, and the rule against the dense op on each sequence alone.
sequences = [torch.randn(length, 5, device=device, requires_grad=True) for length in (3, 0, 70, 1)]
x = JaggedTensor(sequences)
found = smooth(x)
torch.testing.assert_close(found.values(), smooth_reference(x.values(), x.offsets(), 1))
torch.testing.assert_close(list(found.unbind()), [smooth(each.detach()[None])[0] for each in sequences])
assert torch.autograd.gradcheck(
    lambda values: smooth(x.with_values(values)).values(), x.values().double(), fast_mode=True
)
print("The kernel, the reference and the dense op agree.")
