"""Compile kernels in other processes, since numba compiles one at a time."""
