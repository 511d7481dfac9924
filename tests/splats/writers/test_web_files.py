"""SOG, SPZ and .splat through `open_cloud`, `write_cloud` and the command, and against the peer."""

import gc
import gzip
import json
import re
import shutil
import struct
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import xarray as xr

import splatflow as sf
from splatflow.core.errors import SplatflowError, SplatflowWarning
from splatflow.formats.sog.encode import encode_sog
from splatflow.splats.cloud import DIMS
from tests.support.web_formats import (
    assert_within,
    in_order_of,
    load_ply,
    random_block,
    save_ply,
)

pytestmark = pytest.mark.filterwarnings("error::splatflow.core.errors.SplatflowWarning")

# Output name, harmonics, and the version.
OUTPUTS = {
    "splat": ("out.splat", 0, {}),
    "spz 3": ("out.spz", 15, {"spz_version": 3}),
    "spz 4": ("out.spz", 24, {}),
    "sog 2": ("out.sog", 15, {}),
    "sog 3": ("out.sog", 24, {"sog_version": 3}),
    "folder": ("web/meta.json", 3, {}),
}
QUANTIZED = {
    "position": 2e-4,
    "log_scale": 0.05,
    "rotation": 0.011,
    "sh_dc": 0.03,
    "opacity_logit": 0.005,
    "sh_rest": 1 / 16,
}
ORIGIN = [609424.34, 5678598.16, 264.02]


def cloud_of(block, **attrs):
    return xr.Dataset({name: (DIMS[name], values) for name, values in block.items()}, attrs=attrs)


def read(path, **options):
    cloud = sf.open_cloud(path, **options).compute()
    return {name: cloud[name].values for name in DIMS if name in cloud}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.fixture
def peer_reads(peer, tmp_path):
    def convert(path, *flags):
        peer("--ply-logit-opacity", *flags, path, tmp_path / "peer.ply")
        return load_ply(tmp_path / "peer.ply")

    return convert


@pytest.fixture(scope="module")
def large():
    """More splats than one block holds."""
    return random_block(140_000)


@pytest.fixture
def streamed(tmp_path):
    """A scene whose finest level takes rows from files of two degrees."""
    for name, count, coeffs in [("a", 30, 0), ("b", 20, 3)]:
        sf.write_cloud(cloud_of(random_block(count, coeffs)), tmp_path / f"scene/{name}/meta.json")
    bound = {"min": [-9, -9, -9], "max": [9, 9, 9]}
    runs = [{"0": (1, 5, 15), "1": (1, 0, 5)}, {"0": (0, 0, 30)}]
    lods = [
        {k: dict(zip(["file", "offset", "count"], run, strict=True)) for k, run in leaf.items()}
        for leaf in runs
    ]
    tree = {"bound": bound, "children": [{"bound": bound, "lods": leaf} for leaf in lods]}
    meta = {"lodLevels": 3, "filenames": ["a/meta.json", "b/meta.json"], "tree": tree}
    (tmp_path / "scene/lod-meta.json").write_text(json.dumps(meta))
    return tmp_path / "scene/lod-meta.json"


@pytest.mark.parametrize(("name", "level"), [("plant.splat", None), ("playbot", 2)])
def test_real_captures_read_as_the_peer_reads_them(real_data, peer_reads, name, level):
    path = real_data / "splats" / name
    expected = (
        peer_reads(path) if level is None else peer_reads(path / "lod-meta.json", "-L", level)
    )
    assert_within(read(path, level=level), expected, 1e-5)


@pytest.mark.parametrize(
    ("name", "flag", "version"),
    [
        ("a.spz", "--spz-version", 3),
        ("a.spz", "--spz-version", 4),
        ("a.sog", "--sog-version", 2),
        ("meta.json", "--sog-version", 3),
    ],
)
def test_the_peers_files_read_as_it_reads_them(peer, peer_reads, tmp_path, name, flag, version):
    source = save_ply(random_block(60, 15), tmp_path / "source.ply", ["SplatRenderMode: mip"])
    peer(flag, version, source, tmp_path / name)
    assert_within(read(tmp_path / name), peer_reads(tmp_path / name), 1e-5)
    assert sf.open_cloud(tmp_path / name).attrs["render_mode"] == "mip"


def test_spz_version_2_reads_as_the_peer_reads_it(peer_reads, tmp_path):
    header = struct.pack("<4sIIBBBB", b"NGSP", 2, 500, 2, 22, 0, 0)
    path = tmp_path / "old.spz"
    path.write_bytes(gzip.compress(header + np.random.default_rng(0).bytes(500 * (19 + 24))))
    assert_within(read(path), peer_reads(path), 1e-5)


@pytest.mark.parametrize("output", OUTPUTS)
def test_the_peer_reads_what_was_written(peer_reads, tmp_path, output):
    name, coeffs, options = OUTPUTS[output]
    block = random_block(512, coeffs)
    written = sf.write_cloud(cloud_of(block), tmp_path / name, **options)
    assert (written.count, written.bytes) == (512, sum(map(len, contents(tmp_path).values())))
    found = peer_reads(tmp_path / name)
    assert_within(in_order_of(found, block), block, QUANTIZED)
    assert_within(read(tmp_path / name), found, 1e-5)


def test_the_default_versions_are_spz_4_and_sog_2(tmp_path):
    for name in ("a.spz", "meta.json"):
        sf.write_cloud(cloud_of(random_block(5)), tmp_path / name)
    assert (tmp_path / "a.spz").read_bytes()[:8] == b"NGSP\x04\0\0\0"
    assert json.loads((tmp_path / "meta.json").read_text())["version"] == 2


def test_a_splat_file_is_rewritten_with_the_same_values(real_data, tmp_path):
    source = real_data / "splats/plant.splat"
    sf.write_cloud(sf.open_cloud(source), tmp_path / "copy.splat")
    limits = {**dict.fromkeys(DIMS, 0), "log_scale": 2e-6, "rotation": 0.008}
    assert_within(read(tmp_path / "copy.splat"), read(source), limits)


@pytest.mark.parametrize("output", ["splat", "spz 3", "spz 4", "sog 2"])
def test_the_bytes_are_the_same_on_any_resources(large, scheduler, tmp_path, output):
    name, _, options = OUTPUTS[output]
    runs = [
        (cloud_of(large), sf.Resources(workers=1)),
        (cloud_of(large).chunk(splat=33_333), sf.Resources(memory="90MB", workers=2)),
        (cloud_of(large).chunk(splat=50_000), sf.Resources(scheduler=scheduler)),
    ]
    for index, (cloud, resources) in enumerate(runs):
        sf.write_cloud(cloud, tmp_path / str(index) / name, resources=resources, **options)
    assert contents(tmp_path / "0") == contents(tmp_path / "1") == contents(tmp_path / "2")


@pytest.mark.parametrize("output", ["splat", "spz 3", "spz 4", "sog 2", "folder"])
def test_a_file_of_several_blocks_is_read_through_scratch_that_goes_with_the_cloud(
    large, tmp_path, output
):
    name, _, options = OUTPUTS[output]
    sf.write_cloud(cloud_of(large), tmp_path / name, order="keep", **options)
    cloud = sf.open_cloud(tmp_path / name, resources=sf.Resources(scratch=tmp_path / "scratch"))
    assert len(cloud.chunks["splat"]) == 2
    assert_within({key: cloud[key].values for key in large}, large, QUANTIZED)
    assert bool(contents(tmp_path / "scratch")) == (output != "splat")
    del cloud
    gc.collect()
    assert not contents(tmp_path / "scratch")


@pytest.mark.parametrize("name", ["a.spz", "a.sog"])
def test_unpacking_is_refused_against_the_budget(large, tmp_path, name):
    sf.write_cloud(cloud_of(large), tmp_path / name)
    with pytest.raises(SplatflowError, match=f"too small: unpacking .*{name} needs at least"):
        sf.open_cloud(tmp_path / name, resources=sf.Resources(memory="5MB"))


@pytest.mark.parametrize(("count", "coeffs"), [(4_000_000, 0), (400_000, 3)])
def test_one_sog_is_refused_against_the_budget_by_the_splats_that_are_kept(tmp_path, count, coeffs):
    block = random_block(1, coeffs).items()
    cloud = cloud_of({name: np.broadcast_to(at, (count, *at.shape[1:])) for name, at in block})
    resources = sf.Resources(memory="70MB")
    with pytest.raises(SplatflowError, match=rf"one SOG file of {count:,} splats needs.*lod-meta"):
        sf.write_cloud(cloud, tmp_path / "a.sog", resources=resources)
    assert not list(tmp_path.iterdir())
    few = cloud.assign(keep=("splat", np.arange(count) < 99))
    assert sf.write_cloud(few, tmp_path / "a.sog", resources=resources).count == 99


def test_one_sog_fits_the_budget_that_its_refusal_advises_on_any_threads(tmp_path):
    block = random_block(99, 3).items()
    cloud = cloud_of({name: np.resize(at, (300_000, *at.shape[1:])) for name, at in block})

    def write(memory):
        resources = sf.Resources(memory=memory, workers=16)
        return sf.write_cloud(cloud, tmp_path / "a.sog", resources=resources)

    with pytest.raises(SplatflowError, match="one SOG file") as refusal:
        write("70MB")
    assert write(re.search(r"at least (\d+MB)", str(refusal.value))[1]).count == 300_000


@pytest.mark.parametrize(("order", "name"), [("keep", "a.sog"), ("tight", "meta.json")])
def test_a_sog_that_is_made_in_ranges_is_that_of_its_whole_block(large, tmp_path, order, name):
    block = {name: at.copy() for name, at in large.items() if name != "sh_rest"}
    block["rotation"][::1000] = 0
    kept, valid = block["sh_dc"][:, 0] > -1.5, block["rotation"].any(axis=1)
    cloud = cloud_of(block).assign(keep=("splat", kept))
    with pytest.warns(UserWarning, match=f"Dropped {np.sum(kept & ~valid)} invalid"):
        written = sf.write_cloud(cloud, tmp_path / "out" / name, order=order)
    assert written.dropped["invalid"] == np.sum(kept & ~valid)
    rest = cloud_of({name: at[kept & valid] for name, at in block.items()})
    sf.write_cloud(rest, tmp_path / "a.ply", order="keep" if order == "keep" else "morton")
    runs = [0, written.count] if order == "tight" else []
    files = encode_sog(read(tmp_path / "a.ply"), runs=runs)
    found = tmp_path / "out" if name == "meta.json" else zipfile.Path(tmp_path / "out" / name)
    assert written.count > 2**16
    assert [name for name, data in files.items() if (found / name).read_bytes() != data] == []


def test_a_sog_is_the_same_from_a_file_that_is_read_again(large, tmp_path, monkeypatch):
    sf.write_cloud(cloud_of(large), tmp_path / "a.ply", order="morton")
    sf.write_cloud(sf.open_cloud(tmp_path / "a.ply"), tmp_path / "held.sog")
    monkeypatch.setattr("splatflow.splats.sort.arrange.LEAST_RECORD_BYTES", 0)
    sf.write_cloud(sf.open_cloud(tmp_path / "a.ply"), tmp_path / "again.sog")
    assert (tmp_path / "again.sog").read_bytes() == (tmp_path / "held.sog").read_bytes()


def test_files_of_one_block_open_lazily(streamed, no_compute):
    assert sf.open_cloud(streamed).sizes["splat"] == 45
    assert sf.open_cloud(streamed.parent, level=1).sizes["splat"] == 5


def test_a_level_holds_the_rows_that_its_nodes_name(streamed):
    a, b = (read(streamed.parent / name) for name in "ab")
    a["sh_rest"] = np.zeros((30, 3, 3))
    assert_within(read(streamed), {key: np.concatenate([a[key], b[key][5:]]) for key in b}, 0)


@pytest.mark.parametrize(
    ("level", "message"),
    [
        (3, "no level 3. Choose from 0, the finest, to 2"),
        (-1, "level"),
        (2, "no splats at level 2"),
    ],
)
def test_a_level_that_is_not_there_is_refused(streamed, level, message):
    with pytest.raises(SplatflowError, match=message):
        sf.open_cloud(streamed, level=level)


def test_files_from_different_exports_are_refused(streamed):
    sf.write_cloud(cloud_of(random_block(9)), streamed.parent / "a/meta.json", overwrite=True)
    with pytest.raises(SplatflowError, match=r"wants 30 splats of .*meta.json, which holds 9"):
        sf.open_cloud(streamed)
    (streamed.parent / "b/quats.webp").unlink()
    with pytest.raises(SplatflowError, match=r"quats.webp does not exist"):
        sf.open_cloud(streamed, level=1)


def test_what_a_reader_leaves_out_is_said(streamed):
    def update(path, **fields):
        path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))

    blind = [{"files": ["blind_0.webp"], "fields": [{"name": "segment", "type": "u8"}]}]
    update(streamed.parent / "a/meta.json", version=3, blind=blind)
    with pytest.warns(SplatflowWarning, match="'segment'"):
        sf.open_cloud(streamed)


def test_files_are_read_over_http(streamed):
    for name in ("a.spz", "a.sog", "a.splat"):
        sf.write_cloud(cloud_of(random_block(9)), streamed.parent / name)
    handler = partial(SimpleHTTPRequestHandler, directory=streamed.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            for name in ("a.spz", "a.sog", "a.splat", "lod-meta.json", "b/meta.json"):
                url = f"http://127.0.0.1:{server.server_port}/{name}"
                assert_within(read(url), read(streamed.parent / name), 0)
        finally:
            server.shutdown()


def test_a_folder_zipped_by_a_file_manager_is_the_same_cloud(streamed, tmp_path):
    expected = read(streamed.parent / "b")
    meta = streamed.parent / "b/meta.json"
    meta.write_text(json.dumps(json.loads(meta.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    archive = shutil.make_archive(tmp_path / "b", "zip", streamed.parent, "b")
    with zipfile.ZipFile(archive, "a") as more:
        more.writestr("__MACOSX/b/._meta.json", b"\0\5\26\7")
    assert_within(read(archive), expected, 0)


@pytest.mark.parametrize("name", ["a.splat", "a.spz", "a.sog"])
def test_invalid_splats_are_dropped_and_change_no_other(tmp_path, name):
    block = random_block(50, 0 if name == "a.splat" else 3)
    dirty = {key: np.concatenate([values[:3], values]) for key, values in block.items()}
    dirty["position"][0], dirty["rotation"][1], dirty["sh_dc"][2] = np.inf, 0, np.nan
    sf.write_cloud(cloud_of(block), tmp_path / "clean" / name, order="keep")
    with pytest.warns(SplatflowWarning, match="Dropped 3 invalid splats"):
        written = sf.write_cloud(cloud_of(dirty), tmp_path / "dirty" / name, order="keep")
    assert (written.count, written.dropped) == (50, {"invalid": 3})
    assert contents(tmp_path / "dirty") == contents(tmp_path / "clean")
    with pytest.raises(SplatflowError, match="Every splat is invalid"):
        sf.write_cloud(cloud_of(dirty).isel(splat=slice(3)), tmp_path / name)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clean", "dirty"]


@pytest.mark.parametrize(
    ("name", "coeffs", "variable", "value", "message"),
    [
        ("a.splat", 3, "sh_dc", 0, "Dropped the higher harmonics"),
        ("a.splat", 0, "sh_dc", 2, "2 with a colour outside 0 to 1"),
        ("a.spz", 0, "log_scale", -12, "2 with a log scale outside -10 to 5.94"),
        ("a.spz", 0, "position", 5000, "reach 5,000, so SPZ rounds all to steps of 0.00098"),
        ("a.sog", 24, "sh_dc", 0, "fourth band"),
    ],
)
def test_what_a_writer_loses_is_said_once(tmp_path, name, coeffs, variable, value, message):
    block = random_block(20, coeffs)
    block[variable][:2] = value
    with pytest.warns(SplatflowWarning, match=message) as said:
        sf.write_cloud(cloud_of(block), tmp_path / name, order="keep")
    assert len(said) == 1
    np.testing.assert_allclose(read(tmp_path / name)["position"], block["position"], atol=5e-4)


def test_a_sog_too_wide_for_its_splats_is_said(tmp_path):
    block = random_block(100)
    block["position"] *= 1000
    with pytest.warns(SplatflowWarning, match=r"16 bits per axis, which moves \d+% of these"):
        sf.write_cloud(cloud_of(block), tmp_path / "a.sog")


def test_coordinates_that_spz_cannot_hold_are_refused(tmp_path):
    block = random_block(20)
    block["position"][3, 1] = -9e6
    with pytest.raises(SplatflowError, match=r"±8,388,607, and these reach 9,000,000.*compressed"):
        sf.write_cloud(cloud_of(block), tmp_path / "a.spz")
    assert not list(tmp_path.iterdir())


def test_sog_keeps_the_place_in_the_world_and_a_format_that_cannot_says_so(tmp_path):
    attrs = {"crs": "EPSG:32651", "render_mode": "2dgs"}
    cloud = cloud_of(random_block(20), **attrs).assign_coords(origin=("axis", ORIGIN))
    sf.write_cloud(cloud, tmp_path / "a.sog")
    found = sf.open_cloud(tmp_path / "a.sog")
    assert (found.origin.values.tolist(), found.attrs) == (ORIGIN, attrs)
    with pytest.warns(SplatflowWarning, match=r"origin \(609424.34.*EPSG:32651.*2dgs"):
        sf.write_cloud(cloud, tmp_path / "a.splat")
    with pytest.warns(SplatflowWarning, match=r"origin \(609424.34.*EPSG:4326.*2dgs"):
        sf.write_cloud(cloud.assign_attrs(crs="EPSG:4326"), tmp_path / "a.spz")


def test_spz_refuses_a_floater_that_would_coarsen_every_splat(tmp_path):
    block = random_block(2000)
    block["position"][0], block["log_scale"][:] = 1e6, np.log(0.005)
    with pytest.raises(
        SplatflowError, match=r"steps of 0.12, .* splat's 0.00\d+\. .*--drop-floaters"
    ):
        sf.write_cloud(cloud_of(block), tmp_path / "a.spz")
    assert not list(tmp_path.iterdir())


def test_replacing_a_folder_takes_its_old_images_and_nothing_else(tmp_path):
    (tmp_path / "index.html").write_text("mine")
    sf.write_cloud(cloud_of(random_block(20, 3)), tmp_path / "meta.json")
    with pytest.raises(SplatflowError, match="already exists"):
        sf.write_cloud(cloud_of(random_block(9)), tmp_path / "meta.json")
    sf.write_cloud(cloud_of(random_block(9)), tmp_path / "meta.json", overwrite=True)
    stems = ["index", "means_l", "means_u", "meta", "quats", "scales", "sh0"]
    assert sorted(path.stem for path in tmp_path.glob("[!.]*")) == stems


@pytest.mark.parametrize(("name", "option"), [("a.spz", "spz_version"), ("a.sog", "sog_version")])
@pytest.mark.parametrize("version", [0, 1, "3"])
def test_an_unknown_version_is_refused(tmp_path, name, option, version):
    with pytest.raises(SplatflowError, match=f"Unknown {option} .* Choose from"):
        sf.write_cloud(cloud_of(random_block(2)), tmp_path / name, **{option: version})


@pytest.mark.parametrize("name", ["a.splat", "a.spz", "a.sog"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-7], "cut short"),
        (lambda _: b"", "empty"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\nsize 12\n".ljust(128), "Git LFS"),
        (lambda _: b"<!DOCTYPE html><html><h1>Not Found</h1></html>".ljust(64), "HTML"),
        (lambda _: np.random.default_rng(0).bytes(3200), "is not"),
    ],
    ids=["cut", "empty", "pointer", "page", "noise"],
)
def test_a_bad_file_is_refused_by_name_with_no_output(cli, tmp_path, name, spoil, message):
    path = tmp_path / name
    sf.write_cloud(cloud_of(random_block(100)), path)
    path.write_bytes(spoil(path.read_bytes()))
    status, _, err = cli("convert", path, tmp_path / "out.ply")
    assert (status, name in err, message in err) == (1, True, True), err
    assert list(tmp_path.iterdir()) == [path]


def test_an_entry_that_unpacks_past_its_limit_is_refused(cli, tmp_path):
    sf.write_cloud(cloud_of(random_block(10)), tmp_path / "web/meta.json")
    (tmp_path / "web/quats.webp").write_bytes(bytes(5_000_000))
    archive = shutil.make_archive(tmp_path / "bomb", "zip", tmp_path / "web")
    status, _, err = cli("convert", archive, tmp_path / "out.ply")
    assert status == 1
    assert "unpacks to 5,000,000 bytes, past its limit of 327,880" in err
