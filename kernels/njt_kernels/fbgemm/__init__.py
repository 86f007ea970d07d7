"""FBGEMM's jagged ops as `torch.ops.njt.<name>`, with the same arguments, composed of the primitives."""

from njt_kernels.fbgemm import elementwise, padding, products, ranges, reordering, selection

__all__ = ["elementwise", "padding", "products", "ranges", "reordering", "selection"]
