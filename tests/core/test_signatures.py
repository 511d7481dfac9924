"""The list of signatures fits the source. `tests/support/signatures.py` holds it against runs."""

import inspect

import numba
import numpy as np

from splatflow.core.kernels import signatures
from tests.support.signatures import kernels_in_source, updated


def test_every_kernel_is_listed_with_its_arguments():
    """To mend the list, run a test that uses the kernel, with `--update-signatures`."""
    lines = signatures.listed()
    assert set(map(signatures.name_in, lines)) == kernels_in_source()
    for line in lines:
        kernel, kinds = signatures.kernel_of(line), signatures.types_in(line)
        inspect.signature(kernel).bind(*kinds)


def test_a_line_gives_back_the_types_that_numba_sees():
    table = np.zeros((4, 6), np.float32)
    arrays = table, table.T, table[:, ::2], np.frombuffer(bytes(9), "u4", offset=1), table > 0
    values = *arrays, 1, 0.5, True, None, np.uint16(1), (1, 2), (table, 1), (1,)
    kinds = tuple(map(numba.typeof, values))
    assert signatures.types_in(signatures.line_of(updated, values)) == kinds
    assert len({signatures.kinds_of((value,)) for value in values}) == len(set(kinds))


def test_updating_replaces_what_changed_and_keeps_what_did_not_run():
    listed = {"m:idle(int64)", "m:changed(int64)", "m:gone(int64)", "m:two(int64)", "m:two(none)"}
    used = {"m:changed(float32)", "m:new(int64)", "m:two(none)"}
    assert updated(listed, used, {"m:idle", "m:changed", "m:new", "m:two"}) == [
        "m:changed(float32)",
        "m:idle(int64)",
        "m:new(int64)",
        "m:two(int64)",
        "m:two(none)",
    ]
