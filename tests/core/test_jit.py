import numba
import numpy as np
import pytest

from splatflow.core import lanes
from splatflow.core.intrinsics import gather_cached_columns, gather_columns
from splatflow.core.kernels import compiler
from splatflow.splats.levels.exponential import exp


def test_a_users_function_compiles_after_a_kernel_that_shares_numbas_own():
    def filled(count):
        return np.full(count, 2.5).sum()

    assert compiler.dispatcher_of(filled)(4) == 10
    assert numba.njit(error_model="numpy")(filled)(2) == 5


@pytest.mark.parametrize("gather", [gather_columns, gather_cached_columns])
@pytest.mark.parametrize(("width", "dtype"), [(3, "f4"), (4, "f8"), (11, "u4"), (16, "f4")])
def test_gathering_columns_equals_indexing(gather, width, dtype):
    @numba.njit
    def run(columns, source, rows):
        gather(columns, source, 17, rows, width)

    random = np.random.default_rng(0)
    source = random.integers(1, 1000, (50, 17)).astype(dtype)
    for count in (0, 1, 7, 8, 9, 15, 16, 17, 40, 60):
        rows, columns = random.integers(50, size=count), np.zeros((width, 40), dtype)
        run(columns, source, rows)
        np.testing.assert_array_equal(columns[:, :count], source[rows[:40], :width].T)
        assert not columns[:, count:].any()


def test_the_vector_exponential_is_as_close_as_it_says():
    ours, powers = numba.njit(lambda power: exp(power)), np.linspace(-100, 100, 20_001)
    np.testing.assert_allclose([ours(power) for power in powers], np.exp(powers), rtol=1e-13)


def test_lanes_transpose_rows_and_their_exp_and_log_are_as_close_as_they_say():
    def run(table, rows, found):
        for first in range(0, len(rows), lanes.LANES):
            power, value = lanes.load_columns(table, 2, rows, first, len(rows) - 1)
            columns = lanes.exp(power), lanes.log(value), power
            lanes.store_columns(found, columns, None, first, len(rows) - 1)

    count = 2001
    columns = np.linspace(-80, 80, count), np.geomspace(1e-37, 1e38, count), np.zeros(count)
    table, rows = np.stack(columns, 1, dtype="f4"), np.random.default_rng(0).permutation(count)
    found = np.zeros((count + 1, 3), np.float32)
    compiler.dispatcher_of(run)(table, rows, found)
    power, value, _ = table[rows].astype(np.float64).T
    np.testing.assert_allclose(found[:-1, 0], np.exp(power), rtol=3e-7)
    np.testing.assert_allclose(found[:-1, 1], np.log(value), rtol=3e-7, atol=3e-7)
    np.testing.assert_array_equal(found[:, 2], [*power, 0])
