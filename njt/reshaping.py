"""Works out where the batch and ragged axes go in a view of another shape."""

import itertools
import math
import operator
from collections import deque
from collections.abc import Sequence

from torch import Tensor

from njt.errors import Unsupported
from njt.layout import Layout, layout
from njt.sizes import holds, is_one, surely
from njt.structure import Frame, Size

# A prime that stands for a size of 0, which would hide the other factors of any product that it is in.
_ZERO = 1_000_003

_Axis = tuple[str, Size]


def viewed(old: Layout, sizes: Sequence[Size], shape: Sequence[Size]) -> tuple[Layout, list[Size]]:
    """The layout of the view, and its `values.shape[1:]`. `sizes` is `(B, T, *values.shape[1:])`."""
    empty = any(surely(size == 0) for size in sizes)
    axes = [(old.axes[i], _nonzero(sizes[slot])) for i, slot in enumerate(old.order)]
    shape = _resolved(shape, math.prod(size for _, size in axes), empty)
    stream = _coalesced(axes)
    dims: list[list[_Axis]] = []
    for i, size in enumerate(shape):
        dims.append(_take_one(stream, shape[i:]) if is_one(size) else _take(stream, size, dims, len(shape)))
    if not dims:
        raise Unsupported("the view has no dim for the batch")
    dims[-1] += [axis for axis in stream if axis[0] != "d"]
    spelling = ["".join(name for name, _ in dim) for dim in dims]
    if any("s" in dim and dim != "s" for dim in spelling):
        raise Unsupported("the view merges a second ragged dim with another dim")
    stored = [size for dim in dims for name, size in dim if name in "ds"]
    return layout(spelling), [0 if empty and size % _ZERO == 0 else size for size in stored]


def contiguous_strides(shape: Sequence[Size]) -> list[Size]:
    strides: list[Size] = [1] * len(shape)
    for i in reversed(range(len(shape) - 1)):
        strides[i] = strides[i + 1] * _nonzero(shape[i + 1], 1)
    return strides


def padded_strides(frame: Frame, values: Tensor) -> list[Size]:
    """The strides that the padded tensor would have if it were contiguous."""
    return contiguous_strides(frame.layout.shape(frame.axis_sizes(values)))


def _runs(shape: Sequence[Size], strides: Sequence[Size]) -> list[tuple[Size, Size]]:
    """The size and stride of each run of dims that could be merged into one."""
    runs: list[tuple[Size, Size]] = []
    for size, stride in zip(shape, strides, strict=True):
        if is_one(size):
            continue
        if runs and surely(runs[-1][1] == size * stride):
            runs[-1] = (runs[-1][0] * size, stride)
        else:
            runs.append((size, stride))
    return runs


def is_contiguous(shape: Sequence[Size], strides: Sequence[Size]) -> bool:
    runs = _runs(shape, strides)
    return not runs or (len(runs) == 1 and is_one(runs[0][1])) or any(surely(size == 0) for size in shape)


def can_view(shape: Sequence[Size], strides: Sequence[Size], new_shape: Sequence[Size]) -> bool:
    """Whether a dense tensor could take the new shape without a copy: no new dim may span two runs."""
    runs = _runs(shape, strides)
    if len(runs) < 2 or any(surely(size == 0) for size in shape):
        return True
    cuts = list(itertools.accumulate(_resolved(new_shape, math.prod(shape), False), operator.mul))
    ends = itertools.accumulate((size for size, _ in runs), operator.mul)
    return all(any(surely(end == cut) for cut in cuts) for end in ends)


def _nonzero(size: Size, instead: int = _ZERO) -> Size:
    return instead if surely(size == 0) else size


def _resolved(shape: Sequence[Size], total: Size, empty: bool) -> list[Size]:
    """With -1 worked out. That too is a symbol where Dynamo replays the view that made an input."""
    sizes = [_nonzero(size) for size in shape]
    unknown = [i for i, size in enumerate(shape) if holds(size == -1)]
    if empty and not unknown:
        unknown = [i for i, size in enumerate(shape) if surely(size == 0)][-1:]
    if len(unknown) == 1:
        sizes[unknown[0]] = total // math.prod(size for i, size in enumerate(sizes) if i != unknown[0])
    if len(unknown) > 1 or not holds(math.prod(sizes) == total):
        raise RuntimeError(f"shape '{list(shape)}' is invalid for a padded size of {0 if empty else total}")
    return sizes


def _coalesced(axes: list[_Axis]) -> deque[_Axis]:
    """Neighbouring dense axes may be cut anywhere, so make them one. Sizes of 1 stay apart, to be counted."""
    stream: deque[_Axis] = deque()
    last_dense = None
    for name, size in axes:
        if name != "d":
            last_dense = None
        elif not is_one(size) and last_dense is not None:
            stream[last_dense] = ("d", stream[last_dense][1] * size)
            continue
        elif not is_one(size):
            last_dense = len(stream)
        stream.append((name, size))
    return stream


def _take_one(stream: deque[_Axis], shape: Sequence[Size]) -> list[_Axis]:
    """Dims of size 1 keep their order, but there must be room for the jagged axes of size 1."""
    room = next((i for i, size in enumerate(shape) if not is_one(size)), len(shape))
    while stream and is_one(stream[0][1]):
        run = next((i for i, (_, size) in enumerate(stream) if not is_one(size)), len(stream))
        needed = sum(stream[i][0] != "d" for i in range(run))
        axis = stream.popleft()
        if axis[0] != "d" or needed < room:
            return [axis]
    return [("d", 1)]


def _take(stream: deque[_Axis], size: Size, earlier: list[list[_Axis]], ndim: int) -> list[_Axis]:
    taken: list[_Axis] = []
    while not is_one(size):
        name, available = stream.popleft()
        if is_one(available):
            if name != "d":
                backwards = not taken and earlier and _joins_previous(name, stream, len(earlier) == ndim - 1)
                (earlier[-1] if backwards else taken).append((name, 1))
        elif name == "d" and surely(available % size == 0):
            taken.append((name, size))
            if not is_one(available // size):
                stream.appendleft((name, available // size))
            break
        elif surely(size % available == 0) or holds(size == available) or holds(size % available == 0):
            taken.append((name, available))
            size = 1 if holds(size == available) else size // available
        elif name == "d" and holds(available % size == 0):
            taken.append((name, size))
            stream.appendleft((name, available // size))
            break
        else:
            raise Unsupported("the view cuts through the batch or a ragged dim")
    return taken


def _joins_previous(name: str, following: deque[_Axis], next_is_last: bool) -> bool:
    """Which neighbour a vanished size of 1 joined: models make B*T, T*B and B*H, and keep features apart."""
    if following and following[0][0] in "bt":
        return False
    return name != "b" or next_is_last
