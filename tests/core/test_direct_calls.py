"""What is written straight into a kernel gives the types and values that plain numba gives."""

import numba
import numpy as np
import pytest

from splatflow.core import jit
from splatflow.core.kernels import compiler


def calls(small, large, nan, floats):
    extremes = min(small, large), max(small, -3, large), min(nan, 1), max(1.5, nan, 2.5)
    wholes = int(small), int(floats[1]), int(small > large)
    views = np.float32(floats[1]).view(np.uint32), floats.view(np.int32), floats.view(np.uint8)
    views[1][0] = 0x40000000
    return *extremes, *wholes, *views, np.zeros((small, 2), np.uint16), np.zeros(3), floats


def room(count):
    return np.empty(count, np.uint8).size


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))


@pytest.mark.slow
def test_the_results_are_numbas():
    kernels = compiler.dispatcher_of(calls), numba.njit(calls)
    ours, plain = (
        kernel(np.uint8(3), 700, np.float32("nan"), np.float32([1, -2.75])) for kernel in kernels
    )
    np.testing.assert_equal(ours, plain)
    assert kernels[0].nopython_signatures == kernels[1].nopython_signatures


def test_a_negative_size_is_refused():
    kernel = jit.Deferred(room, is_kernel=True)
    assert kernel(5) == 5
    with pytest.raises(ValueError, match="negative dimensions"):
        kernel(-1)
