"""The loops leave exponentials to torch, whose vector code runs across segments however short they are."""

import math
from collections.abc import Callable

import numba
import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from njt_kernels import elements
from njt_kernels.numba import pieces, runtime
from njt_kernels.numba.pieces import number, rows_of
from njt_kernels.numba.reduce import fold_segments, spread
from njt_kernels.numba.runtime import loop

_LOG2_E = math.log2(math.e)


def segment_softmax(values: Tensor, offsets: Tensor, log: bool) -> Tensor:
    if not pieces.covers(values):
        return NotImplemented
    out = runtime.empty(values.shape, elements.accumulator(values.dtype))
    source, target = rows_of(values), rows_of(out)
    totals = np.empty((offsets.shape[0] - 1, target.shape[1]), target.dtype)
    fold_segments(source, offsets, "amax", -math.inf, totals)
    if log:
        _run(_shift, offsets, totals, source, target)
        fold_segments(rows_of(out.exp()), offsets, "sum", 0, totals)
        torch.from_numpy(totals).log_()
        _run(_shift_in_place, offsets, totals, target)
    else:
        # On some CPUs torch's exp2 is four times as fast as its exp.
        _run(_shift_to_base_2, offsets, totals, source, target)
        out.exp2_()
        fold_segments(target, offsets, "sum", 0, totals)
        torch.from_numpy(totals).reciprocal_()
        _run(_scale_in_place, offsets, totals, target)
    return out.to(values.dtype)


def segment_softmax_backward(grad: Tensor, output: Tensor, offsets: Tensor, log: bool) -> Tensor:
    if not pieces.covers(output):
        return NotImplemented
    out = runtime.empty(output.shape, elements.accumulator(output.dtype))
    target, incoming = rows_of(out), rows_of(grad)
    totals = np.empty((offsets.shape[0] - 1, target.shape[1]), target.dtype)
    if log:
        torch.exp(output.to(out.dtype), out=out)
        fold_segments(incoming, offsets, "sum", 0, totals)
        _run(_log_gradient, offsets, totals, incoming, target)
    else:
        probabilities = rows_of(output)
        _multiply(target.size, 3 * target.nbytes, incoming.ravel(), probabilities.ravel(), target.ravel())
        fold_segments(target, offsets, "sum", 0, totals)
        _run(_gradient, offsets, totals, probabilities, target)
    return out.to(output.dtype)


def _run(body: Callable[..., None], offsets: Tensor, totals: ndarray, *arrays: ndarray) -> None:
    bounds = offsets.numpy()
    body(len(arrays[0]), 2 * pieces.cost(arrays[0], bounds), bounds, totals, *arrays)


_difference = numba.njit(lambda total, x, old: number(x) - total)
_exponent = numba.njit(lambda total, x, old: (number(x) - total) * _LOG2_E)
_product = numba.njit(lambda total, x, old: x * total)
_less_output = numba.njit(lambda total, output, weighted: weighted - number(output) * total)
_less_probability = numba.njit(lambda total, grad, probability: number(grad) - probability * total)


@loop
def _multiply(begin: int, end: int, a: ndarray, b: ndarray, out: ndarray) -> None:
    for at in range(np.uint64(begin), np.uint64(end)):
        out[at] = number(a[at]) * number(b[at])


@loop
def _shift(begin: int, end: int, offsets: ndarray, totals: ndarray, values: ndarray, out: ndarray) -> None:
    spread(begin, end, offsets, totals, values, out, _difference)


@loop
def _shift_to_base_2(
    begin: int, end: int, offsets: ndarray, totals: ndarray, values: ndarray, out: ndarray
) -> None:
    spread(begin, end, offsets, totals, values, out, _exponent)


@loop
def _shift_in_place(begin: int, end: int, offsets: ndarray, totals: ndarray, out: ndarray) -> None:
    spread(begin, end, offsets, totals, out, out, _difference)


@loop
def _scale_in_place(begin: int, end: int, offsets: ndarray, totals: ndarray, out: ndarray) -> None:
    spread(begin, end, offsets, totals, out, out, _product)


@loop
def _gradient(begin: int, end: int, offsets: ndarray, totals: ndarray, output: ndarray, out: ndarray) -> None:
    spread(begin, end, offsets, totals, output, out, _less_output)


@loop
def _log_gradient(
    begin: int, end: int, offsets: ndarray, totals: ndarray, grad: ndarray, out: ndarray
) -> None:
    spread(begin, end, offsets, totals, grad, out, _less_probability)
