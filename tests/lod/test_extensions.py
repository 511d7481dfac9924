"""Positions in SPZ, and indices that restart a primitive: only faulty tiles get a finding."""

import gzip
import struct

import numpy as np
import pytest

import splatflow as sf
from tests.lod.assets import Model, save, tile, tileset

RESTART = "KHR_mesh_primitive_restart"
HEXAGON = [(np.cos(turn), np.sin(turn), 0) for turn in np.arange(6) * np.pi / 3]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("splatflow.formats.gltf.primitives.ELEMENTS_PER_PIECE", 3)


def audited(folder, model, half=1):
    volume = {"box": [0, 0, 0, half, 0, 0, 0, half, 0, 0, 0, half]}
    files = {"tileset.json": tileset(tile("a.glb", boundingVolume=volume)), "a.glb": model.glb()}
    stats = sf.lod_stats(save(folder, files)).compute()
    return stats, [finding.id for finding in sf.check_lod(stats)]


def spz_tile(half, kept=None):
    """The corners of a cube, under an accessor that declares -1 to 1."""
    fixed = ((np.indices((2, 2, 2)).reshape(3, 8).T * 2 - 1) * half * 4096).astype("<i4", order="C")
    packed = struct.pack("<4sIIBBBB", b"NGSP", 2, 8, 0, 12, 0, 0)
    packed += fixed.view("u1").reshape(-1, 4)[:, :3].tobytes() + bytes([128] * 80)
    model = Model()
    accessor = {"componentType": 5126, "count": 8, "type": "VEC3", "min": [-1] * 3, "max": [1] * 3}
    model.mesh(model.append("accessors", accessor), mode=0)
    view = model.view(gzip.compress(packed[:kept]))
    packing = {"KHR_gaussian_splatting_compression_spz_2": {"bufferView": view}}
    extensions = {"KHR_gaussian_splatting": {"extensions": packing}}
    model.json["meshes"][0]["primitives"][0]["extensions"] = extensions
    return model


@pytest.mark.parametrize(
    ("content", "volume", "rules"),
    [
        (0.25, 0.25, []),
        (20, 20, []),
        (20, 1, ["ContentOutsideBoundingVolume"]),
        (0.125, 1, ["BoundingVolumeTooLoose"]),
    ],
)
def test_an_spz_is_judged_by_its_positions(content, volume, rules, tmp_path):
    stats, found = audited(tmp_path, spz_tile(content), volume)
    assert (found, stats.splat_count.item()) == (rules, 8)


def test_an_spz_that_is_cut_short_is_missing_content(tmp_path):
    stats, found = audited(tmp_path, spz_tile(1, kept=50))
    assert found == ["MissingContent"]
    assert stats.tile_problem.item().startswith("a.glb has an SPZ that is cut short")


def restarted(mode, runs, dtype="uint32", used=(RESTART,)):
    model = Model().mesh(HEXAGON, mode=mode)
    indices = [index for run in runs for index in (*run, np.iinfo(dtype).max)][:-1]
    model.json["meshes"][0]["primitives"][0]["indices"] = model.accessor(indices, dtype)
    model.json["extensionsUsed"] = model.json["extensionsRequired"] = list(used)
    return model


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
@pytest.mark.parametrize("mode", [2, 3, 5, 6])
def test_a_restart_draws_what_separate_primitives_do(mode, dtype, tmp_path):
    runs = [[0, 1, 2], [], [], [], [3, 4], [5, 0, 1, 2, 3, 4], [2, 4, 0]]
    apart = Model()
    for run in filter(None, runs):
        apart.mesh(HEXAGON, run, mode)
    ours, found = audited(tmp_path / "restarted", restarted(mode, runs, dtype))
    expected, _ = audited(tmp_path / "apart", apart)
    assert (found, ours.triangle_count.item()) == ([], 6 if mode > 4 else 0)
    for name in ("triangle_area_mean", "triangle_max_edge_mean", "model_size_mean"):
        np.testing.assert_allclose(ours[name], expected[name])


@pytest.mark.parametrize(
    "model",
    [
        restarted(3, [[0, 1], [2, 3]], used=()),
        restarted(3, [[0, 1], [2, 6]]),
        restarted(4, [[0, 1], [2, 3, 4]]),
    ],
    ids=["undeclared", "another index", "a list of triangles"],
)
def test_other_indices_out_of_range_are_still_faults(model, tmp_path):
    stats, found = audited(tmp_path, model)
    assert found == ["MissingContent"]
    assert "index out of range" in stats.tile_problem.item()
