"""Numba loops for the CPU, for the primitives where they beat the reference."""
