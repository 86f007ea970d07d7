"""Checks of the entries of lengths, indices and ranges on the host, which name the entry at fault."""

import itertools

import numpy as np

from njt_kernels import checks

INT64_MAX = 2**63 - 1


def check_lengths(op: str, lengths: np.ndarray, total: int | None, max_length: int | None) -> None:
    """Require lengths from 0 to `max_length` whose sum fits int64 and is `total`."""
    if lengths.min(initial=0) < 0:
        at = int((lengths < 0).argmax())
        raise ValueError(f"{op}: lengths must not be negative, but lengths[{at}] is {lengths[at]}")
    longest = int(lengths.max(initial=0))
    if max_length is not None and longest > max_length:
        at = int((lengths > max_length).argmax())
        raise ValueError(f"{op}: sequence {at} has {lengths[at]} rows, more than max_length={max_length}")
    if longest * len(lengths) > INT64_MAX:
        for at, end in enumerate(itertools.accumulate(lengths.tolist())):
            if end > INT64_MAX:
                raise ValueError(f"{op}: the sum of the lengths overflows int64 at lengths[{at}]")
    if total is not None and (found := lengths.sum(dtype=np.int64)) != total:
        raise ValueError(f"{op}: the lengths sum to {found}, but there should be {total} rows")


def check_offsets(op: str, offsets: np.ndarray, total: int | None, max_length: int | None) -> None:
    """Require offsets that rise from 0 to `total` in steps of at most `max_length`."""
    checks.check_host_offsets(op, offsets, total)
    if max_length is not None:
        check_lengths(op, offsets[1:] - offsets[:-1], None, max_length)


def check_index(op: str, index: np.ndarray, count: int) -> None:
    """Require indices from 0 to `count` - 1."""
    outside = (index < 0) | (index >= count)
    if outside.any():
        at = int(outside.argmax())
        raise IndexError(f"{op}: index[{at}] is {index[at]}, out of range for {count} sequences")


def check_ranges(op: str, starts: np.ndarray, offsets: np.ndarray, rows: int) -> None:
    """Require that each segment that has rows lies within `rows` rows when it begins at its start."""
    lengths = offsets[1:] - offsets[:-1]
    outside = (lengths > 0) & ((starts < 0) | (starts > rows - lengths))
    if outside.any():
        at = int(outside.argmax())
        raise IndexError(
            f"{op}: starts[{at}] is {starts[at]} and its segment has {lengths[at]} rows, "
            f"out of range for {rows} rows"
        )
