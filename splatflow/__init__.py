"""Streaming dataflow for 3D data that is bigger than memory.

The names in ``__all__``, which ``__init__.pyi`` lists, are public. Submodules are not.
"""

import lazy_loader

# Resolved on first use: dask, xarray and numba take seconds to import, which `--help` must not pay.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "__version__"]
