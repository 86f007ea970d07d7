"""Benchmarks: `python -m benchmarks [suite ...] --device cpu|cuda`."""
