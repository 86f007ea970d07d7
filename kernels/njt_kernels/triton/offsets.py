"""Offsets from one scan that also checks its input.

Each program sums what precedes its tile for itself, so none waits for another.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from njt_kernels import metadata, owned
from njt_kernels.entries import INT64_MAX
from njt_kernels.reference import offsets as reference
from njt_kernels.triton import chunks
from njt_kernels.triton.chunks import locate
from njt_kernels.triton.launch import launch

TILE = 2048
# Beyond this many tiles, a first launch sums each tile.
DIRECT_TILES = 16


@triton.jit
def _lengths(
    source: tl.tensor,
    stride: tl.tensor,
    selected: tl.tensor,
    choices: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    STEPS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The starts and lengths at `at`, and whether they exist.

    `source` holds lengths, offsets (STEPS), or indices into the offsets `selected`.
    """
    entry = tl.load(source + at * stride, mask=live, other=0).to(tl.int64)
    start, end, exists = tl.zeros_like(entry), entry, live
    if selected is not None:
        exists = live & (entry >= 0) & (entry < choices)
        start = tl.load(selected + entry, mask=exists, other=0)
        end = tl.load(selected + entry + 1, mask=exists, other=0)
    if STEPS:
        start, end = entry, tl.load(source + (at + 1) * stride, mask=live, other=0).to(tl.int64)
    return start, end - start, exists


@triton.jit(do_not_specialize=["stride", "choices", "count", "total", "longest"])
def _scan(
    source: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    sums: tl.tensor,
    stride: tl.int64,
    selected: tl.tensor,
    choices: tl.int64,
    count: tl.int64,
    total: tl.int64,
    longest: tl.int64,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """With no `out`, writes each tile's sum to `sums`. A negative `total` is unknown."""
    tile, lane = tl.program_id(0), tl.arange(0, TILE).to(tl.int64)
    at = tile.to(tl.int64) * TILE + lane
    live = at < count
    start, length, exists = _lengths(source, stride, selected, choices, at, live, STEPS)
    if out is None:
        tl.store(sums + tile, tl.sum(length))
    else:
        before = tl.zeros_like(length)
        if sums is None:
            for earlier in range(tile):
                others = earlier * TILE + lane
                before += _lengths(source, stride, selected, choices, others, lane >= 0, STEPS)[1]
        else:
            for first in range(0, tile, TILE):
                before += tl.load(sums + first + lane, mask=first + lane < tile, other=0)
        # The grid covers one entry more than there are lengths: the last offset.
        offset = tl.sum(before) + tl.cumsum(length, 0) - length
        safe = tl.maximum(tl.where(total < 0, offset, tl.minimum(offset, total)), 0)
        tl.store(out + at, safe, mask=at <= count)
        if starts is not None:
            tl.store(starts + at, start, mask=live)
            tl.device_assert(exists == live, "index out of range for the batch")
        if STEPS:
            tl.device_assert(tl.load(source) == 0, "offsets must start at 0")
        # Lengths that are not negative can overflow only to a negative sum.
        valid = (length >= 0) & (length <= longest) & (offset >= 0)
        valid &= (at != count) | (total < 0) | (offset == total)
        tl.device_assert(valid, "lengths must lie from 0 to max_length and sum to the number of rows")


@triton.jit(do_not_specialize=["rows", "count"])
def _row_index(
    out: tl.tensor,
    offsets: tl.tensor,
    rows: tl.int64,
    count: tl.tensor,
    PROBES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, _, sequence, position = locate(offsets, count, 1, PROBES, BLOCK)
    tl.store(out + row, sequence, mask=row < rows)
    tl.store(out + rows + row, position, mask=row < rows)


def lengths_to_offsets(lengths: Tensor, total: int | None, max_length: int | None) -> Tensor:
    if lengths.is_cpu:  # The interpreter skips device-side assertions.
        reference.lengths_to_offsets(lengths, total, max_length)
    return _launch_scan(lengths, total, max_length)


def copy_offsets(
    offsets: Tensor, device: torch.device | None, total: int | None, max_length: int | None
) -> Tensor:
    if device not in (None, offsets.device) or _known_off_device(offsets):
        return NotImplemented
    if offsets.is_cpu:
        reference.copy_offsets(offsets, device, total, max_length)
    return owned.share_identity(_launch_scan(offsets, total, max_length, steps=True), offsets)


def select_offsets(
    offsets: Tensor, index: Tensor, source_rows: int, total: int | None, max_length: int | None
) -> tuple[Tensor, Tensor]:
    if offsets.is_cpu:
        reference.select_offsets(offsets, index, source_rows, total, max_length)
    elif index.is_cpu:
        return NotImplemented
    starts = offsets.new_empty(index.shape[0])
    return starts, _launch_scan(index, total, max_length, selected=offsets, starts=starts)


def row_index(offsets: Tensor, rows: int) -> Tensor:
    out, count = offsets.new_empty((2, rows)), offsets.shape[0] - 1
    chunks.launch_over(_row_index, rows if count else 0, out, offsets, rows, count, chunks.PROBES)
    return out


def _known_off_device(offsets: Tensor) -> bool:
    """Whether a GPU's offsets have a host copy, which the reference checks and keeps."""
    return not offsets.is_cpu and metadata.known_host_offsets(offsets) is not None


def _launch_scan(
    source: Tensor,
    total: int | None,
    max_length: int | None,
    steps: bool = False,
    selected: Tensor | None = None,
    starts: Tensor | None = None,
) -> Tensor:
    count = source.shape[0] - steps
    out, tiles, sums = owned.empty(count, source.device), count // TILE + 1, None
    choices = 0 if selected is None else selected.shape[0] - 1
    bounds = -1 if total is None else total, INT64_MAX if max_length is None else max_length
    arguments = source.stride(0), selected, choices, count, *bounds, steps, TILE
    if tiles > DIRECT_TILES:
        sums = out.new_empty(tiles)
        launch(_scan, tiles, source, None, None, sums, *arguments, num_warps=8)
    launch(_scan, tiles, source, out, starts, sums, *arguments, num_warps=8, **chunks.ASSERTING)
    return owned.adopt(out, total)
