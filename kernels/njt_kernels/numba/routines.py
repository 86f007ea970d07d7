"""What the loops in vectors share: how their parts compile, and the addresses of tensors and scratch."""

import numba
import numpy as np
from torch import Tensor

from njt_kernels.numba.emitter import LANES

routine = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inlined = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)


def have_addresses(*tensors: Tensor | None) -> bool:
    """False if one starts in mid-element, as a view of a byte buffer may."""
    return not any(tensor is not None and tensor.data_ptr() % tensor.itemsize for tensor in tensors)


def address_of(tensor: Tensor) -> int:
    """The caller must keep the tensor alive."""
    return tensor.data_ptr() // tensor.itemsize


@routine
def whole_vectors(count: int) -> int:
    return (count + LANES - 1) & -LANES


@routine
def aligned(scratch: np.ndarray) -> int:
    """The first address of a whole vector. Call it inside the loop that uses the buffer, or see `keep`."""
    return whole_vectors(np.int64(scratch.ctypes.data) >> 2)


@routine
def keep(scratch: np.ndarray) -> None:
    """Numba frees an array after its last mention, though its address may still be in use."""
    scratch[:1] = 0
