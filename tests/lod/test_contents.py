"""What the specifications allow inside a tile."""

import base64
import gzip
import io
import json
import math
import struct

import DracoPy
import meshopt
import numpy as np
import pytest
import trimesh

import splatflow as sf
from tests.lod.assets import (
    Model,
    composite,
    feature_table,
    grid,
    grid_arrays,
    legacy,
    one_tile,
    padded,
    save,
)

CORNER = np.array([[0, 0, 0], [3, 0, 0], [0, 4, 0]])
QUARTER_TURN_ABOUT_Z = [0, 0, math.sqrt(0.5), math.sqrt(0.5)]


def bounds(stats):
    assert stats.tile_problem.values.tolist() == [""]
    return np.array([stats.tile_low[0], stats.tile_high[0]])


def assert_is_corner(stats, copies=1):
    assert stats.tile_problem.values.tolist() == [""]
    assert stats.triangle_count == copies
    found = [stats[f"triangle_{name}_mean"].item() for name in ("area", "min_edge", "max_edge")]
    assert found == pytest.approx([6, 3, 5])


def test_a_scene_agrees_with_trimesh(tmp_path):
    scene = trimesh.Scene()
    skew = trimesh.transformations.compose_matrix([1, 2, 3], None, [0.3, 0.5, 0.7], [5, 6, 7])
    scene.add_geometry(trimesh.creation.icosphere(3), node_name="ball", transform=skew)
    scene.add_geometry(trimesh.creation.torus(2, 0.5), parent_node_name="ball", transform=skew)
    data = scene.export(file_type="glb")
    mesh = trimesh.load(io.BytesIO(data), "glb", process=False).to_mesh()
    edges = np.linalg.norm(mesh.triangles - np.roll(mesh.triangles, 1, axis=1), axis=2)
    stats = sf.lod_stats(save(tmp_path, {"scene.glb": data})).compute()
    expected = {"area": mesh.area_faces, "min_edge": edges.min(1), "max_edge": edges.max(1)}
    for name, values in expected.items():
        for part in ("mean", "min", "max"):
            found = stats[f"triangle_{name}_{part}"].item()
            assert found == pytest.approx(getattr(values, part)(), rel=1e-9)
    assert bounds(stats) == pytest.approx(mesh.bounds)
    assert stats.model_size_mean.item() == pytest.approx(mesh.extents.max())


def test_the_order_of_transforms(tmp_path):
    model = Model().mesh([[1, 2, 3]], mode=0, translation=[10, 0, 0], scale=[2, 2, 2])
    model.json["extensions"] = {"CESIUM_RTC": {"center": [0, 1000, 0]}}
    content = legacy(b"b3dm", {"BATCH_LENGTH": 0, "RTC_CENTER": [0, 0, 100]}, rest=model.glb())
    tripled = np.diag([3, 3, 3, 1]).ravel().tolist()
    stats = one_tile(tmp_path, content, up=None, transform=tripled)
    # (12, 4, 6) by its node, (12, -6, 4) with z up, then both centres, then the tile.
    assert bounds(stats)[0].tolist() == [36, 3 * 994, 3 * 104]
    assert bounds(one_tile(tmp_path, Model().mesh([[1, 2, 3]], mode=0).glb(), up="X"))[0, 2] == 1


def test_millimetres_survive_at_the_radius_of_the_earth(tmp_path):
    content = legacy(b"b3dm", {"RTC_CENTER": [6378137, 0, 0]}, rest=grid(4, side=2**-8))
    stats = one_tile(tmp_path, content)
    assert stats.degenerate_triangle_count == 0
    assert stats.triangle_min_edge_min == 2**-10


def test_interleaved_and_sparse_accessors(tmp_path):
    model = Model()
    rows = np.hstack([np.full((3, 2), 99), CORNER * [1, 0, 0]]).astype("<f4")
    sparse = {
        "count": 1,
        "indices": {"bufferView": model.view(b"\2"), "componentType": 5121},
        "values": {"bufferView": model.view(np.float32([0, 4, 0]).tobytes())},
    }
    view = model.view(rows.tobytes(), byteStride=20)
    positions = model.accessor(CORNER, bufferView=view, byteOffset=8, sparse=sparse)
    assert_is_corner(one_tile(tmp_path, model.mesh(positions).glb()))


@pytest.mark.parametrize(("dtype", "one"), [("uint8", 255), ("int8", 127), ("int16", 32767)])
def test_normalized_positions(tmp_path, dtype, one):
    model = Model()
    # The lowest signed value means -1, as the one above it does.
    far = one if dtype == "uint8" else -one - 1
    positions = model.accessor([[0, 0, 0], [one, 0, 0], [0, far, 0]], dtype, normalized=True)
    assert_is_corner(one_tile(tmp_path, model.mesh(positions, scale=[3, 4, 1]).glb()))


def test_only_what_is_drawn_counts(tmp_path):
    stray = [[np.nan, 0, 0], *CORNER[:2], [1e9, 0, 0], CORNER[2]]
    model = Model().mesh(stray, [1, 2, 4, 1]).mesh(CORNER, mode=3).mesh(CORNER + 50)
    model.json["scenes"][0]["nodes"].pop()
    stats = one_tile(tmp_path, model.glb())
    assert_is_corner(stats)
    assert bounds(stats).tolist() == [[0, 0, 0], [3, 4, 0]]


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("mode", [0, 4, 5, 6])
def test_a_long_primitive_is_measured_in_pieces(tmp_path, monkeypatch, mode, indexed):
    monkeypatch.setattr("splatflow.formats.gltf.primitives.ELEMENTS_PER_PIECE", 7)
    random = np.random.default_rng(3)
    positions = random.normal(size=(61, 3)).astype("f4").astype(float)
    order = random.permutation(61) if indexed else np.arange(61)
    stats = one_tile(tmp_path, Model().mesh(positions, order if indexed else None, mode).glb())
    faces = {
        0: np.empty((0, 3), int),
        4: np.arange(60).reshape(-1, 3),
        5: [[i, i + 1, i + 2] for i in range(59)],
        6: [[0, i + 1, i + 2] for i in range(59)],
    }[mode]
    areas = trimesh.triangles.area(positions[order[faces]])
    assert (stats.triangle_count, stats.point_count) == (len(areas), 61 * (mode == 0))
    assert stats.triangle_area_mean.fillna(0).item() * len(areas) == pytest.approx(areas.sum())


def test_gpu_instances_come_before_the_node(tmp_path):
    model = Model()
    attributes = {
        "TRANSLATION": model.accessor([[0, 0, 0], [0, 0, 7]]),
        "ROTATION": model.accessor([[0, 0, 0, 127], [0, 0, 127, 0]], "int8", normalized=True),
    }
    extensions = {"EXT_mesh_gpu_instancing": {"attributes": attributes}}
    model.mesh(CORNER, extensions=extensions, rotation=QUARTER_TURN_ABOUT_Z)
    stats = one_tile(tmp_path, model.glb())
    assert_is_corner(stats, copies=2)
    assert bounds(stats) == pytest.approx(np.array([[-4, -3, 0], [4, 3, 7]]))


def test_buffers_beside_the_file_or_embedded_and_gzip_under_a_plain_name(tmp_path):
    model = Model().mesh(CORNER)
    embedded = "data:application/octet-stream;base64," + base64.b64encode(model.body).decode()
    assert_is_corner(one_tile(tmp_path, model.gltf(embedded), name="a.gltf"))
    assert_is_corner(one_tile(tmp_path, model.gltf(embedded), name="model.json"))
    assert_is_corner(one_tile(tmp_path, model.glb(), name="no_suffix"))
    files = {"data/a b.bin": gzip.compress(model.body)}
    content = gzip.compress(json.dumps(model.gltf("../data/a%20b.bin")).encode())
    stats = one_tile(tmp_path, content, name="models/a.gltf", files=files)
    assert_is_corner(stats)
    assert stats.byte_count == len(content) + len(files["data/a b.bin"])


def test_gzip_longer_than_one_step(tmp_path):
    assert one_tile(tmp_path, gzip.compress(grid(400), 1)).triangle_count == 320_000


def test_draco(tmp_path):
    positions, faces = grid_arrays(4, side=8)
    model = Model().mesh(positions, faces)
    packed = DracoPy.encode(positions, faces, quantization_bits=20)
    model.json["meshes"][0]["primitives"][0]["extensions"] = {
        "KHR_draco_mesh_compression": {
            "bufferView": model.view(packed),
            "attributes": {"POSITION": 0},
        }
    }
    for accessor in model.json["accessors"]:
        del accessor["bufferView"]
    stats = one_tile(tmp_path, model.glb())
    assert (stats.triangle_count, stats.triangle_area_mean.item()) == (32, pytest.approx(2, 1e-4))


@pytest.mark.parametrize("extension", ["EXT_meshopt_compression", "KHR_meshopt_compression"])
def test_meshopt_with_a_filter_and_a_fallback_buffer(tmp_path, extension):
    model = Model().mesh(CORNER)
    packed = meshopt.encode_gltf_buffer(meshopt.encode_filter_exp(CORNER, 16), "ATTRIBUTES")
    packing = model.json["bufferViews"][model.view(packed)] | {
        "count": 3, "byteStride": 12, "mode": "ATTRIBUTES", "filter": "EXPONENTIAL",
    }  # fmt: skip
    model.json["bufferViews"][0] |= {"buffer": 1, "extensions": {extension: packing}}
    model.json["buffers"] = [{"byteLength": len(model.body)}, {"byteLength": 36}]
    assert_is_corner(one_tile(tmp_path, model.glb()))


@pytest.mark.parametrize("lengths", [(0, 8), (8, 0, 0)], ids=["20 bytes", "24 bytes"])
def test_the_older_b3dm_headers(tmp_path, lengths):
    rest = b'{"a": 1}' + Model().mesh(CORNER).glb()
    size = 12 + 4 * len(lengths) + len(rest)
    header = struct.pack(f"<4sII{len(lengths)}I", b"b3dm", 1, size, *lengths)
    assert_is_corner(one_tile(tmp_path, header + rest))


def test_a_json_chunk_that_is_padded_with_zeros(tmp_path):
    glb = Model().mesh(CORNER).glb()
    (size,) = struct.unpack_from("<I", glb, 12)
    header = struct.pack("<4sIII4s", b"glTF", 2, len(glb) + 8, size + 8, b"JSON")
    assert_is_corner(one_tile(tmp_path, header + glb[20 : 20 + size] + bytes(8) + glb[20 + size :]))


def test_gltf_1(tmp_path):
    accessor = {"bufferView": "v", "byteStride": 12, "componentType": 5126, "count": 3}
    gltf = {
        "scene": "s",
        "scenes": {"s": {"nodes": ["top"]}},
        "nodes": {"top": {"children": ["n"]}, "n": {"meshes": ["m", "m"]}},
        "meshes": {"m": {"primitives": [{"attributes": {"POSITION": "p"}}]}},
        "accessors": {"p": accessor | {"type": "VEC3"}},
        "bufferViews": {"v": {"buffer": "binary_glTF", "byteLength": 36}},
        "buffers": {"binary_glTF": {"uri": "data:,"}},
    }
    text = padded(json.dumps(gltf))
    header = struct.pack("<4sIIII", b"glTF", 1, 56 + len(text), len(text), 0)
    assert_is_corner(one_tile(tmp_path, header + text + CORNER.astype("<f4").tobytes()), copies=2)


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ({}, [1, 2, 3]),
        ({"SCALE": np.float32([2]), "SCALE_NON_UNIFORM": np.float32([1, 1, 5])}, [2, 4, 30]),
        ({"NORMAL_RIGHT": np.float32([0, 1, 0]), "NORMAL_UP": np.float32([0, 0, 1])}, [3, 1, 2]),
        (
            {
                "NORMAL_RIGHT_OCT32P": np.uint16([65535, 32768]),
                "NORMAL_UP_OCT32P": np.uint16([65535, 65535]),
            },
            [1, 3, -2],
        ),
        # On the equator at 90° east: east is -x, north is z and up is y.
        ({"EAST_NORTH_UP": True}, [-1, 3, 2]),
    ],
)
def test_i3dm_orientations(tmp_path, features, expected):
    table = feature_table(
        INSTANCES_LENGTH=np.uint32([1]),
        RTC_CENTER=[0, 6378000, 0],
        POSITION_QUANTIZED=np.uint16([0, 65535, 0]),
        QUANTIZED_VOLUME_OFFSET=[0, 100, 0],
        QUANTIZED_VOLUME_SCALE=np.float32([1, 37, 1]),
        **features,
    )
    content = legacy(b"i3dm", *table, Model().mesh([[1, 2, 3]], mode=0).glb(), 1)
    offset = bounds(one_tile(tmp_path, content))[0] - [0, 6378137, 0]
    assert offset == pytest.approx(expected, abs=1e-3)


def test_points_in_each_encoding_and_nested_composites(tmp_path):
    plain = feature_table(POINTS_LENGTH=3, POSITION=CORNER.astype("<f4"), RTC_CENTER=[0, 0, -1])
    quantized = feature_table(
        POINTS_LENGTH=1,
        POSITION_QUANTIZED=np.uint16([65535, 0, 0]),
        QUANTIZED_VOLUME_OFFSET=[1, 0, 0],
        QUANTIZED_VOLUME_SCALE=[8, 8, 8],
    )
    packed = DracoPy.encode(np.float32([[0, 0, 0], [0, 0, 16]]), quantization_bits=20)
    draco = {"properties": {"POSITION": 0}, "byteOffset": 0, "byteLength": len(packed)}
    compressed = {"POINTS_LENGTH": 2, "extensions": {"3DTILES_draco_point_compression": draco}}
    inner = composite(legacy(b"pnts", *quantized), legacy(b"pnts", compressed, packed))
    # Points are z up already, whatever the tileset says of its glTF.
    stats = one_tile(tmp_path, composite(legacy(b"pnts", *plain), inner), up="Y")
    assert (stats.point_count, stats.triangle_count, stats.model_count) == (6, 0, 1)
    assert bounds(stats) == pytest.approx(np.array([[0, 0, -1], [9, 4, 16]]), abs=1e-4)


def test_compressed_gaussian_splats_count_as_points(tmp_path):
    model = Model().mesh(CORNER, mode=0)
    model.json["accessors"][0] = {"count": 900, "min": [1, 1, 1], "max": [2, 2, 2]}
    model.json["meshes"][0]["primitives"][0]["extensions"] = {"KHR_gaussian_splatting": {}}
    stats = one_tile(tmp_path, model.glb())
    assert (stats.point_count, bounds(stats).tolist()) == (900, [[1, 1, 1], [2, 2, 2]])
