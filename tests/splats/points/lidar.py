"""LAS files as laspy writes them, and what PDAL finds in ours."""

import json
import shutil
import subprocess

import laspy
import numpy as np

from tests.support.outside import absent

CORNER = np.array([691_000.0, 5_335_000.0, 500.0])


def ground(count, side=50.0, seed=0):
    """Points at random on a slope that rises to the east, in steps of a centimetre."""
    flat = np.random.default_rng(seed).uniform(0, side, (count, 2))
    return np.column_stack([flat, flat[:, 0] / 2]).round(2)


def save_las(path, points, format=7, version="1.4", records=(), extended=(), **fields):
    header = laspy.LasHeader(version=version, point_format=format)
    header.scales, header.offsets = np.full(3, 0.01), points.min(axis=0).round()
    header.vlrs.extend(records)
    for name in fields.keys() - set(header.point_format.dimension_names):
        header.add_extra_dim(laspy.ExtraBytesParams(name, fields[name].dtype))
    header.global_encoding.wkt = format > 5
    data = laspy.LasData(header)
    data.xyz = points
    for name, values in fields.items():
        data[name] = values
    data.evlrs = laspy.vlrs.vlrlist.VLRList(extended) if extended else None
    data.write(path, laz_backend=laspy.LazBackend.Lazrs)
    return path


def geo_keys(keys):
    """Return the records of GeoTIFF keys. A float stands in the record of doubles."""
    rows, doubles = [[1, 1, 0, len(keys)]], []
    for key, value in sorted(keys.items()):
        is_double = isinstance(value, float)
        rows.append([key, 34736 * is_double, 1, len(doubles) if is_double else value])
        doubles += [value] * is_double
    contents = {34735: np.array(rows, "<u2"), 34736: np.array(doubles, "<f8")}
    return [
        laspy.VLR("LASF_Projection", n, "", at.tobytes()) for n, at in contents.items() if at.size
    ]


def wkt_record(text):
    return laspy.VLR("LASF_Projection", 2112, "", text.encode() + b"\0")


def pdal(*arguments):
    program = shutil.which("pdal") or absent("pdal is not on PATH")
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return json.loads(done.stdout or "null")


def world(cloud):
    return cloud.position.values.astype(float) + cloud.coords.get("origin", np.zeros(3)).data
