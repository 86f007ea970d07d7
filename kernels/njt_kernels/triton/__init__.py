"""The primitives as Triton kernels, for GPU tensors."""
