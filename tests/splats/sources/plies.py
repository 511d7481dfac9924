"""PLY files in many dialects. plyfile writes them, so the reader is not tested against itself."""

import warnings

import numpy as np
import xarray as xr
from plyfile import PlyData, PlyElement

import splatflow as sf

DIMS = {
    "position": ("splat", "axis"),
    "log_scale": ("splat", "axis"),
    "rotation": ("splat", "quat"),
    "sh_dc": ("splat", "channel"),
    "sh_rest": ("splat", "channel", "coeff"),
    "opacity_logit": ("splat",),
}


def columns_of(block):
    """Return the properties of the standard layout, in its order."""
    count = len(block["position"])
    columns = dict(zip("xyz", block["position"].T, strict=True))
    columns |= {name: np.zeros(count, np.float32) for name in ("nx", "ny", "nz")}
    columns |= {f"f_dc_{i}": values for i, values in enumerate(block["sh_dc"].T)}
    if "sh_rest" in block:
        coeffs = block["sh_rest"].shape[2]
        for channel, coeff in np.ndindex(3, coeffs):
            columns[f"f_rest_{channel * coeffs + coeff}"] = block["sh_rest"][:, channel, coeff]
    columns["opacity"] = block["opacity_logit"]
    columns |= {f"scale_{i}": values for i, values in enumerate(block["log_scale"].T)}
    return columns | {f"rot_{i}": values for i, values in enumerate(block["rotation"].T)}


def element(name, columns, **options):
    rows = np.rec.fromarrays(list(columns.values()), names=list(columns))
    return PlyElement.describe(rows, name, **options)


def ragged(count, dtype="i4", longest=5):
    lists = np.empty(count, object)
    for row in range(count):
        lists[row] = np.arange((row * 7 + 1) % (longest + 1), dtype=dtype)
    return lists


def save(path, columns, *, before=(), after=(), **options):
    options.setdefault("byte_order", "<")
    PlyData([*before, element("vertex", columns), *after], **options).write(path)
    return path


def edit_header(path, change):
    header, body = path.read_bytes().split(b"end_header\n", 1)
    path.write_bytes(change(header + b"end_header\n") + body)
    return path


def as_cloud(block, origin=None, **attrs):
    coords = {} if origin is None else {"origin": ("axis", np.array(origin, float))}
    return xr.Dataset({name: (DIMS[name], block[name]) for name in block}, coords, attrs)


def world(cloud):
    return cloud.position.values.astype(float) + (cloud.origin.values if "origin" in cloud else 0)


def warnings_of(function, *args, **options):
    """Return a call's result and what it said. No other kind of warning may escape."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*args, **options)
        result = result.compute(scheduler="synchronous")
    assert all(said.category is sf.SplatflowWarning for said in caught), caught[0].message
    return result, [str(said.message) for said in caught]


def opened(paths, **options):
    return warnings_of(sf.open_cloud, paths, **options)


def assert_holds(cloud, block, tolerance=0):
    assert set(cloud.data_vars) == set(block)
    for name, expected in block.items():
        assert cloud[name].dims == DIMS[name]
        assert cloud[name].values.dtype == np.float32
        np.testing.assert_allclose(cloud[name].values, expected, 0, tolerance, err_msg=name)


def assert_same_cloud(path, block, tolerance=0):
    cloud, said = opened(path)
    assert said == []
    assert "origin" not in cloud
    assert_holds(cloud, block, tolerance)
