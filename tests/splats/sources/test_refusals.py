"""Inputs that are not splats, or no longer are. Each is named, and nothing is left behind."""

import gzip
import re

import numpy as np
import pytest

import splatflow as sf
from tests.splats.sources.plies import columns_of, edit_header, element, opened, ragged, save

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 24800\n"
HTML = b"\n<!DOCTYPE html>\n<html><head><title>404 Not Found</title></head></html>\n"


@pytest.fixture
def refused(cli, tmp_path):
    def check(path, cause):
        before, scratch = set(tmp_path.iterdir()), tmp_path / "scratch"
        outcome = cli("convert", path, tmp_path / "out.ply", "--quiet", "--scratch", scratch)
        (message,) = outcome.err.splitlines()
        assert outcome.status == 1
        assert path.name in message
        assert re.search(cause, message.replace(str(tmp_path), "")), message
        assert set(tmp_path.rglob("*")) - {scratch} <= before | set(path.glob("*"))

    return check


@pytest.mark.parametrize("name", ["a.ply", "a.splat", "a.spz", "a.sog", "meta.json", "a"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [(LFS, "Git LFS pointer"), (HTML.ljust(128), "HTML page"), (b"", "is empty")],
    ids=["lfs", "html", "empty"],
)
def test_a_failed_download(tmp_path, refused, name, content, cause):
    (tmp_path / name).write_bytes(content)
    refused(tmp_path / name, cause)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"pl", "cut short"),
        (b"ply\nformat ascii 1.0\nelement ver", "cut short inside its header"),
        (b"ply\n" + b"comment x\n" * 200_000, "no end_header"),
        (b"ply\nformat ascii 1.0\nproperty float x\nend_header\n", "line that is not PLY"),
        (b"ply\nformat ascii 1.0\nelement vertex -5\nend_header\n", "vertex -5"),
        (b"ply\nformat ascii 1.0\nelement gaussian 5\nend_header\n", "no 'vertex'.*gaussian"),
        ("ply\nformat ascii 1.0\n".encode("utf-16"), "UTF-16"),
        (gzip.compress(b"ply\n"), "compressed archive"),
        (b"ASTM-E57" + bytes(300), "E57 point cloud"),
        (b'<?xml version="1.0"?><Error><Code>NoSuchKey</Code></Error>', "XML page"),
        (bytes(5000), "nothing but zeros"),
        (b"x,y,z\n1,2,3\n", "not a splat file"),
    ],
    ids=range(12),
)
def test_other_content(tmp_path, refused, content, cause):
    (tmp_path / "a.ply").write_bytes(content)
    refused(tmp_path / "a.ply", cause)


@pytest.mark.parametrize("text", [False, True])
def test_a_mesh_and_vertices_with_no_place(tmp_path, refused, text):
    points = {name: np.ones(9, "f4") for name in "xyz"}
    points |= {name: np.ones(9, "u1") for name in ("red", "green", "blue")}
    faces = element("face", {"vertex_indices": ragged(4)})
    refused(save(tmp_path / "a.ply", {"u": points["x"]}, text=text), "neither splats nor points")
    refused(save(tmp_path / "a.ply", points, after=[faces], text=text), "mesh of 9 .* 4 faces")


@pytest.mark.parametrize("name", ["opacity", "f_dc_2", "scale_x", "rot_3", "rotation_w"])
def test_what_is_left_of_splats_is_not_taken_for_points(tmp_path, refused, name):
    columns = {at: np.ones(9, "f4") for at in (*"xyz", name)}
    refused(save(tmp_path / "a.ply", columns), "lacks the splat properties")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"x 200", b"x 0", "is empty"),
        (b"x 200", b"x 4000000000", "cut short.* 4,000,000,000 splats.* holds 200"),
        (b"x 200", b"x " + b"9" * 15, "absurd"),
        (b"x 200", b"x " + b"9" * 40, "absurd count"),
        (b"rot_3", b"other", "lacks the splat property rot_3"),
        (b"f_rest_8", b"other", "8 f_rest properties"),
        (b"f_rest_8", b"f_rest_9", "lacks the splat property f_rest_8"),
        (b"float nx", b"float x", "property x twice"),
        (b"float opacity", b"uint opacity", "opacity as uint32"),
    ],
)
@pytest.mark.parametrize("text", [False, True])
def test_a_header_that_does_not_fit(tmp_path, refused, block, old, new, cause, text):
    path = save(tmp_path / "a.ply", columns_of(block), text=text)
    refused(edit_header(path, lambda header: header.replace(old, new)), cause)


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("kind", ["binary", "text", "lists before", "lists within"])
@pytest.mark.parametrize("lost", [40, 5000])
def test_a_cut_off_file(request, tmp_path, refused, block, large, kind, lost):
    if large:
        request.getfixturevalue("small_pieces")
    columns = columns_of(block) | ({"views": ragged(200)} if kind == "lists within" else {})
    before = [element("track", {"seen": ragged(900)})] * (kind == "lists before")
    path = save(tmp_path / "a.ply", columns, before=before, text=kind == "text")
    path.write_bytes(path.read_bytes()[:-lost])
    refused(path, "cut short")


@pytest.mark.usefixtures("small_pieces")
def test_a_word_among_the_numbers(tmp_path, refused, block):
    block["rotation"][150, 1] = 12345
    path = save(tmp_path / "a.ply", columns_of(block), text=True)
    path.write_bytes(path.read_bytes().replace(b" 12345 ", b" oops "))
    refused(path, "splat 151 has 'oops'")


@pytest.mark.usefixtures("small_pieces")
def test_a_line_or_a_list_past_the_limit(tmp_path, refused, block):
    path = save(tmp_path / "a.ply", columns_of(block), text=True)
    refused(edit_header(path, lambda header: header + b"1 " * 50_000), "over 65,536 bytes long")
    lists = ragged(2)
    lists[1] = np.arange(1000)
    track = element("track", {"seen": lists}, len_types={"seen": "u4"})
    refused(save(path, columns_of(block), before=[track]), "row 2 of 'track' pass the limit")


def test_binary_data_with_converted_line_ends(tmp_path, refused, block):
    path = save(tmp_path / "a.ply", columns_of(block))
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    refused(path, "line ends converted")


def test_a_folder_of_tiles(tmp_path, refused, block):
    (tmp_path / "tiles").mkdir()
    save(tmp_path / "tiles/a.ply", columns_of(block))
    refused(tmp_path / "tiles", r"tiles/\*\.ply")


def test_a_level_of_a_file_that_has_none(tmp_path, block):
    path = save(tmp_path / "a.ply", columns_of(block))
    with pytest.raises(sf.SplatflowError, match="only for streamed SOG"):
        sf.open_cloud(path, level=1)
    with pytest.raises(sf.SplatflowError, match="whole number"):
        sf.open_cloud(path, level="1")


def test_names_from_a_file_cannot_steer_a_terminal(tmp_path, block):
    path = save(tmp_path / "a.ply", columns_of(block))
    _, (said,) = opened(edit_header(path, lambda header: header.replace(b"nx", b"\x1b[2J{0}")))
    assert said.isprintable()


def test_an_lcc_scene_is_named(tmp_path):
    (tmp_path / "meta.lcc").write_text('{"version": "5.0", "totalSplats": 9}')
    with pytest.raises(sf.SplatflowError, match=r"is an LCC scene.*Export it as PLY"):
        sf.open_cloud(tmp_path / "meta.lcc")
