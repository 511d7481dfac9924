import hashlib

import dask
import numpy as np
import pytest

import splatflow as sf
from splatflow.terrain.noise import octaves, recipe

EARTH = sf.Domain(-7500, 1000, step=1)
RECIPES = {
    "eroded": {},
    "fbm": {"kind": "fbm", "lacunarity": 2.3, "gain": 0.6},
    "ridged": {"kind": "ridged"},
    "billow": {"kind": "billow", "domain": sf.Domain(0, 1, step=1e-6)},
    "warped": {"warp": 20},
    "periodic": {"tileable": (150, 90), "warp": 5},
}
# Stored recipes must give the same heights for ever.
DIGESTS = {
    "eroded": "dabb580f9469a7a5",
    "fbm": "de8ecad18e206024",
    "ridged": "ac384ad5d8129c37",
    "billow": "63df732f78dbc955",
    "warped": "0b3e217d207e81e5",
    "periodic": "df05a1e7c69777ba",
}


def small(name, width=300, height=200, **options):
    return sf.heightfield(
        width, height, **{"seed": 7, "wavelength": 64, **RECIPES[name], **options}
    )


@pytest.mark.parametrize("name", RECIPES)
def test_same_bytes_for_any_chunks_window_size_and_scheduler(name):
    whole = small(name).compute(scheduler="synchronous").values
    assert hashlib.sha256(whole.tobytes()).hexdigest()[:16] == DIGESTS[name]
    assert small(name, chunks=(37, 61)).values.tobytes() == whole.tobytes()
    window = small(name, 2**20, 2**20, chunks=(300, 700))[101:200, 3:299]
    assert window.values.tobytes() == whole[101:, 3:299].tobytes()


def test_same_bytes_on_a_cluster(scheduler):
    from distributed import Client

    with Client(scheduler, set_as_default=False) as client:
        for field in (small("warped", chunks=100), sf.noise(range(50), range(40), chunks=16)):
            assert field.compute(scheduler=client).values.tobytes() == field.values.tobytes()


def test_building_computes_nothing(no_compute, monkeypatch):
    for name in ("add_on_grid", "add_at_points"):
        monkeypatch.setattr(octaves, name, None)
    world = sf.heightfield(2**20, 2**20, seed=123, land_fraction=0.4, cell_size=2.5)
    window = world.sel(x=slice(250, 500), y=slice(25, 50))
    assert dask.is_dask_collection(window)
    assert (window.sizes, window.dtype) == ({"y": 11, "x": 101}, np.int16)


def test_the_default_recipe_fills_its_domain_at_full_size():
    heights = sf.heightfield(8192, 8192, seed=7, domain=EARTH).values
    assert -7500 <= heights.min() < -6650
    assert 150 < heights.max() <= 1000
    assert np.mean(heights > 0) >= 0.05
    assert max(np.mean(heights == -7500), np.mean(heights == 1000)) < 0.005


def test_any_seed_fills_the_domain_and_meets_the_land_fraction():
    # Every 32nd sample of the world that 8192 samples at a wavelength of 1024 make.
    scaled = {"width": 256, "height": 256, "wavelength": 32, "octaves": 8, "domain": EARTH}
    for seed in [*range(-10, 10), 2**64 - 1, -(2**63)]:
        heights = sf.heightfield(**scaled, seed=seed).values
        assert heights.min() < -6650
        assert heights.max() > 150
        assert np.mean(heights > 0) >= 0.05
        assert max(np.mean(heights == -7500), np.mean(heights == 1000)) < 0.005
        land = sf.heightfield(**scaled, seed=seed, land_fraction=0.3).values > 0
        assert land.mean() == pytest.approx(0.3, abs=0.05)


@pytest.mark.parametrize("kind", recipe.KINDS)
@pytest.mark.parametrize("domain", [EARTH, sf.Domain(-5, 5), sf.Domain(-3, 4, step=0.4)])
def test_land_fraction_for_every_kind_and_coarse_domains(kind, domain):
    for share in (0, 0.05, 0.7, 1):
        options = {"kind": kind, "domain": domain, "wavelength": 16, "land_fraction": share}
        heights = sf.heightfield(300, 300, **options).values
        assert np.mean(heights > 0) == pytest.approx(share, abs=0.02 if 0 < share < 1 else 0)


@pytest.mark.parametrize("domain", [sf.Domain(0, 3000), sf.Domain(-900, -100, step=0.5)])
def test_a_domain_without_a_coast_is_filled_too(domain):
    heights = sf.heightfield(400, 400, wavelength=32, domain=domain).values.astype(float)
    share = (heights - domain.min) / (domain.max - domain.min)
    assert 0 <= share.min() < 0.02
    assert 0.95 < share.max() <= 1
    assert np.mean(share == 0) + np.mean(share == 1) < 0.005


def test_a_domain_of_one_level_is_flat():
    assert (sf.heightfield(40, 30, domain=sf.Domain(12, 12)).values == 12).all()


@pytest.mark.parametrize("wavelength", [8, 32])
def test_wavelength_is_the_distance_from_crest_to_crest(wavelength):
    heights = sf.heightfield(512, 512, octaves=1, wavelength=wavelength, domain=sf.Domain(0, 9999))
    power = np.abs(np.fft.fft2(heights.values - heights.values.mean())) ** 2
    frequency = np.hypot(*np.meshgrid(*[np.fft.fftfreq(512)] * 2))
    assert power.sum() / (power * frequency).sum() == pytest.approx(wavelength, rel=0.15)


def test_never_repeats():
    heights = sf.heightfield(1024, 1024, octaves=1, wavelength=3).values.astype(float)
    spectrum = np.abs(np.fft.rfft2(heights - heights.mean(), (2048, 2048))) ** 2
    likeness = np.fft.irfft2(spectrum)
    # The grid spans 512 lattice steps, so a table of 256 entries would show as a second peak.
    assert np.abs(likeness[8:-8]).max() < 0.05 * likeness[0, 0]
    assert np.abs(likeness[:, 8:-8]).max() < 0.05 * likeness[0, 0]


def test_seeds_differ_at_the_origin():
    assert len({sf.heightfield(1, 1, seed=seed).values.item() for seed in range(20)}) > 15


def test_far_corner_is_as_smooth_as_the_origin():
    world = sf.heightfield(2**25, 2**25, octaves=1, wavelength=64, domain=sf.Domain(0, 10**6))
    near, far = (world[part, part].values.astype(float) for part in (slice(256), slice(-256, None)))
    for axis in (0, 1):
        roughness = [np.abs(np.diff(heights, 2, axis)).mean() for heights in (near, far)]
        assert roughness[1] == pytest.approx(roughness[0], rel=0.3)


@pytest.mark.parametrize("options", [{}, {"warp": 30}, {"wavelength": 1024}, {"kind": "ridged"}])
def test_tileable_has_no_seam(options):
    options = {"seed": 2, "wavelength": 100, "domain": sf.Domain(0, 10**5), **options}
    tile = sf.heightfield(333, 210, tileable=True, **options).values.astype(float)
    for axis in (0, 1):
        steps = np.abs(tile - np.roll(tile, 1, axis)).mean(axis=1 - axis)
        assert steps[0] < 1.5 * max(steps[1], steps[-1])
    repeated = sf.heightfield(700, 500, tileable=(333, 210), **options).values
    np.testing.assert_array_equal(repeated, np.tile(tile, (3, 3))[:500, :700])


def test_every_option_changes_the_world():
    changes = [
        {},
        {"seed": 8},
        {"octaves": 2},
        {"wavelength": 65},
        {"lacunarity": 3},
        {"gain": 0.4},
    ]
    changes += [{"warp": 1}, {"tileable": True}, *({"kind": kind} for kind in ("fbm", "billow"))]
    assert len({small("eroded", **change).values.tobytes() for change in changes}) == len(changes)


@pytest.mark.parametrize(
    "how", [octaves.PLAIN, octaves.SLOPED, octaves.GULLY, octaves.RIDGE, octaves.BILLOW]
)
@pytest.mark.parametrize("margin", [0, 1e6], ids=["looked up", "hashed"])
def test_the_grid_kernel_equals_the_point_kernel(how, margin):
    lattice = np.array([0.13, 0.4, 2**30, 11, 0.21, 1.7, 6, 12])
    on_grid = np.random.default_rng(0).random((3, 40, 265), np.float32)
    at_points = on_grid.copy()
    y, x = np.mgrid[-25:15, -70:195].astype(float)
    box = np.array([-70.0, 194 + margin, -25, 14])
    octaves.add_on_grid(on_grid, -25, -70, lattice, how, 0.5)
    octaves.add_at_points(at_points, x, y, box, lattice, how, 0.5)
    np.testing.assert_array_equal(on_grid, at_points)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"width": 0}, "width must be from 1"),
        ({"height": -3}, "height must be from 1"),
        ({"width": 2.5}, "whole number"),
        ({"width": 2**25, "cell_size": 0.5}, "whole cell_size"),
        ({"domain": (0, 1)}, "must be a Domain"),
        ({"kind": "ridge"}, "Did you mean 'ridged'"),
        ({"octaves": 0}, "octaves"),
        ({"wavelength": 0}, "wavelength"),
        ({"gain": float("nan")}, "gain"),
        ({"cell_size": 0}, "cell_size"),
        ({"land_fraction": 30}, "from 0 to 1"),
        ({"land_fraction": 0.3, "domain": sf.Domain(-9, 0)}, "no level above 0"),
        ({"land_fraction": 0.3, "domain": sf.Domain(1, 9)}, "no level at or below 0"),
        ({"tileable": (0, 4)}, "period in x"),
    ],
)
def test_bad_input(options, cause):
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.heightfield(**{"width": 8, "height": 8, **options})
