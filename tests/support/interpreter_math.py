"""Makes the arithmetic of Triton's interpreter (3.6 to 3.9) agree with a GPU's.

The interpreter keeps bfloat16 as uint16 and computes on the bits, lets `tl.maximum` propagate NaN, and calls
the function of a custom reduction or scan once for each element.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder as Builder
from triton.runtime.interpreter import ReduceOps, ScanOps
from triton.runtime.interpreter import TensorHandle as Handle


def _widen(operand):
    if not isinstance(operand, Handle) or operand.dtype.scalar != tl.bfloat16 or operand.data.dtype == bool:
        return operand
    return Handle((operand.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _to_bfloat16(numbers) -> Handle:
    rounded = torch.from_numpy(np.array(numbers, np.float32, ndmin=1)).bfloat16()
    return Handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _cast(self, source, dtype, original=Builder.cast_impl):
    source = _widen(source)
    return _to_bfloat16(source.data) if dtype.scalar == tl.bfloat16 else original(self, source, dtype)


def _in_float32(original):
    """Wrap a method of the builder whose result has the type of its last operand, or is a comparison."""

    def method(self, *args, **kwargs):
        result = original(self, *map(_widen, args), **kwargs)
        last = [arg for arg in args if isinstance(arg, Handle)][-1]
        narrow = last.dtype.scalar == tl.bfloat16 and result.data.dtype != bool
        return _to_bfloat16(result.data) if narrow else result

    return method


def _combine(op, inputs, left, right):
    """The op's function on whole arrays."""
    operands = [op.to_tensor(data, like.dtype) for data, like in zip(left + right, inputs * 2, strict=True)]
    results = op.combine_fn(*operands)
    return [result.handle.data for result in (results if isinstance(results, tuple) else [results])]


def _reduce(op, inputs):
    """Pairs each half with the other, so a function that is not commutative fails here as on a GPU."""
    flat, axis = op.unravel(inputs, op.axis)
    arrays = [tensor.handle.data for tensor in flat]
    while arrays[0].shape[axis] > 1:
        left, right = zip(*(np.split(array, 2, axis) for array in arrays), strict=True)
        arrays = _combine(op, tuple(inputs), left, right)
    if not op.keep_dims:
        arrays = [array.squeeze(axis) for array in arrays]
    elif op.axis is None:
        arrays = [array.reshape([1] * len(inputs[0].shape)) for array in arrays]
    return [op.to_tensor(array, like.dtype) for array, like in zip(arrays, inputs, strict=True)]


def _scan(op, inputs):
    """Doubles its reach at each step, so a function that is not associative fails here as on a GPU."""
    arrays = [np.moveaxis(tensor.handle.data, op.axis, 0).copy() for tensor in inputs]
    for step in range(len(arrays[0]).bit_length() - 1):
        reach = 1 << step
        rolled = [np.roll(array, reach, 0) for array in arrays]
        for array, combined in zip(arrays, _combine(op, tuple(inputs), rolled, arrays), strict=True):
            array[reach:] = combined[reach:]
    return [
        op.to_tensor(np.moveaxis(array, 0, op.axis).copy(), like.dtype)
        for array, like in zip(arrays, inputs, strict=True)
    ]


REPAIRS = [
    (Builder, "get_bf16", lambda self, number: _to_bfloat16(number)),
    (Builder, "cast_impl", _cast),
    (Builder, "binary_op", _in_float32(Builder.binary_op)),
    (Builder, "create_fma", _in_float32(Builder.create_fma)),
    (Builder, "create_dot", _in_float32(Builder.create_dot)),
    (Builder, "create_maxnumf", lambda self, left, right: self.binary_op(left, right, np.fmax)),
    (Builder, "create_minnumf", lambda self, left, right: self.binary_op(left, right, np.fmin)),
    (ReduceOps, "generic_reduce", _reduce),
    (ScanOps, "generic_scan", _scan),
    (ScanOps, "cumsum", lambda op, tensor: _scan(op, [tensor])),
]
