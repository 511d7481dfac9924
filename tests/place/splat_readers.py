"""What other programs find in each splat output: its points, and what it says of their place."""

import gzip
import io
import json
import re
import struct
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from urllib.parse import unquote

import laspy
import numpy as np
import pytest
import xarray as xr
from PIL import Image
from plyfile import PlyData

from tests.splats.reference import drawn_positions, rotation_matrices, tables
from tests.splats.viewer.client import files_inside, first_view
from tests.support.node import run_node
from tests.support.rad import read_rad

# Rows that point east, north and up, for each up axis.
LEVEL = {
    "z": np.eye(3),
    "y": np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]]),
    "-y": np.array([[-1.0, 0, 0], [0, 0, -1], [0, -1, 0]]),
}


class Seen(NamedTuple):
    points: np.ndarray
    up: str | None = None
    origin: np.ndarray | None = None
    crs: str | None = None


def _commented(points, comments):
    said = dict(re.fullmatch(r"(Vertical Axis:|\S+) (.*)", each).groups() for each in comments)
    pieces = [each.split()[1] for each in comments if each.startswith("crs_text ")]
    crs = f"EPSG:{said['epsg']}" if "epsg" in said else unquote("".join(pieces)) or None
    origin = np.array([float(said[f"offset{at}"]) for at in "xyz"]) if "offsetx" in said else None
    return Seen(points, said.get("Vertical Axis:"), origin, crs)


def ply(path):
    return _commented(tables(path)["vertex"][:, :3].astype(float), PlyData.read(path).comments)


def compressed_ply(path):
    found = tables(path)
    packed = SimpleNamespace(chunks=found["chunk"], vertices=found["vertex"])
    return _commented(drawn_positions(packed), PlyData.read(path).comments)


def store(path):
    with xr.open_zarr(path, consolidated=False, drop_variables="splatflow_index") as found:
        origin = found["origin"].values if "origin" in found.variables else None
        return Seen(found.position.values, found.attrs.get("up"), origin, found.attrs.get("crs"))


def dot_splat(path):
    return Seen(np.fromfile(path, "<f4").reshape(-1, 8)[:, :3].astype(float))


def spz(path):
    script = Path(__file__).parents[1] / "splats/sources/adobe_spz.mjs"
    found = run_node(script, "@adobe/spz", "load", path)
    points = np.reshape(found["positions"], (-1, 3))
    if not (place := found.get("place")):
        return Seen(points, "y")
    turn = rotation_matrices([np.roll(place["rotation"], 1)])[0]
    return Seen(place["scale"] * points @ turn.T, None, np.array(place["origin"]), "EPSG:4978")


def _sog(folder, comments=None):
    meta = json.loads((folder / "meta.json").read_bytes())
    low, high = (
        np.array(Image.open((folder / name).open("rb")).convert("RGB"), float).reshape(-1, 3)
        for name in meta["means"]["files"]
    )
    least, most = np.array(meta["means"]["mins"]), np.array(meta["means"]["maxs"])
    logs = (least + (low + 256 * high) / 65535 * (most - least))[: meta["count"]]
    return _commented(np.sign(logs) * np.expm1(abs(logs)), comments or meta.get("comments", []))


def streamed_sog(path):
    scene = json.loads(path.read_text())
    return _sog((path.parent / scene["filenames"][0]).parent, scene.get("comments"))


def rad(path):
    header, nodes = read_rad(path)
    leaves = nodes["center"][nodes["child_count"] == 0].astype(float)
    return _commented(leaves, header.get("comment", "").splitlines())


def _glb(path):
    data = path.read_bytes()
    (size,) = struct.unpack_from("<I", data, 12)
    return json.loads(data[20 : 20 + size]), data[28 + size :]


def glb(path):
    document, body = _glb(path)
    points = np.frombuffer(body, "<f4", 3 * document["accessors"][0]["count"]).reshape(-1, 3)
    return Seen(points + np.array(document["nodes"][0].get("translation", 0.0)), "y")


def tileset(path):
    root = json.loads(path.read_text())["root"]
    document, body = _glb(path.parent / root["content"]["uri"])
    packed = gzip.decompress(body[: document["bufferViews"][0]["byteLength"]])
    count, bits = struct.unpack_from("<I", packed, 8)[0], packed[13]
    low, middle, high = np.frombuffer(packed, "u1", 9 * count, 16).reshape(-1, 3).T.astype(int)
    points = (low + 256 * middle + 65536 * high.astype("i1").astype(int)).reshape(-1, 3) / 2**bits
    points = (points + document["nodes"][0].get("matrix", [0] * 16)[12:15]) @ LEVEL["y"].T
    matrix = np.reshape(root.get("transform", np.eye(4)), (4, 4)).T
    if np.linalg.norm(matrix[:3, 3]) < 6e6:
        return Seen(points @ matrix[:3, :3].T + matrix[:3, 3], "z")
    return Seen(points @ matrix[:3, :3].T, None, matrix[:3, 3], "EPSG:4978")


def page(path):
    scene = _sog(zipfile.Path(io.BytesIO(files_inside(path)["0.sog"])))
    return Seen(scene.points @ rotation_matrices([np.roll(first_view(path)["turn"], 1)])[0].T, "y")


def surface_model(path):
    """Return the one point at the top of a map of heights."""
    import rasterio

    with rasterio.open(path) as file:
        heights = file.read(1)
        row, column = np.mean(np.nonzero(heights > np.nanmax(heights) - 0.01), axis=1)
        top = [*file.transform * (column + 0.5, row + 0.5), np.nanmax(heights)]
        return Seen(np.array([top]), "z", None, file.crs and file.crs.to_wkt())


def picture(path):
    """Return the pixels that show something, as right, nothing and up from the lowest."""
    pixels = np.array(Image.open(path)).astype(int)
    rows, columns = np.nonzero(np.abs(pixels - pixels[0, 0]).max(axis=2) > 40)
    return Seen(np.column_stack([columns, 0 * rows, rows.max() - rows]), "z")


def las(path):
    found = laspy.read(path)
    crs = found.header.parse_crs()
    return Seen(found.xyz, "z", None, crs and crs.to_wkt())


def table(path):
    return Seen(np.loadtxt(path, delimiter=",", skiprows=1)[:, :3])


def first_frame(path):
    with pytest.importorskip("av").open(str(path)) as video:
        next(video.decode()).to_image().save(file := io.BytesIO(), "PNG")
    return picture(file)


READERS = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".webp"), picture),
    ".mp4": first_frame,
    ".ply": ply,
    ".compressed.ply": compressed_ply,
    ".zarr": store,
    ".splat": dot_splat,
    ".spz": spz,
    ".sog": lambda path: _sog(zipfile.Path(path)),
    "meta.json": lambda path: _sog(path.parent),
    "lod-meta.json": streamed_sog,
    ".glb": glb,
    "tileset.json": tileset,
    ".rad": rad,
    ".html": page,
    ".las": las,
    ".laz": las,
    ".csv": table,
    ".tif": surface_model,
    ".tiff": surface_model,
}
"""By the name of an output's record. A new format fails the matrix until it has one."""
