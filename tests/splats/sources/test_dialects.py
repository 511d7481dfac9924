"""Each way in which trainers, scanner apps and mesh tools write a PLY."""

import gc
import tracemalloc

import numpy as np
import pytest
from plyfile import PlyData

import splatflow as sf
from tests.splats.sources.plies import (
    assert_holds,
    assert_same_cloud,
    columns_of,
    edit_header,
    element,
    opened,
    ragged,
    save,
)
from tests.support.web_formats import load_ply, random_block

BODIES = {"little": {}, "big": {"byte_order": ">"}, "ascii": {"text": True}}
each_body = pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)


@pytest.fixture(params=["whole", "in pieces"])
def _any_size(request):
    if request.param == "in pieces":
        request.getfixturevalue("small_pieces")


def sigmoid(logit):
    return 1 / (1 + np.exp(-np.asarray(logit, float)))


@pytest.mark.parametrize("order", ["no normals", "as text", "reversed", "shuffled"])
def test_properties_are_found_by_name(tmp_path, order):
    block = random_block(100, 15)
    columns = columns_of(block)
    names = {
        "no normals": [name for name in columns if name[0] != "n"],
        "as text": sorted(columns),
        "reversed": list(columns)[::-1],
        "shuffled": np.random.default_rng(1).permutation(list(columns)).tolist(),
    }[order]
    assert_same_cloud(save(tmp_path / "a.ply", {name: columns[name] for name in names}), block)


@each_body
@pytest.mark.usefixtures("_any_size")
@pytest.mark.filterwarnings("ignore:loadtxt")  # From plyfile, on an empty list.
@pytest.mark.parametrize("vertex_lists", [False, True])
def test_what_is_unknown_is_skipped_and_named(tmp_path, block, body, vertex_lists):
    columns = {"flag": np.ones(200, "u1"), **columns_of(block), "time": np.ones(200)}
    before = [
        element("camera", {"focal": np.ones(3, "f4"), "id": np.ones(3, "i2")}),
        element("track", {"seen": ragged(300), "weight": np.ones(300)}, len_types={"seen": "u2"}),
    ]
    after = [element("face", {"vertex_indices": ragged(50)})]
    path = save(tmp_path / "a.ply", columns, before=before, after=after, obj_info=["x"], **body)
    if vertex_lists:
        # plyfile writes the plain values of a row with lists in the machine's byte order.
        path = _with_vertex_lists(path, columns, body)
    cloud, (said,) = opened(path)
    assert_holds(cloud.drop_vars(["flag", "time"]), block)
    assert (cloud.flag == 1).all() & (cloud.time == 1).all()
    for name in ("a.ply", "camera", "track", "face", "obj_info"):
        assert name in said
    assert ("views" in said) == vertex_lists
    assert "nx" not in said


def _with_vertex_lists(path, columns, body):
    """Put a list after each vertex's first property."""
    order = body.get("byte_order", "<")
    data, lists = path.read_bytes(), ragged(200, order + "i2")
    if body.get("text"):
        lines = data.split(b"\n")
        first = lines.index(b"end_header") + 304
        for row, values in enumerate(lists, first):
            lines[row] = (
                b"1 " + " ".join(map(str, [len(values), *values])).encode() + lines[row][1:]
            )
        data = b"\n".join(lines)
    else:
        rows = element("vertex", columns).data
        rows = rows.astype(rows.dtype.newbyteorder(order))
        longer = [
            b"\1" + np.array(len(values), order + "u4").tobytes() + values.tobytes() + row[1:]
            for row, values in zip((rows[[i]].tobytes() for i in range(200)), lists, strict=True)
        ]
        assert rows.tobytes() in data
        data = data.replace(rows.tobytes(), b"".join(longer))
    path.write_bytes(data.replace(b"flag\n", b"flag\nproperty list uint short views\n", 1))
    assert [len(views) for views in PlyData.read(path)["vertex"]["views"]] == [*map(len, lists)]
    return path


HEADER_EDITS = {
    "CRLF": lambda header: header.replace(b"\n", b"\r\n"),
    "CR": lambda header: header.replace(b"\n", b"\r"),
    "padded count": lambda header: header.replace(b"vertex 200", b"vertex  0000000200   "),
    "tabs": lambda header: header.replace(b" ", b"\t"),
    "blank lines": lambda header: header.replace(b"\nproperty", b"\n\n  property"),
    "comments": lambda header: header.replace(b"\n", b"\ncomment not end_header\n", 20),
    "not ASCII": lambda header: header.replace(
        b"1.0\n", "1.0\ncomment 東京\x85".encode() + b"\xe9\n"
    ),
    "long comments": lambda header: header.replace(b"1.0\n", b"1.0\n" + b"comment x\n" * 5000),
    "aliases": lambda header: header.replace(b"float", b"float32"),
    "byte order mark": lambda header: b"\xef\xbb\xbf" + header,
    "capitals": bytes.upper,
}


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize("change", HEADER_EDITS.values(), ids=HEADER_EDITS)
def test_header_spellings(tmp_path, block, change, text):
    # The first byte of data is a line feed, which is not part of the header's last line.
    block["position"][0, 0] = np.frombuffer(b"\n\n\x80\x3f", "<f4")[0]
    path = save(tmp_path / "SCAN.PLY", columns_of(block), text=text)
    assert_same_cloud(edit_header(path, change), block)


@each_body
@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("doubles", ["", "xyz", "all"])
def test_text_big_endian_and_double_bodies(tmp_path, block, body, doubles):
    columns = {
        name: values.astype(float) if doubles == "all" or name in doubles else values
        for name, values in columns_of(block).items()
    }
    assert_same_cloud(save(tmp_path / "a.ply", columns, **body), block)


TEXT_EDITS = {
    "CRLF": lambda body: body.replace(b"\n", b"\r\n"),
    "CR": lambda body: body.replace(b"\n", b"\r"),
    "blank lines": lambda body: b"\n" + body.replace(b"\n", b" \n \t\n") + b"\x1a",
    "tabs": lambda body: body.replace(b" ", b" \t"),
    "no last line break": bytes.rstrip,
    "decimal commas": lambda body: body.replace(b".", b","),
}


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("change", TEXT_EDITS.values(), ids=TEXT_EDITS)
def test_text_as_editors_save_it(tmp_path, block, change):
    path = save(tmp_path / "a.ply", columns_of(block), text=True)
    header, body = path.read_bytes().split(b"end_header\n")
    path.write_bytes(header + b"end_header\n" + change(body))
    assert_same_cloud(path, block)


@pytest.mark.parametrize(("nan", "inf"), [(b"nan", b"inf"), (b"-nan(ind)", b"1.#INF00")])
def test_text_with_values_that_are_not_finite(tmp_path, block, nan, inf):
    block["position"][3, 1], block["log_scale"][4, 2] = np.nan, -np.inf
    block["opacity_logit"][5] = np.inf
    path = save(tmp_path / "a.ply", columns_of(block), text=True)
    path.write_bytes(path.read_bytes().replace(b"nan", nan).replace(b"inf", inf))
    assert_same_cloud(path, block)


@pytest.mark.usefixtures("small_pieces")
def test_staged_text_lasts_as_long_as_the_cloud(tmp_path, block):
    path, scratch = save(tmp_path / "a.ply", columns_of(block), text=True), tmp_path / "scratch"
    copy = save(tmp_path / "b.ply", columns_of(block), text=True)
    position = sf.open_cloud([path, copy], resources=sf.Resources(scratch=scratch)).position
    gc.collect()
    assert any(scratch.iterdir())
    np.testing.assert_array_equal(position[200:], block["position"])
    del position
    gc.collect()
    assert not any(scratch.glob("*"))


@pytest.mark.parametrize("prefix", ["scalar_", "scal_", "scalar_scal_"])
def test_cloudcompare_prefixes(tmp_path, block, prefix):
    columns = {
        name if len(name) < 3 else prefix + name: values
        for name, values in columns_of(block).items()
    }
    assert_same_cloud(save(tmp_path / "a.ply", columns), block)


@pytest.mark.parametrize("coeffs", [0, 3, 8, 15, 24])
def test_every_degree(tmp_path, coeffs):
    block = random_block(50, coeffs)
    assert_same_cloud(save(tmp_path / "a.ply", columns_of(block)), block)


@each_body
def test_plain_colour_in_place_of_f_dc(tmp_path, block, body):
    rgb = np.random.default_rng(0).integers(256, size=(200, 3), dtype="u1")
    columns = columns_of(block) | dict(zip(["red", "green", "blue"], rgb.T, strict=True))
    cloud, _ = opened(save(tmp_path / "both.ply", columns, **body))
    assert_holds(cloud.drop_vars(["red", "green", "blue"]), block)

    columns = {name: values for name, values in columns.items() if "f_dc" not in name}
    block["sh_dc"] = (rgb / 255 - 0.5) * 2 * np.sqrt(np.pi)
    assert_same_cloud(save(tmp_path / "a.ply", columns, **body), block, 1e-6)


@pytest.mark.parametrize("third_scale", [False, True])
def test_flat_splats_are_kept(tmp_path, block, third_scale):
    block["log_scale"][:, 2] = -np.inf
    columns = {k: v for k, v in columns_of(block).items() if third_scale or k != "scale_2"}
    path = save(tmp_path / "a.ply", columns)
    assert_same_cloud(path, block)
    cloud = sf.drop_invalid(sf.open_cloud(path))
    assert cloud.attrs == ({} if third_scale else {"render_mode": "2dgs"})
    assert sf.write_cloud(cloud, tmp_path / "b.compressed.ply").count == 200


def test_mip_splatting_filter_is_folded_in(tmp_path, block):
    width = np.random.default_rng(0).uniform(0, 0.05, 200).astype("f4")
    width[:10], block["opacity_logit"][[0, 20]] = 0, np.inf
    cloud, said = opened(save(tmp_path / "a.ply", columns_of(block) | {"filter_3D": width}))
    assert said == []
    size = np.exp(block["log_scale"].astype(float))
    wider = np.hypot(size, width[:, None])
    opacity = sigmoid(block["opacity_logit"]) * (size / wider).prod(axis=1)
    np.testing.assert_allclose(np.exp(cloud.log_scale), wider, rtol=1e-6)
    np.testing.assert_allclose(sigmoid(cloud.opacity_logit), opacity, rtol=1e-5)
    assert_holds(cloud.isel(splat=slice(10)), {name: block[name][:10] for name in block})


@each_body
def test_linear_opacity_is_kept_whole(tmp_path, block, body):
    opacity = np.linspace(0, 2.5, 200, dtype="f4")
    columns = columns_of(block) | {"opacity_linear": opacity}
    del columns["opacity"]
    cloud, said = opened(save(tmp_path / "a.ply", columns, **body))
    assert not said
    np.testing.assert_allclose(sf.opacity(cloud), opacity, atol=1e-6)
    np.testing.assert_allclose(sigmoid(cloud.opacity_logit), np.minimum(opacity, 1), atol=1e-6)


def test_the_mip_filter_thins_an_opacity_above_one(tmp_path, block):
    block["log_scale"][:] = np.log(0.04)
    columns = columns_of(block) | {"filter_3D": np.full(200, 0.03, "f4")}
    columns["opacity_linear"] = np.linspace(1, 3, 200, dtype="f4")
    del columns["opacity"]
    cloud = sf.open_cloud(save(tmp_path / "a.ply", columns))
    np.testing.assert_allclose(sf.opacity(cloud), columns["opacity_linear"] * 0.8**3, rtol=1e-5)


@pytest.mark.parametrize("output", ["b.ply", "b.compressed.ply", "b.zarr"])
@pytest.mark.parametrize(
    "comment", ["SplatRenderMode: mip", "SplatRenderMode: 2dgs", "postshot.anti_aliasing=1"]
)
def test_render_modes_reach_the_output(tmp_path, block, comment, output):
    path = save(tmp_path / "a.ply", columns_of(block), comments=[comment])
    sf.write_cloud(sf.open_cloud(path), tmp_path / output)
    sf.write_cloud(sf.open_cloud(tmp_path / output), tmp_path / "c.ply")
    assert comment in PlyData.read(tmp_path / "c.ply").comments


def test_a_file_that_begins_with_its_largest_splats_gets_no_warning(tmp_path):
    block = random_block(2000)
    block["log_scale"][:500], block["opacity_logit"][:500] = 0.3, 0.5
    assert_same_cloud(save(tmp_path / "a.ply", columns_of(block)), block)


def test_data_past_the_declared_end_is_mentioned(tmp_path, block):
    path = save(tmp_path / "a.ply", columns_of(block))
    cloud, (said,) = opened(edit_header(path, lambda text: text.replace(b"x 200", b"x 150")))
    assert_holds(cloud, {name: values[:150] for name, values in block.items()})
    assert "count may be wrong" in said


def test_the_standard_layout_is_opened_by_its_header_and_never_copied(tmp_path, reads):
    cloud = sf.open_cloud(save(tmp_path / "a.ply", columns_of(random_block(20_000, 15))))
    assert reads == [16_384]
    tracemalloc.start()
    rest = cloud.sh_rest.data.to_delayed().item().compute(scheduler="synchronous")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rest.strides == (248, 60, 4)
    assert peak < 1.2 * 20_000 * 248


def test_wide_rows_are_sampled_to_open_and_converted_in_pieces(tmp_path, reads):
    block = random_block(30_000)
    columns = columns_of(block) | {f"feature_{i}": np.zeros(30_000) for i in range(128)}
    cloud = sf.open_cloud(save(tmp_path / "a.ply", columns))[list(block)]
    assert sum(reads) < 600_000
    assert_holds(cloud.compute(), block)
    assert max(reads) <= 4 * 2**20 < sum(reads) / 7


def test_real_trainer_output_agrees_with_the_peer(tmp_path, real_data, peer):
    source = real_data / "splats/train-1000.ply"
    peer(source, tmp_path / "peer.ply")
    assert_same_cloud(source, load_ply(tmp_path / "peer.ply"), 1e-4)


def test_flat_splats_with_linear_opacity_agree_with_the_peer(tmp_path, block, peer):
    columns = columns_of(block) | {"opacity_linear": np.linspace(0.01, 0.99, 200, dtype="f4")}
    del columns["opacity"], columns["scale_2"]
    path = save(tmp_path / "a.ply", columns)
    peer(path, tmp_path / "peer.ply")
    theirs, ours = PlyData.read(tmp_path / "peer.ply"), sf.open_cloud(path)
    assert "SplatRenderMode: 2dgs" in theirs.comments
    opacity = theirs["vertex"]["opacity_linear"]
    np.testing.assert_allclose(sigmoid(ours.opacity_logit), opacity, atol=1e-4)
    np.testing.assert_allclose(ours.log_scale[:, 1], theirs["vertex"]["scale_1"], atol=1e-4)
