"""The basics: build a batch, index it, pad it, reduce it, and see what its shape means."""

import torch

import njt
from njt import JaggedTensor

device = "cuda" if torch.cuda.is_available() else "cpu"

# A batch is built from sequences that differ only in their first dim.
x = JaggedTensor([[1.0, 2], [3], [4, 5, 6]], device=device)
print(x)

# Its shape is that of the padded batch, (B, T). But only the six real elements are stored.
print("shape", tuple(x.shape), "values", x.values().tolist(), "offsets", x.offsets().tolist())

# Dim 0 chooses sequences. In dim 1, each sequence counts from its own start or its own end.
print("sequence 2:", x[2].tolist())
print("sequences 2 and 0:", x[[2, 0]].tolist())
print("last elements:", x[:, -1].tolist())
print("first two elements:", x[:, :2].tolist())

# Padding is there when you ask for it, and can be taken off again.
padded = x.to_padded(-1)
print("padded:", padded.tolist())
assert torch.equal(JaggedTensor.from_padded(padded, x.lengths()), x)

# Ops give each sequence what they would give it alone. A dense operand is cropped to fit.
print("running sums:", x.cumsum(1).tolist())
print("times a table of positions:", (x * torch.tensor([1, 10, 100], device=device)).tolist())

# Reducing the ragged dim gives a dense tensor, with no mask to keep track of.
print("means:", x.mean(1).tolist())

# T is only a number, as in padded code, so dividing by it is a mistake. njt.check finds such mistakes.
try:
    njt.check(lambda x: x.sum(1) / x.size(1), x)
except AssertionError as error:
    print("caught:", error)

# Modules and gradients work as they do on dense tensors.
layer = torch.nn.TransformerEncoderLayer(d_model=8, nhead=2, batch_first=True, device=device)
sequences = [torch.randn(length, 8, device=device, requires_grad=True) for length in (5, 2, 9)]
layer(JaggedTensor(sequences)).square().mean().backward()
print("gradient shapes:", [tuple(each.grad.shape) for each in sequences])
