"""An `exp` that vectorizes, and is the same with every maths library.

Cached kernels do not notice an edit to this file: delete `__pycache__` after one.
"""

import math

import numpy as np

from splatflow.core.jit import inline

_LOG_2 = math.log(2)
_SERIES = tuple(1 / math.factorial(power) for power in range(11, -1, -1))


@inline
def exp(power: float) -> float:
    """Within 1e-13 of the true value, for a power within ±100."""
    twos = np.floor(power * (1 / _LOG_2) + 0.5)
    rest, total = power - twos * _LOG_2, 0.0
    for term in _SERIES:
        total = total * rest + term
    return float(total * np.int64((np.int64(np.int32(twos)) + 1023) << 52).view(np.float64))
