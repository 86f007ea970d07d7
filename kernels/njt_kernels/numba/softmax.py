"""Each segment is folded and then written while it is in the cache.

Its *totals* are two lines: the peaks, and the sums of `exp(x - peak)`. For a gradient the peaks are zero, and
the sums are its own. A long segment is cut into pieces, whose totals a first run leaves in slots.
"""

from typing import Any

import numpy as np
from numpy import ndarray
from torch import Tensor

from njt_kernels import metadata
from njt_kernels.numba import lines, pieces, runtime, simd
from njt_kernels.numba.lines import LEAD, Span, folding, plus, visiting
from njt_kernels.numba.matrices import address_of, aligned, inlined, keep, whole_vectors
from njt_kernels.numba.pieces import segments_from
from njt_kernels.numba.simd import LANES, LOWEST, exp, load, load_some, prefetch, splat, store, store_some

# The kind of the elements; the addresses of x, its gradient or 0, the result, the peaks and the sums; the
# elements in the segment; and whether the softmax is logarithmic.
_Operands = tuple[Any, int, int, int, int, int, int, bool]


def segment_softmax(values: Tensor, offsets: Tensor, log: bool) -> Tensor:
    return _run(_forward, values, values, offsets, log)


def segment_softmax_backward(grad: Tensor, output: Tensor, offsets: Tensor, log: bool) -> Tensor:
    return _run(_backward, output, grad, offsets, log)


def _run(loop: Any, x: Tensor, grad: Tensor, offsets: Tensor, log: bool) -> Tensor:
    dtype, size = x.dtype, x.numel()
    if dtype not in lines.DTYPES or size == 0:
        return NotImplemented
    source, address, kind = lines.readable(x)
    grad, grad_address, _ = (source, address, kind) if grad is x else lines.readable(grad)
    out, rows = runtime.empty(x.shape, source.dtype), x.shape[0]
    width, cost = size // rows, 16 * size
    job = kind, address, grad_address, address_of(out), width, log
    cuts = pieces.cut_short(offsets, rows, width)
    if cuts is None:
        bounds = metadata.host_offsets(offsets)
        loop(rows + len(bounds) - 1, cost, *job, bounds, pieces.NO_PLACES, 0, False)
    else:
        totals = np.zeros((cuts.first_slots[-1], 2, -(-width // LANES) * LANES), np.float32)
        place = cuts.offsets, cuts.places, totals.ctypes.data // totals.itemsize
        loop(rows + len(cuts.places), cost, *job, *place, True)
        _merge(totals, cuts.first_slots)
        loop(rows + len(cuts.places), cost, *job, *place, False)
    return runtime.converted(out, dtype)


@runtime.jit
def _merge(totals: ndarray, firsts: ndarray) -> None:
    """Give each slot the totals of its whole segment."""
    for segment in range(len(firsts) - 1):
        own = totals[firsts[segment] : firsts[segment + 1]]
        for column in range(own.shape[2]):
            peak, total = LOWEST, 0.0
            for slot in range(len(own)):
                peak = max(peak, own[slot, 0, column])
            for slot in range(len(own)):
                total += own[slot, 1, column] * np.exp(own[slot, 0, column] - peak)
            for slot in range(len(own)):
                own[slot, 0, column], own[slot, 1, column] = peak, total


@inlined
def _weight(operands: _Operands, at: int, count: int, column: int, ahead: int) -> Any:
    kind, x, _, out, peaks, _, _, _ = operands
    prefetch(out + ahead, kind)
    return exp(load_some(x + at, count, kind) - load(peaks + column))


@inlined
def _write_softmax(operands: _Operands, at: int, count: int, column: int, ahead: int) -> None:
    kind, x, _, out, peaks, scales, size, log = operands
    prefetch(x + ahead + size, kind)
    shifted, scale = load_some(x + at, count, kind) - load(peaks + column), load(scales + column)
    store_some(out + at, shifted - scale if log else exp(shifted) * scale, count, kind)


# With a finite start, a piece of -inf weighs nothing.
_find_peaks, _sum_weights = folding(lines.read, simd.maximum, LOWEST), folding(_weight, plus, 0.0)
_normalise = visiting(_write_softmax)


@inlined
def _fold_forward(operands: _Operands, span: Span) -> None:
    _find_peaks(operands, span, operands[4])
    _sum_weights(operands, span, operands[5])


@inlined
def _write_forward(operands: _Operands, span: Span) -> None:
    sums, log = operands[5], operands[7]
    for at in range(sums, sums + (LANES if span[3] else span[2]), LANES):
        store(at, simd.log(load(at)) if log else splat(1.0) / load(at))
    _normalise(operands, span)


@inlined
def _share(operands: _Operands, at: int, count: int, column: int, ahead: int) -> Any:
    kind, y, grad, _, _, _, _, log = operands
    prefetch(y + ahead + LEAD, kind)
    prefetch(grad + ahead + LEAD, kind)
    incoming = load_some(grad + at, count, kind)
    return incoming if log else incoming * load_some(y + at, count, kind)


@inlined
def _write_gradient(operands: _Operands, at: int, count: int, column: int, ahead: int) -> None:
    kind, y, grad, out, _, sums, _, log = operands
    prefetch(out + ahead + LEAD, kind)
    output, incoming = load_some(y + at, count, kind), load_some(grad + at, count, kind)
    total = load(sums + column)
    store_some(out + at, incoming - exp(output) * total if log else output * (incoming - total), count, kind)


_sum_shares = folding(_share, plus, 0.0)


@inlined
def _fold_backward(operands: _Operands, span: Span) -> None:
    _sum_shares(operands, span, operands[5])


def _over_pieces(name: str, fold: Any, write: Any) -> Any:
    """The loop that folds the cut pieces if it is `gathering`, and otherwise writes all."""

    @inlined
    def walk(chosen: range, job: Any, place: Any, scratch: int, packed: bool) -> None:
        kind, x, grad, out, width, log = job
        offsets, places, totals, gathering = place
        line = whole_vectors(width)
        for piece in chosen:
            slot = ~places[piece] if len(places) else -1
            peaks = scratch if slot < 0 else totals + 2 * line * slot
            span = offsets[piece] * width, offsets[piece + 1] * width, width, packed
            operands = kind, x, grad, out, peaks, peaks + line, span[1] - span[0], log
            if gathering == (slot >= 0):
                fold(operands, span)
            if not gathering:
                write(operands, span)

    def body(
        begin: int,
        end: int,
        kind: ndarray,
        x: int,
        grad: int,
        out: int,
        width: int,
        log: bool,
        offsets: ndarray,
        places: ndarray,
        totals: int,
        gathering: bool,
    ) -> None:
        chosen = range(segments_from(offsets, begin), segments_from(offsets, end))
        job, place = (kind.dtype, x, grad, out, width, log), (offsets, places, totals, gathering)
        scratch = np.empty(2 * whole_vectors(width) + LANES, np.float32)
        if LANES % width == 0:
            walk(chosen, job, place, aligned(scratch), True)
        else:
            walk(chosen, job, place, aligned(scratch), False)
        keep(scratch)

    body.__name__ = name
    return runtime.loop(body)


_forward = _over_pieces("softmax", _fold_forward, _write_forward)
_backward = _over_pieces("softmax_backward", _fold_backward, visiting(_write_gradient))
