"""A PLY in some spatial order is read again and not held, which changes no byte."""

from unittest import mock

import numpy as np
import pytest

import splatflow as sf
from splatflow.splats.sort import arrange
from splatflow.splats.sort.rereading import Rereading
from tests.support.outputs import random_cloud

EDITS = {
    "none": lambda cloud: cloud,
    "a filter": lambda cloud: sf.keep_where(cloud, sf.opacity(cloud) > 0.1),
    "no harmonics": lambda cloud: cloud.drop_vars("sh_rest"),
    "a move": lambda cloud: sf.transform(cloud, translate=(1, 2, 3)),
}


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder, cloud = tmp_path_factory.mktemp("scans"), random_cloud(400_003)
    harmonics = np.random.default_rng(1).standard_normal((400_003, 3, 3), np.float32) / 8
    cloud["sh_rest"] = ("splat", "channel", "coeff"), harmonics
    cloud["position"].values[[7, 200_000, -1]] = [[np.nan] * 3, [9e5] * 3, [-9e5] * 3]
    sf.write_cloud(cloud, folder / "shuffled.ply")
    sf.write_cloud(cloud, folder / "morton.ply", order="morton")
    # Its order is spatial, but not the one that is wanted.
    ordered = sf.open_cloud(folder / "morton.ply").compute()
    rows = np.roll(np.arange(400_003)[::-1], 123_456)
    sf.write_cloud(ordered.isel(splat=rows), folder / "ordered.ply")
    # With a few strays in every part of the file, every range would read all of it.
    rows[::100] = np.random.default_rng(2).permutation(rows[::100])
    sf.write_cloud(ordered.isel(splat=rows), folder / "strays.ply")
    return folder


@pytest.mark.filterwarnings("ignore::splatflow.SplatflowWarning")
@pytest.mark.parametrize(
    ("scan", "edit", "name", "is_reread"),
    [
        ("ordered", "none", "a.compressed.ply", True),
        ("ordered", "a filter", "a.compressed.ply", True),
        ("ordered", "no harmonics", "a.compressed.ply", True),
        ("ordered", "none", "a.splat", True),
        ("ordered", "a move", "a.compressed.ply", False),
        ("strays", "none", "a.compressed.ply", False),
        ("shuffled", "none", "a.compressed.ply", False),
    ],
)
def test_the_bytes_are_those_of_a_sort_that_holds_all(scans, scan, edit, name, is_reread, tmp_path):
    cloud = EDITS[edit](sf.open_cloud(scans / f"{scan}.ply"))
    resources = sf.Resources(memory="2GB", workers=2)
    with mock.patch.object(Rereading, "read", autospec=True) as spy:
        sf.write_cloud(cloud, held := tmp_path / "held" / name, order="tight", resources=resources)
    assert not spy.called
    watched = {"autospec": True, "side_effect": Rereading.read}
    with (
        mock.patch.object(arrange, "LEAST_RECORD_BYTES", 0),
        mock.patch.object(Rereading, "read", **watched) as spy,
    ):
        sf.write_cloud(cloud, tmp_path / name, order="tight", resources=resources)
    assert spy.called == is_reread
    assert (tmp_path / name).read_bytes() == held.read_bytes()
