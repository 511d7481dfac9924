"""`.glb` both ways with splat-transform and Khronos's validator, and glTF as others write it."""

import base64
import gzip
import json
import struct
from pathlib import Path

import numpy as np
import pytest

import splatflow as sf
from splatflow.splats.writers import glb
from tests.splats.geodesy import site
from tests.splats.reference import SH_C0, covariances
from tests.splats.sources.plies import as_cloud, opened, world
from tests.support.node import run_node
from tests.support.web_formats import errors, load_ply, random_block, save_ply

K = "KHR_gaussian_splatting"
HALF_TURN = np.diag([-1.0, -1, 1])


def values(cloud):
    return {name: cloud[name].values for name in cloud.data_vars}


def split(path):
    data = path.read_bytes()
    (size,) = struct.unpack_from("<I", data, 12)
    return json.loads(data[20 : 20 + size]), data[28 + size :]


def tables(path):
    document, body = split(path)
    found = {}
    for name, index in document["meshes"][0]["primitives"][0]["attributes"].items():
        accessor = document["accessors"][index]
        view, kind = document["bufferViews"][accessor["bufferView"]], accessor["componentType"]
        stored = np.frombuffer(
            body[view["byteOffset"] :][: view["byteLength"]], "f4" if kind == 5126 else "u1"
        )
        found[name] = stored.reshape(accessor["count"], -1)
    return found


@pytest.mark.parametrize("coeffs", [0, 15])
def test_both_ways_with_the_peer(coeffs, peer, tmp_path):
    block = random_block(500, coeffs)
    peer(save_ply(block, tmp_path / "in.ply"), tmp_path / "theirs.glb")
    cloud, said = opened(tmp_path / "theirs.glb")
    assert (said, cloud.attrs) == ([], {"up": "-y"})
    assert max(errors(values(cloud), block).values()) < 1e-6
    sf.write_cloud(as_cloud(block), tmp_path / "ours.glb")
    peer(tmp_path / "ours.glb", tmp_path / "back.ply")
    assert max(errors(load_ply(tmp_path / "back.ply"), block).values()) < 1e-6
    ours, theirs = tables(tmp_path / "ours.glb"), tables(tmp_path / "theirs.glb")
    assert ours.keys() == theirs.keys()
    # The peer leaves these in sRGB, where the extension asks for linear light.
    srgb = theirs["COLOR_0"] / 255
    linear = np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    np.testing.assert_allclose(ours["COLOR_0"], 255 * np.c_[linear[:, :3], srgb[:, 3]], 0, 2.5)


def test_the_validator_objects_only_to_the_attributes_that_it_does_not_know(tmp_path):
    sf.write_cloud(as_cloud(random_block(50, 3)), tmp_path / "a.glb")
    sf.write_cloud(as_cloud(random_block(50, 3)), tmp_path / "tileset.json", location=(0, 0, 0))
    script = Path(__file__).with_name("validate.mjs")
    for file in (tmp_path / "a.glb", *tmp_path.glob("tiles/*/*.glb")):
        found = run_node(script, "gltf-validator", file)
        assert {code for code, _ in found} == {"MESH_PRIMITIVE_INVALID_ATTRIBUTE"}
        assert all(f"/{K}:" in pointer for _, pointer in found)


@pytest.mark.parametrize("up", ["x", "y", "z", "-x", "-y", "-z"])
def test_any_up_axis_becomes_y_and_comes_back(up, tmp_path):
    block = random_block(50, 8)
    sf.write_cloud(as_cloud(block, up="x"), tmp_path / "a.glb", up=up)
    heights = block["position"][:, "xyz".index(up[-1])] * (-1 if up[0] == "-" else 1)
    np.testing.assert_array_equal(tables(tmp_path / "a.glb")["POSITION"][:, 1], heights)
    cloud = sf.open_cloud(tmp_path / "a.glb")
    assert cloud.up == up
    assert max(errors(values(cloud), block).values()) < 1e-5


@pytest.mark.parametrize("crs", ["EPSG:32632", "EPSG:4978"])
def test_a_site_keeps_its_place(crs, tmp_path):
    cloud = sf.reproject(site(50), crs).assign_attrs(render_mode="mip")
    sf.write_cloud(cloud, tmp_path / "a.glb")
    assert np.abs(tables(tmp_path / "a.glb")["POSITION"][:, 1]).max() < 55
    back = sf.open_cloud(tmp_path / "a.glb")
    assert back.attrs == cloud.attrs
    np.testing.assert_allclose(world(back), world(cloud), 0, 0.001)


def older_gltf(block, nodes):
    """Interleaved, with integer rotations, the older names, and colours in COLOR_0 alone."""
    unit = block["rotation"] / np.linalg.norm(block["rotation"], axis=1, keepdims=True)
    opacity = 1 / (1 + np.exp(-block["opacity_logit"]))
    columns = {
        "POSITION": block["position"],
        "_SCALE": np.exp(block["log_scale"]),
        "_ROTATION": np.rint(np.roll(unit, -1, axis=1) * 32767).astype("<i2"),
        "COLOR_0": np.rint(np.c_[block["sh_dc"] * SH_C0 + 0.5, opacity] * 65535).astype("<u2"),
    } | {f"_SH_DEGREE_1_COEF_{n}": block["sh_rest"][:, :, n].copy() for n in range(3)}
    rows, accessors, offset = np.hstack([at.view("u1") for at in columns.values()]), [], 0
    for at in columns.values():
        kind = {"f": 5126, "i": 5122, "u": 5123}[at.dtype.kind]
        form = {"componentType": kind, "normalized": kind != 5126, "type": f"VEC{at.shape[1]}"}
        accessors.append({"bufferView": 0, "byteOffset": offset, "count": len(at), **form})
        offset += at[0].nbytes
    attributes = {name: index for index, name in enumerate(columns)}
    return rows.tobytes(), {
        "asset": {"version": "2.0"},
        "nodes": nodes,
        "meshes": [{"primitives": [{"mode": 0, "attributes": attributes}]}],
        "accessors": accessors,
        "bufferViews": [{"buffer": 0, "byteLength": rows.size, "byteStride": offset}],
    }


@pytest.mark.parametrize("embedded", [False, True])
def test_an_older_gltf_under_nodes_that_turn_stretch_and_mirror_it(embedded, tmp_path):
    block = random_block(60, 3)
    leaves = [{"mesh": 0, "scale": [1, 3, -2]}, {"mesh": 0, "rotation": [0, 0.6, 0, 0.8]}]
    body, document = older_gltf(block, [{"translation": [7e5, 1, 2], "children": [1, 2]}, *leaves])
    (tmp_path / "my data.bin").write_bytes(body)
    uri = f"data:;base64,{base64.b64encode(body).decode()}" if embedded else "my%20data.bin"
    document["buffers"] = [{"byteLength": len(body), "uri": uri}]
    (tmp_path / "a.gltf").write_text(json.dumps(document), "utf-8-sig")
    cloud, said = opened(tmp_path / "a.gltf")
    assert said == []
    turn = np.array([[0.28, 0, 0.96], [0, 1, 0], [-0.96, 0, 0.28]])
    for half, matrix in ((slice(60), np.diag([1, 3, -2])), (slice(60, None), turn)):
        own, matrix = cloud.isel(splat=half), HALF_TURN @ matrix
        expected = block["position"] @ matrix.T + [-7e5, -1, 2]
        np.testing.assert_allclose(world(own), expected, 0, 1e-5)
        np.testing.assert_allclose(
            covariances(own), matrix @ covariances(block) @ matrix.T, 0, 2e-5
        )
        np.testing.assert_allclose(own.sh_dc, block["sh_dc"], 0, 1e-4)


@pytest.mark.parametrize("count", [100, 140_000])
@pytest.mark.parametrize("older", [False, True])
def test_a_primitive_that_holds_an_spz(count, older, tmp_path):
    sf.write_cloud(as_cloud(random_block(count)), tmp_path / "a.spz", spz_version=2)
    packed, place = b"skip" + (tmp_path / "a.spz").read_bytes(), {"bufferView": 0}
    extensions = {K: {"extensions": {f"{K}_compression_spz_2": place}}}
    extensions = {"KHR_spz_gaussian_splats_compression": place} if older else extensions
    document = {
        "nodes": [{"mesh": 0, "rotation": [0, 0, 1, 0]}],
        "meshes": [{"primitives": [{"mode": 0, "attributes": {}, "extensions": extensions}]}],
        "bufferViews": [{"buffer": 0, "byteOffset": 4, "byteLength": len(packed) - 4}],
        "buffers": [{"byteLength": len(packed)}],
    }
    text = json.dumps(document).encode()
    head = struct.pack("<4sIII4s", b"glTF", 2, 28 + len(text) + len(packed), len(text), b"JSON")
    data = head + text + struct.pack("<I4s", len(packed), b"BIN\0") + packed
    (tmp_path / "a.glb").write_bytes(gzip.compress(data, 1) if older else data)
    assert sf.open_cloud(tmp_path / "a.glb").equals(sf.open_cloud(tmp_path / "a.spz"))


def edited(block, path, edit):
    """Write a file, and let `edit(document, primitive)` change it and return more of its buffer."""
    sf.write_cloud(as_cloud(block, up="-y"), path)
    document, body = split(path)
    body += edit(document, document["meshes"][0]["primitives"][0]) or b""
    document["buffers"][0]["byteLength"] = len(body)
    text = json.dumps(document).encode()
    head = struct.pack("<4sIII4s", b"glTF", 2, 28 + len(text) + len(body), len(text), b"JSON")
    path.write_bytes(head + text + struct.pack("<I4s", len(body), b"BIN\0") + body)
    return path


def appended(document, values):
    """Return the number of an accessor for values that follow the buffer, and their bytes."""
    view = {"byteOffset": document["buffers"][0]["byteLength"], "byteLength": values.nbytes}
    document["bufferViews"].append({"buffer": 0, **view})
    form = {"componentType": {"u": 5125, "f": 5126}[values.dtype.kind], "type": "SCALAR"}
    place = {"bufferView": len(document["bufferViews"]) - 1, "count": len(values)}
    document["accessors"].append(form | place)
    return len(document["accessors"]) - 1, values.tobytes()


@pytest.mark.parametrize("indices", [[69_999, 3, 66_000, 4], [3, 70_000]])
def test_indices_choose_the_splats(indices, tmp_path):
    def edit(document, primitive):
        primitive["indices"], data = appended(document, np.array(indices, "<u4"))
        return data

    block = random_block(70_000)
    position = sf.open_cloud(edited(block, tmp_path / "a.glb", edit)).position
    if max(indices) < 70_000:
        np.testing.assert_array_equal(position, block["position"][indices])
    else:
        with pytest.raises(sf.SplatflowError, match=r"a\.glb has an index out of range: 70,000"):
            position.compute()


def test_opacities_outside_0_to_1_are_logits(tmp_path):
    logits = np.linspace(0, 3, 3000, dtype="<f4")

    def edit(document, primitive):
        primitive["attributes"][f"{K}:OPACITY"], data = appended(document, logits)
        return data

    cloud = sf.open_cloud(edited(random_block(3000), tmp_path / "a.glb", edit))
    np.testing.assert_array_equal(cloud.opacity_logit, logits)


def test_linear_colours_become_srgb(tmp_path):
    block = random_block(2, 3)
    block["sh_dc"][:], block["sh_rest"][:] = (np.array([0.5, 0.2159, 0]) - 0.5) / SH_C0, 0.01

    def edit(_, primitive):
        primitive["extensions"][K]["colorSpace"] = "lin_rec709_display"

    cloud, said = opened(edited(block, tmp_path / "a.glb", edit))
    assert said == []
    np.testing.assert_allclose(sf.colour(cloud)[0], [0.7354, 128 / 255, 0], 0, 1e-3)
    slope = 1.055 / 2.4 * 0.5 ** (1 / 2.4 - 1)
    np.testing.assert_allclose(cloud.sh_rest[0, 0], 0.01 * slope, 1e-3)


@pytest.mark.parametrize("required", [[], ["EXT_other_kernel"]])
def test_another_kernel_is_an_ellipse_unless_it_is_required(required, tmp_path):
    def edit(document, primitive):
        primitive["extensions"][K]["kernel"], document["extensionsRequired"] = "triangle", required

    path = edited(random_block(2), tmp_path / "a.glb", edit)
    with (
        pytest.raises(sf.SplatflowError) if required else pytest.warns(sf.SplatflowWarning)
    ) as said:
        sf.open_cloud(path)
    assert "'triangle'" in str(said.value if required else said[0].message)


def test_a_mesh_and_a_cut_file_are_refused(cli, tmp_path):
    cli("terrain", tmp_path / "tileset.json", "--size", "17x17")
    for mesh in (next(tmp_path.rglob("*.glb")), tmp_path / "tileset.json"):
        assert "no Gaussian splats" in cli("convert", mesh, tmp_path / "out.ply").err
    sf.write_cloud(as_cloud(random_block(50)), tmp_path / "a.glb")
    for size in (9, 300, -9):
        (tmp_path / "cut.glb").write_bytes((tmp_path / "a.glb").read_bytes()[:size])
        assert "cut.glb is cut short" in cli("info", tmp_path / "cut.glb").err


def test_a_file_over_the_limit_is_refused_before_any_work(tmp_path, no_compute):
    many = sf.merge_clouds([as_cloud(random_block(65_536, 15)).chunk()] * 274)
    assert many.sizes["splat"] * sum(glb.row_widths(15)) > 2**32
    with pytest.raises(sf.SplatflowError, match=r"4 GiB.*tileset.json"):
        sf.write_cloud(many, tmp_path / "a.glb")
    assert not list(tmp_path.iterdir())
