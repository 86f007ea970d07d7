"""A blocked product. The second matrix is packed once into panels, each as wide as the sums in registers."""

import numpy as np
import torch
from torch import Tensor

from njt_kernels.numba import runtime
from njt_kernels.numba.emitter import LANES
from njt_kernels.numba.matrices import PANEL, pack, panel_product
from njt_kernels.numba.routines import address_of, aligned, have_addresses, keep, routine, whole_vectors
from njt_kernels.numba.simd import load_some, store_some

# The rows and the depth of the block of the first matrix that stays in a core's own cache.
ROWS = 96
DEPTH = 512
# With fewer rows, columns or terms than this, packing costs more than it gains.
LEAST = 32

# The address of a matrix, and its two strides.
_Operand = tuple[int, int, int]


def matrix_product(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    shape = rows, depth, columns = (*a.shape, b.shape[1])
    if a.dtype is not torch.float32 or min(shape) < LEAST or not have_addresses(a, b, bias):
        return NotImplemented
    panels, blocks = -(-columns // PANEL), -(-depth // DEPTH)
    packed = runtime.empty((panels, -(-depth // LANES) * LANES, PANEL), a.dtype)
    _pack_panels(panels * blocks, 2 * packed.nbytes, address_of(packed), _operand(b), depth, columns)
    out, bias = runtime.empty((rows, columns), a.dtype), None if bias is None else bias.contiguous()
    operands = address_of(out), _operand(a), address_of(packed), 0 if bias is None else address_of(bias)
    _multiply(-(-rows // ROWS) * panels, rows * depth * columns // 4, *operands, shape)
    return out


def _operand(matrix: Tensor) -> _Operand:
    row_stride, column_stride = matrix.stride()
    return address_of(matrix), row_stride, column_stride


@routine
def _panel(packed: int, depth: int, panel: int, done: int) -> tuple[int, int]:
    return packed + (panel * whole_vectors(depth) + done) * PANEL, PANEL


@runtime.loop
def _pack_panels(begin: int, end: int, packed: int, b: _Operand, depth: int, columns: int) -> None:
    panels = -(-columns // PANEL)
    for item in range(begin, end):
        done, panel = item // panels * DEPTH, item % panels
        corner, width = b[0] + done * b[1] + panel * PANEL * b[2], min(PANEL, columns - panel * PANEL)
        pack(_panel(packed, depth, panel, done), corner, b[1:], min(DEPTH, depth - done), width, np.float32)


@runtime.loop
def _multiply(
    begin: int, end: int, out: int, a: _Operand, packed: int, bias: int, shape: tuple[int, int, int]
) -> None:
    """An item is one panel of one block of rows."""
    rows, depth, columns = shape
    panels, scratch = -(-columns // PANEL), np.empty(0 if a[2] == 1 else DEPTH * ROWS + LANES, np.float32)
    for block in range(begin // panels, (end - 1) // panels + 1):
        top, height = block * ROWS, min(ROWS, rows - block * ROWS)
        for done in range(0, depth, DEPTH):
            steps = min(DEPTH, depth - done)
            left, step = (a[0] + top * a[1] + done * a[2], a[1]), a[2]
            if step != 1:
                pack((aligned(scratch), ROWS), left[0], (step, a[1]), steps, height, np.float32)
                left, step = (aligned(scratch), 1), ROWS
            for panel in range(max(begin - block * panels, 0), min(end - block * panels, panels)):
                corner, width = out + top * columns + panel * PANEL, min(PANEL, columns - panel * PANEL)
                if bias and done == 0:
                    _repeat((corner, columns), bias + panel * PANEL, height, width)
                right, add = _panel(packed, depth, panel, done), bias != 0 or done > 0
                panel_product((corner, columns), left, step, right, (height, steps, width), add)
    keep(scratch)


@routine
def _repeat(to: tuple[int, int], row: int, rows: int, columns: int) -> None:
    for column in range(0, columns, LANES):
        vector = load_some(row + column, columns - column, np.float32)
        for each in range(rows):
            store_some(to[0] + each * to[1] + column, vector, columns - column, np.float32)
