"""Primitives on plain tensors: rows packed in `values`, cut into segments by int64 `offsets`.

Each module of `njt_kernels.ops` defines some ops; the module of the same name in each backend runs them.
"""
