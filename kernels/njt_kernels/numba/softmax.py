"""Each segment is folded and then written while it is in the cache.

Its *totals* are two lines: the peaks, and the sums of `exp(x - peak)`. For a gradient the peaks are zero, and
the sums are its own. A long segment is cut into pieces, whose totals a first run leaves in slots.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from njt_kernels import metadata
from njt_kernels.numba import lines, pieces, runtime, simd
from njt_kernels.numba.emitter import LANES
from njt_kernels.numba.lines import LEAD, Span, folding, plus, visiting
from njt_kernels.numba.pieces import segments_from
from njt_kernels.numba.routines import address_of, aligned, inlined, keep, whole_vectors
from njt_kernels.numba.simd import LOWEST, exp, load, load_some, prefetch, splat, store, store_some


class _Piece(NamedTuple):
    """The addresses of the tensors and of the two lines of totals. x is the softmax where it has a `grad`."""

    kind: Any
    x: int
    grad: int
    out: int
    peaks: int
    sums: int
    size: int
    log: bool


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
def _weight(piece: _Piece, at: int, count: int, column: int, ahead: int) -> Any:
    prefetch(piece.out + ahead, piece.kind)
    return exp(load_some(piece.x + at, count, piece.kind) - load(piece.peaks + column))


@inlined
def _write_softmax(piece: _Piece, at: int, count: int, column: int, ahead: int) -> None:
    prefetch(piece.x + ahead + piece.size, piece.kind)
    shifted = load_some(piece.x + at, count, piece.kind) - load(piece.peaks + column)
    scale = load(piece.sums + column)
    store_some(piece.out + at, shifted - scale if piece.log else exp(shifted) * scale, count, piece.kind)


@inlined
def _share(piece: _Piece, at: int, count: int, column: int, ahead: int) -> Any:
    prefetch(piece.x + ahead + LEAD, piece.kind)
    prefetch(piece.grad + ahead + LEAD, piece.kind)
    grad = load_some(piece.grad + at, count, piece.kind)
    return grad if piece.log else grad * load_some(piece.x + at, count, piece.kind)


@inlined
def _write_gradient(piece: _Piece, at: int, count: int, column: int, ahead: int) -> None:
    prefetch(piece.out + ahead + LEAD, piece.kind)
    y, grad = load_some(piece.x + at, count, piece.kind), load_some(piece.grad + at, count, piece.kind)
    total = load(piece.sums + column)
    store_some(piece.out + at, grad - exp(y) * total if piece.log else y * (grad - total), count, piece.kind)


# With a finite start, a piece of -inf weighs nothing.
_find_peaks = folding(lines.read, simd.maximum, LOWEST)
_sum_weights, _sum_shares = folding(_weight, plus, 0.0), folding(_share, plus, 0.0)
_normalise = visiting(_write_softmax)


@inlined
def _fold_forward(piece: _Piece, span: Span) -> None:
    _find_peaks(piece, span, piece.peaks)
    _sum_weights(piece, span, piece.sums)


@inlined
def _write_forward(piece: _Piece, span: Span) -> None:
    _, _, width, packed = span
    for at in range(piece.sums, piece.sums + (LANES if packed else width), LANES):
        store(at, simd.log(load(at)) if piece.log else splat(1.0) / load(at))
    _normalise(piece, span)


@inlined
def _fold_backward(piece: _Piece, span: Span) -> None:
    _sum_shares(piece, span, piece.sums)


def _over_pieces(name: str, fold: Any, write: Any) -> Any:
    """The loop that folds the cut pieces if it is `gathering`, and otherwise writes all."""

    @inlined
    def walk(chosen: range, job: Any, place: Any, scratch: int, packed: bool) -> None:
        kind, x, grad, out, width, log = job
        offsets, places, totals, gathering = place
        line = whole_vectors(width)
        for number in chosen:
            slot = ~places[number] if len(places) else -1
            peaks = scratch if slot < 0 else totals + 2 * line * slot
            begin, end = offsets[number] * width, offsets[number + 1] * width
            piece = _Piece(kind, x, grad, out, peaks, peaks + line, end - begin, log)
            if gathering == (slot >= 0):
                fold(piece, (begin, end, width, packed))
            if not gathering:
                write(piece, (begin, end, width, packed))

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
