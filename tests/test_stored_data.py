"""Stored data keeps opening: `stores/format-N` was written by the first release of that format.

Never write those stores again. A new format gets a new folder.
"""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import splatflow as sf
from splatflow.storage.store import FORMAT_VERSION

FOLDERS = [Path(__file__).parent / "stores" / f"format-{n}" for n in range(1, FORMAT_VERSION + 1)]
each_format = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def ramp(width):
    return (np.arange(5)[:, None] * 10 + np.arange(width)) / 8


@each_format
@pytest.mark.parametrize("reader", [sf.open_cloud, xr.open_zarr])
def test_a_cloud_opens_with_the_same_values(folder, reader):
    cloud = reader(folder / "cloud.zarr")
    expected = {
        "position": ramp(3),
        "log_scale": -ramp(3),
        "rotation": ramp(4) + 1,
        "sh_dc": ramp(3) / 4,
        "sh_rest": ramp(9).reshape(5, 3, 3) / 16,
        "opacity_logit": np.arange(5) - 2,
        "label": np.arange(5),
        "origin": [609424.34, 5678598.16, 264.02],
    }
    assert set(cloud.variables) == set(expected)
    for name, values in expected.items():
        np.testing.assert_array_equal(cloud[name], values)
    assert cloud.attrs["crs"] == "EPSG:32651"


@each_format
def test_a_clouds_order_and_bounds_still_serve(folder):
    cloud = sf.open_cloud(folder / "cloud.zarr")
    np.testing.assert_array_equal(sf.pack(cloud).vertices, sf.pack(cloud.compute()).vertices)
    near = sf.crop(cloud, sphere=(cloud.origin.values, 3))
    assert len(sf.pack(near).vertices) == 2


@each_format
def test_a_terrain_opens_with_the_same_values(folder):
    path = folder / "terrain.zarr"
    for height in (sf.open_terrain(path), xr.open_zarr(path).height):
        assert height.dtype == np.int16
        np.testing.assert_array_equal(height, np.arange(12).reshape(3, 4) * 100 - 500)
        np.testing.assert_array_equal(height.x, [0, 30, 60, 90])
        np.testing.assert_array_equal(height.y, [0, 30, 60])
