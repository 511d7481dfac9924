import warnings

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import splatflow as sf
from tests.splats.reference import DIMS, encode_chunk, fields, random_cloud, tables

ANY_FLOAT = st.floats(width=32) | st.floats(-6, 6, width=32)
SHAPES = {
    "position": (3,),
    "log_scale": (3,),
    "rotation": (4,),
    "sh_dc": (3,),
    "sh_rest": (3, 3),
    "opacity_logit": (),
}


@st.composite
def wild_clouds(draw):
    count = draw(st.integers(1, 12))
    return xr.Dataset(
        {
            name: (DIMS[name], draw(arrays("f4", (count, *shape), elements=ANY_FLOAT)))
            for name, shape in SHAPES.items()
        }
    )


@settings(max_examples=150)
@given(wild_clouds())
def test_any_floats_encode_as_the_format_says(cloud):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        packed = sf.pack(cloud, order="keep")
        bounds, words, sh = encode_chunk(cloud)
    assert np.isfinite(packed.chunks).all()
    np.testing.assert_array_equal(packed.chunks[0], bounds)
    np.testing.assert_array_equal(packed.vertices, words)
    np.testing.assert_array_equal(packed.sh, sh)


@pytest.mark.parametrize("count", [1, 255, 256, 257, 700])
@pytest.mark.parametrize("coeffs", [3, 8, 15])
def test_each_chunk_is_bounded_by_its_own_members(count, coeffs, tmp_path):
    cloud = random_cloud(count, coeffs)
    sf.write_cloud(cloud, tmp_path / "a.compressed.ply", order="keep")
    found = tables(tmp_path / "a.compressed.ply")
    chunks = [encode_chunk(cloud.isel(splat=slice(at, at + 256))) for at in range(0, count, 256)]
    np.testing.assert_array_equal(found["chunk"], [chunk[0] for chunk in chunks])
    np.testing.assert_array_equal(found["vertex"], np.concatenate([chunk[1] for chunk in chunks]))
    np.testing.assert_array_equal(found["sh"], np.concatenate([chunk[2] for chunk in chunks]))


def test_alpha_changes_code_exactly_at_each_midpoint():
    midpoints = (np.arange(255) + 0.5) / 255
    edges = np.log(midpoints / (1 - midpoints))
    cloud = random_cloud(510)
    cloud.opacity_logit.values[:] = np.concatenate([edges - 1e-6, edges + 1e-6])
    alphas = sf.pack(cloud, order="keep").vertices[:, 3] & 255
    np.testing.assert_array_equal(alphas, [*range(255), *range(1, 256)])


def test_one_splat_keeps_its_position_and_scale_exactly(tmp_path):
    cloud = random_cloud(1)
    sf.write_cloud(cloud, tmp_path / "a.compressed.ply")
    back = sf.open_cloud(tmp_path / "a.compressed.ply")
    np.testing.assert_array_equal(back.position, cloud.position)
    np.testing.assert_array_equal(back.log_scale, cloud.log_scale)
    np.testing.assert_allclose(back.sh_dc, cloud.sh_dc, atol=1e-6)


def test_decoding_is_within_half_a_step(tmp_path):
    cloud = random_cloud(1000, 8)
    sf.write_cloud(cloud, tmp_path / "a.compressed.ply", order="keep")
    back = sf.open_cloud(tmp_path / "a.compressed.ply").compute()
    assert (
        abs(back.position - cloud.position).max("splat")
        <= np.array([10 / 2047, 10 / 1023, 10 / 2047]) + 1e-6
    ).all()
    assert abs(back.sh_rest - cloud.sh_rest).max() <= 1 / 64
    assert abs(sf.opacity(back) - sf.opacity(cloud)).max() <= 0.5 / 255 + 1e-6
    unit = cloud.rotation / np.sqrt((cloud.rotation**2).sum("quat"))
    assert abs((unit * back.rotation).sum("quat")).min() > 1 - 5e-6


def test_lost_positions_come_last_unseen_and_counted():
    cloud = random_cloud(600)
    cloud.opacity_logit.values[:] = 5
    cloud.position.values[[3, 300, 599]] = [(np.nan, 0, 1e30), (0, np.inf, 0), (0, 0, -np.inf)]
    with pytest.warns(
        sf.SplatflowWarning, match="3 of the splats have a position that is not finite"
    ):
        packed = sf.pack(cloud)
    assert np.flatnonzero(packed.vertices[:, 3] & 255 == 0).tolist() == [597, 598, 599]
    assert abs(packed.chunks[:, :6]).max() <= 10


def test_a_zero_quaternion_becomes_the_identity():
    cloud = random_cloud(2)
    cloud.rotation.values[:] = [(0, 0, 0, 0), (np.nan, 1, 0, 0)]
    assert (
        fields(sf.pack(cloud).vertices[:, 1], (2, 10, 10, 10)).tolist() == [[0, 512, 512, 512]] * 2
    )


def test_a_fourth_band_is_dropped_from_each_channel():
    cloud = random_cloud(300, 24)
    with pytest.warns(sf.SplatflowWarning, match="fourth band"):
        packed = sf.pack(cloud)
    np.testing.assert_array_equal(packed.sh, sf.pack(cloud.isel(coeff=slice(15))).sh)
