"""How kernels are compiled, cached and loaded. `core/jit.py` is their way in."""
