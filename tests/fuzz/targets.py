"""Run each parser on a damaged sample. Nothing but a result or our own error may come out."""

import io
import os
import shutil
import unicodedata
import warnings
from contextlib import chdir, redirect_stderr, redirect_stdout
from unittest import mock

import numpy as np
from hypothesis import strategies as st

import splatflow as sf
from splatflow.cli.main import main
from tests.fuzz import samples
from tests.fuzz.mutations import damage_one, pick
from tests.splats.geodesy import site

STORED_CLOUD = samples.ROOT / "tests" / "stores" / "format-1" / "cloud.zarr"


def command(*arguments):
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            if stop.code not in (0, 2):
                raise


def read_cloud(path):
    cloud = sf.open_cloud(path).compute(scheduler="synchronous")
    assert cloud.sizes["splat"] > 0
    assert cloud.position.dtype == np.float32
    assert "origin" not in cloud or np.isfinite(cloud.origin).all()


def read_store(path):
    if path.name == "terrain.zarr":
        sf.open_terrain(path).compute(scheduler="synchronous")
    else:
        read_cloud(path)


def read_heights(path):
    sf.open_terrain(path)[:64, :64].compute(scheduler="synchronous")
    command("info", path, "--workers", 1)
    command("preview", path, "map.out.png", "--size", 16, "--workers", 1)


def crop_to(path):
    assert sf.crop(site(20), polygon=path).keep.values.dtype == bool


def place_by(path):
    sf.georeference(site(20).drop_vars("origin"), path, up="z")


def film_along(path):
    frames = sf.render(site(20), track=path, frames=2, size=16, resources=sf.Resources(workers=1))
    assert frames.sizes["frame"] == 2


def audit(path):
    command("lod-stats", path, "audit", "--workers", 1)


def read_and_audit(path):
    audit(path)
    read_cloud(path)


def dry_run(path):
    command("run", path, "--dry-run")


def convert_with(path):
    # No command line can hold a NUL.
    words = os.fsdecode(path.read_bytes().replace(b"\0", b"")).split("\n")
    command("convert", STORED_CLOUD, "out.ply", *words)


TARGETS = {
    "ply": (samples.ply, read_cloud),
    "spz": (samples.splat_and_spz, read_cloud),
    "sog": (samples.sog, read_cloud),
    "las": (samples.las, read_cloud),
    "csv": (samples.table, read_cloud),
    "ksplat": (samples.ksplat_and_zip, read_cloud),
    "rad": (samples.rad, read_and_audit),
    "gltf": (samples.gltf, read_cloud),
    "polygon": (samples.polygon, crop_to),
    "control": (samples.control_points, place_by),
    "track": (samples.tracks, film_along),
    "store": (samples.store, read_store),
    "heights": (samples.heights, read_heights),
    "content": (samples.content, audit),
    "tileset": (samples.tileset, audit),
    "hierarchy": (samples.cogs_and_streamed, audit),
    "batch": (samples.batch, dry_run),
    "pipeline": (samples.pipeline, dry_run),
    "flags": (samples.flags, convert_with),
}


def save_damaged(draw, originals, folder):
    """Fill `folder` with a damaged sample, and return the path to open."""
    original = pick(draw, originals)
    files = {name: data for name, data in original.items() if data is not None}
    for _ in range(draw(st.integers(1, 3))):
        damage_one(draw, files)
    shutil.rmtree(folder, ignore_errors=True)
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder / next(iter(original))


def check(parse, path):
    offline = AssertionError("a connection was opened")
    with (
        chdir(path.parent),
        mock.patch.dict(os.environ, SPLATFLOW_TRACEBACK="1"),
        mock.patch("socket.getaddrinfo", side_effect=offline),
        mock.patch("socket.socket.connect", side_effect=offline),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            parse(path)
        except sf.SplatflowError as error:
            message = str(error)
        else:
            return
    assert len(message) < 3000, "the message is too long to read"
    kinds = set(map(unicodedata.category, message.replace("\n", "")))
    assert not kinds & {"Cc", "Cs"}, "the message would drive a terminal or break its encoder"
