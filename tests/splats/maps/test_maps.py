"""Orthophotos and surface models lie where GDAL says, and hold what the geometry says."""

import gc

import numpy as np
import pytest
import rasterio
import rasterio.warp
import xarray as xr

import splatflow as sf
from splatflow.splats.render import drawing
from tests.splats.edits.scenes import UTM, georeferenced, with_floaters
from tests.splats.reference import save_ply
from tests.splats.render.scenes import globe, lawn, painted


def read(path):
    with rasterio.open(path) as file:
        return file.read()


def test_a_marker_lands_in_the_pixel_that_gdal_gives(cli, tmp_path):
    where = np.array([7.313, 2.088, 1.5])
    cloud = georeferenced(sf.merge_clouds([lawn(), painted([where], (0, 0, 1), size=0.02)]))
    sf.write_cloud(cloud, site := tmp_path / "site.zarr")
    done = cli("convert", site, tmp_path / "ortho.tif", "--pixel-size", 0.05)
    with rasterio.open(tmp_path / "ortho.tif") as file:
        assert f"{file.width * file.height:,} pixels" in done.err
        assert (file.crs.to_epsg(), file.res) == (32651, (0.05, 0.05))
        assert [band.name for band in file.colorinterp] == ["red", "green", "blue", "alpha"]
        assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        pixel = file.index(*(UTM + where)[:2])
        assert np.unravel_index(file.read(3).argmax(), file.shape) == pixel
        (colour,) = file.sample([UTM[:2] + np.array([2, 8])])
        np.testing.assert_allclose(colour, [51, 204, 0, 255], atol=3)
    assert cli("convert", site, tmp_path / "dsm.tif", "--pixel-size", 0.05, "--surface").status == 0
    with rasterio.open(tmp_path / "dsm.tif") as file:
        assert file.read(1)[pixel] == pytest.approx(UTM[2] + 1.5, abs=0.001)
        assert np.isnan(file.nodata)


def test_the_surface_of_a_slope_with_a_hole_is_a_terrain(tmp_path):
    cloud = lawn(height=lambda x, y: x / 2)
    # Discs that lie in the slope.
    half = -np.arctan(0.5) / 2
    cloud.log_scale.values[:, 2], cloud.rotation.values[:] = -9, (np.cos(half), 0, np.sin(half), 0)
    cloud = sf.crop(georeferenced(cloud), sphere=(np.add(UTM, (5, 5, 2.5)), 2), outside=True)
    surface = sf.surface_model(cloud, 0.02)
    x, y = surface.x - UTM[0], surface.y - UTM[1]
    assert abs(surface - UTM[2] - x / 2).max() < 0.01
    from_the_hole = np.hypot((x - 5) * 1.25**0.5, y - 5)
    assert surface.where(from_the_hole < 1.7).isnull().all()
    assert surface.notnull().where(from_the_hole > 2.1).mean() > 0.999
    sf.write_terrain(surface.fillna(0), tmp_path / "terrain.tif")
    sf.write_cloud(cloud, tmp_path / "surface.tif", pixel_size=0.02, surface=True)
    with rasterio.open(tmp_path / "terrain.tif") as a, rasterio.open(tmp_path / "surface.tif") as b:
        np.testing.assert_array_equal(a.read(), np.nan_to_num(b.read()))
        assert (a.crs, a.bounds) == (b.crs, pytest.approx(b.bounds, abs=1e-6, rel=0))


def test_alpha_does_not_darken_the_colours():
    faint = painted([(0, 0, 0)], (1, 0.6, 0), size=1, logit=-1)
    photo = sf.orthophoto(faint, 0.1, bounds=(-4, -4, 4, 4), up="z")
    assert photo.sel(x=0, y=0, method="nearest").values.tolist() == [255, 153, 0, 68]
    assert not photo[:, 0, 0].values.any()


def test_any_tiles_and_resources_give_the_same_file_and_grid(scheduler, tmp_path, monkeypatch):
    cloud, options = globe(), {"pixel_size": 0.002, "bounds": (-1.2, -0.3, 1.1, 0.8), "up": "z"}
    sf.write_cloud(cloud, first := tmp_path / "first.tif", **options)
    np.testing.assert_array_equal(sf.orthophoto(cloud, **options), read(first))
    monkeypatch.setattr(drawing, "_MOST_TILES", 6)
    cluster, blocks = sf.Resources(scheduler=scheduler), cloud.chunk(splat=701)
    sf.write_cloud(blocks, second := tmp_path / "second.tif", resources=cluster, **options)
    assert first.read_bytes() == second.read_bytes()
    np.testing.assert_array_equal(sf.orthophoto(blocks, resources=cluster, **options), read(first))


def test_maps_of_neighbouring_bounds_meet_without_a_seam():
    whole, west, east = (
        sf.orthophoto(globe(), 0.01, bounds=(start, -1, stop, 1), up="z").astype(int)
        for start, stop in ((-1, 1), (-1, 0.13), (0.13, 1))
    )
    assert abs(xr.concat([west, east], "x").values - whole.values).max() <= 1


def test_a_grid_is_lazy_and_owns_its_scratch(tmp_path):
    photo = sf.orthophoto(lawn(30), 0.0001, resources=sf.Resources(scratch=tmp_path))
    assert photo.nbytes > 4e9
    corner = photo.sel(x=slice(1, 1.001), y=slice(2.001, 2))
    del photo
    gc.collect()
    np.testing.assert_allclose(corner.mean(("y", "x")), [86, 173, 0, 255], atol=6)
    del corner
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_it_covers_the_bulk_or_the_crop_and_not_the_floaters():
    def covered(cloud):
        grid = sf.surface_model(cloud, 0.1)
        return np.array([grid.x[0] - 0.05, grid.y[-1] - 0.05, grid.x[-1] + 0.05, grid.y[0] + 0.05])

    cloud = with_floaters(lawn())
    cloud.position.values[-3:] = [(5, 5, 900), (-1e6, 5, 0), (np.nan, 0, 0)]
    margins = (covered(cloud) - [0, 0, 10, 10]) * [-1, -1, 1, 1]
    assert 0 < margins.min() <= margins.max() < 0.9
    assert sf.surface_model(cloud, 0.1).max() < 1
    cropped = sf.crop(cloud, box=((2, 3, -np.inf), (6, 9, np.inf)))
    np.testing.assert_allclose(covered(cropped), [2, 3, 6, 9])


@pytest.mark.slow
def test_a_map_ends_at_the_edge_of_a_polygon_wherever_the_cloud_goes(tmp_path):
    def wrongly_drawn(cloud, east=0, north=0, outside=False):
        alpha = sf.orthophoto(cloud, 0.1).sel(band="alpha")
        x, y = alpha.x - east, alpha.y - north
        depth = np.minimum(np.minimum(x - 2, y - 2), (13.03 - x - y) / 2**0.5) * (1 - 2 * outside)
        is_lawn = (abs(x - 6) < 6) & (abs(y - 6) < 6)
        assert (depth > 0).sum() > 4000
        return int(((alpha > 0) != (depth > 0)).where(is_lawn, False).sum())

    coarse, corners = lawn(24, 0.5).assign_attrs(up="z"), [(2, 2), (11.03, 2), (2, 11.03)]
    cut = sf.crop(coarse, polygon=corners)
    assert wrongly_drawn(cut) == wrongly_drawn(cut.chunk(splat=99).compute()) == 0
    assert wrongly_drawn(sf.crop(coarse, polygon=corners, outside=True), outside=True) == 0
    assert wrongly_drawn(sf.transform(cut, rotate=(90, 0, 0), translate=(3, 0, 1)), 3, 1) == 0
    # xarray moves the splats and not the outline, which must then cut nothing.
    moved = cut.assign(position=cut.position + np.float32([20, 0, 0]))
    assert sf.surface_model(moved, 0.1).notnull().sum() > 4000

    mercator = sf.reproject(georeferenced(cut), "EPSG:3857")
    sf.write_cloud(mercator, tmp_path / "map.tif", pixel_size=0.1)
    with rasterio.open(tmp_path / "map.tif") as file:
        places = file.xy(*np.nonzero(file.read(4)))
    x, y = np.subtract(rasterio.warp.transform(3857, 32651, *places), np.c_[UTM[:2]])
    np.testing.assert_allclose([x.min(), y.min(), (x + y).max()], [2, 2, 13.03], atol=0.02)


def test_a_box_or_a_sphere_blanks_only_where_it_leaves_no_ground():
    def area(cloud, **shape):
        return int(sf.orthophoto(sf.crop(cloud, **shape), 0.1, up="z")[3].astype(bool).sum()) / 100

    coarse = lawn(24, 0.5)
    assert area(coarse, sphere=((6, 6, 0), 4)) == pytest.approx(16 * np.pi, rel=0.01)
    assert area(coarse, box=((2, 2, -1), (6, 7, 0))) == 20
    roofed = sf.merge_clouds([coarse, lawn(8, 0.5, lambda x, y: 3 + 0 * x)])
    whole = area(roofed, box=((1, 1, 2), (3, 3, 4)), outside=True)
    assert whole - area(roofed, box=((1, 1, -9), (3, 3, 9)), outside=True) > 3.5
    assert whole == pytest.approx(11.6**2)


def test_a_cloud_with_another_up_axis_is_not_mirrored():
    cloud = lawn(40, height=lambda x, y: y / 4)
    turned = sf.transform(cloud, rotate=(90, 0, 0)).assign_attrs(up="-y")
    xr.testing.assert_allclose(sf.surface_model(turned), sf.surface_model(cloud), atol=1e-3)


@pytest.mark.slow
def test_in_a_pipeline_file(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_ply(lawn(40, height=lambda x, y: 3 + 0 * x), "scan.ply")
    (tmp_path / "job.toml").write_text(
        """
        open_cloud.scan = { paths = "scan.ply" }
        surface_model.ground = { cloud = "scan", pixel_size = 0.1, bounds = [0, 0, 4, 3] }
        write_terrain.a = { field = "ground", destination = "a.zarr", window = [0, 0, 40, 20] }
        write_cloud.b = { cloud = "scan", destination = "b.tif", bounds = [0, 0, 4, 3], up = "z" }
        write_cloud.c = { cloud = "scan", destination = "c.html", max_size = "20kB" }
        """
    )
    assert "Projecting" in cli("run", "job.toml", "--dry-run").out
    done = cli("run", "job.toml")
    assert done.status == 0, done.err
    np.testing.assert_allclose(sf.open_terrain("a.zarr"), np.full((20, 40), 3), atol=1e-3)
    assert read("b.tif").shape == (4, 30, 40)
    assert 19_000 < (tmp_path / "c.html").stat().st_size <= 20_000


@pytest.mark.parametrize(
    ("attrs", "options", "cause"),
    [
        ({}, {"pixel_size": 1e-6}, r"1,\d{3},\d{3}x1,\d{3},\d{3} pixels, and the limit is 131,072"),
        ({}, {"pixel_size": 1e-320}, "the limit is 131,072"),
        ({}, {"pixel_size": 0}, "above 0, not 0"),
        ({}, {"bounds": (0, 5, 1, 2)}, r"from \(0, 5\) to \(1, 2\), which is no area"),
        ({}, {"max_size": 9}, "max_size does not apply"),
        ({"crs": "EPSG:4978"}, {}, "Earth-centred"),
        ({}, {"bounds": (0, 0, 5, 5)}, r"No splat shows in this map. Most lie between \(\d{7}"),
    ],
)
def test_refusals_leave_nothing(attrs, options, cause, tmp_path):
    cloud = lawn(10).assign_coords(origin=("axis", [4e6, 3e6, 4e3])).assign_attrs(attrs)
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.write_cloud(cloud, tmp_path / "out.tif", **options)
    assert not list(tmp_path.iterdir())
