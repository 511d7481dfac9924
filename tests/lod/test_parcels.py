"""A table comes through pickling as it was."""

import pickle

import numpy as np
import pytest

from splatflow.lod.measure.parcels import Parcel

ROW = np.dtype([("name", "O"), ("box", "f8", 3), ("up", "U1"), ("adds", "?"), ("parts", "O")])


@pytest.mark.parametrize("chosen", [slice(None), slice(None, None, 2), slice(0)])
def test_every_kind_of_column_survives(chosen):
    rows = np.array([(f"t{n}", (n, -0.5, np.inf), "XYZ"[n], n == 1, (n, 7)) for n in range(3)], ROW)
    arrived = pickle.loads(pickle.dumps(Parcel(rows[chosen]))).rows
    assert arrived.dtype == ROW
    for name in ROW.names:
        assert arrived[name].tolist() == rows[chosen][name].tolist()
