"""Write `.rad`, and check it with a reader of our tests' own and with the real Spark."""

import numpy as np
import pytest

import splatflow as sf
from splatflow.splats.sources.rad import coarsest
from splatflow.storage.location import Location
from splatflow.storage.requests import PART_BYTES
from tests.splats.levels.scenes import block_of, cloud_of, files_under, floor, opacity
from tests.support.rad import CHUNK, drawn_from, parents_of, read_rad
from tests.support.web_formats import assert_within, in_order_of, random_block, save_ply

pytestmark = pytest.mark.filterwarnings("ignore:By default Spark rounds")

# Half a step of each.
LIMITS = {
    "position": 0,
    "log_scale": 10.5 / 254 + 1e-5,
    "rotation": 0.02,
    "sh_dc": 0.007,
    "opacity_logit": 2**-12,
    "sh_rest": 0.5 / 31,
}


def leaves_of(path):
    nodes = read_rad(path)[1]
    parents_of(nodes)
    return {name: values[nodes["child_count"] == 0] for name, values in nodes.items()}


def copied(block, folder, **options):
    sf.write_cloud(cloud_of(block), folder / "a.rad", **options)
    return in_order_of(block_of(sf.open_cloud(folder / "a.rad")), block)


@pytest.mark.parametrize(("count", "coeffs"), [(1, 0), (2, 3), (17, 8), (700, 15)])
def test_the_leaves_are_the_splats(count, coeffs, tmp_path):
    block = random_block(count, coeffs)
    assert_within(copied(block, tmp_path), block, LIMITS)
    assert len(leaves_of(tmp_path / "a.rad")["center"]) == count


def test_values_beyond_sparks_ranges_are_kept(tmp_path):
    block = random_block(200, 8)
    block["sh_dc"] *= 3
    block["sh_rest"] *= 8
    block["log_scale"] -= 9
    block["log_scale"][::2, 2] = -np.inf
    assert_within(copied(block, tmp_path), block, LIMITS | {"sh_dc": 0.009})


def test_a_slight_clipping_is_reported(tmp_path):
    block = random_block(700)
    block["sh_dc"][5, 0] = 1.83
    with pytest.warns(sf.SplatflowWarning, match="1 with a colour outside 0 to 1"):
        assert copied(block, tmp_path)["sh_dc"].max() == pytest.approx(0.5 / 0.28209479)


def test_an_opacity_above_one_is_kept(tmp_path):
    cloud = cloud_of(random_block(1) | {"opacity_logit": [np.inf]})
    sf.write_cloud(cloud.assign(opacity_excess=("splat", np.float32([0.5]))), tmp_path / "a.rad")
    reach = np.sqrt(1 + np.e * np.log(1.5))
    assert leaves_of(tmp_path / "a.rad")["alpha"] == pytest.approx(1 + (reach - 1) / 4, abs=5e-4)
    assert sf.open_cloud(tmp_path / "a.rad").opacity_excess == pytest.approx(0.5, abs=0.003)


def test_what_is_lost_or_at_risk_is_said(tmp_path):
    block = random_block(100, 24)
    block["position"] *= 1000
    block["position"][:3] = np.nan
    with pytest.warns(sf.SplatflowWarning) as said:
        assert sf.write_cloud(cloud_of(block), tmp_path / "a.rad").count == 97
    text = " ".join(str(warning.message) for warning in said)
    assert all(words in text for words in ("fourth band", "3 invalid", "pagedExtSplats"))
    assert sf.open_cloud(tmp_path / "a.rad").sizes["coeff"] == 15


@pytest.mark.parametrize(
    ("attrs", "to_world"),
    [({}, np.eye(3)), ({"crs": "EPSG:32632", "up": "y"}, [[1, 0, 0], [0, 0, -1], [0, 1, 0]])],
)
def test_a_scene_that_float16_would_blur_is_moved_to_zero(attrs, to_world, tmp_path):
    block = random_block(300)
    block["position"] = np.float32(block["position"] / np.ptp(block["position"]) + (900, 0, -40))
    with pytest.warns(sf.SplatflowWarning, match=r"\(900, 0, -40\) was taken") as said:
        sf.write_cloud(cloud_of(block).assign_attrs(attrs), tmp_path / "a.rad")
    assert len(said) == 1
    assert np.abs(leaves_of(tmp_path / "a.rad")["center"]).max() < 1
    found = sf.open_cloud(tmp_path / "a.rad")
    world, given = (
        np.float64(at) @ np.transpose(to_world) for at in (found.position, block["position"])
    )
    assert np.array_equal(np.sort(world + found.origin.values, axis=0), np.sort(given, axis=0))


def test_a_scene_of_large_splats_stays_where_it_is(tmp_path):
    block = random_block(50)
    block["position"] += 100
    block["log_scale"][:] = 0
    assert_within(copied(block, tmp_path), block, LIMITS)


@pytest.mark.parametrize(("count", "cause"), [(0, "empty"), (5, "Every splat is invalid")])
def test_nothing_to_write_is_refused(count, cause, tmp_path):
    block = random_block(count)
    block["position"][:] = np.nan
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.write_cloud(cloud_of(block), tmp_path / "a.rad")
    assert not [*tmp_path.iterdir()]


def test_a_header_that_spark_would_not_read_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("splatflow.splats.writers.rad.MOST_STREAMED_HEADER", 200)
    with pytest.raises(sf.SplatflowError, match="the 1 MiB that Spark reads"):
        sf.write_cloud(cloud_of(random_block(9)), tmp_path / "a.rad", split=True)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("spread", [0, 1e30])
def test_splats_in_one_spot_or_absurdly_far_apart_make_a_tree(spread, tmp_path):
    block = random_block(500)
    block["position"] *= np.float32(spread)
    block["log_scale"][::3], block["opacity_logit"][::5] = -np.inf, -np.inf
    sf.write_cloud(cloud_of(block), tmp_path / "a.rad")
    nodes = read_rad(tmp_path / "a.rad")[1]
    assert len(leaves_of(tmp_path / "a.rad")["center"]) == 500
    assert all(np.isfinite(values).all() for values in nodes.values())


def test_a_split_file_has_the_same_chunks_and_replaces_them_all(tmp_path):
    cloud, path = cloud_of(random_block(100)), tmp_path / "scan #1.rad"
    sf.write_cloud(cloud, path, split=True)
    assert read_rad(path)[0]["chunks"][0]["filename"] == "scan%20%231-chunks/0.radc"
    chunk = (tmp_path / "scan #1-chunks/0.radc").read_bytes()
    assert sf.open_cloud(path).sizes["splat"] == 100
    sf.write_cloud(cloud, path, overwrite=True)
    assert path.read_bytes().endswith(chunk)
    assert [*files_under(tmp_path)] == [path.name]


def covered_by(nodes, rows):
    alpha, (_, width, length) = nodes["alpha"][rows], np.sort(nodes["scales"][rows]).T
    piled = np.where(alpha > 1, np.exp(((4 * alpha - 3) ** 2 - 1) / np.e), alpha)
    return (piled * width * length).sum()


def test_every_cut_covers_what_the_splats_do(tmp_path):
    block = floor(3000) | {"opacity_logit": np.full(3000, 1.0)}
    sf.write_cloud(cloud_of(block), tmp_path / "a.rad")
    nodes = read_rad(tmp_path / "a.rad")[1]
    assert nodes["alpha"].max() > 1
    for budget in (30, 300, 3000):
        rows, _ = drawn_from(nodes, (0, 0, 100), budget)
        assert len(rows) > 0.8 * budget
        assert covered_by(nodes, rows) == pytest.approx(64 * opacity(block)[0], rel=0.1)


def test_a_distant_sky_hides_nothing_that_is_close(tmp_path):
    block, sky = floor(2000), slice(0, None, 4)
    around = np.random.default_rng(0).normal(size=(500, 3))
    block["position"][sky] = 3000 * around / np.linalg.norm(around, axis=1, keepdims=True)
    block["log_scale"][sky], block["opacity_logit"][sky] = np.log(100), 5
    cloud = cloud_of(block).assign(is_environment=("splat", np.arange(2000) % 4 == 0))
    sf.write_cloud(cloud, tmp_path / "a.rad")
    nodes = read_rad(tmp_path / "a.rad")[1]
    parents, is_near = parents_of(nodes), np.abs(nodes["center"]).max(axis=1) < 6
    assert np.count_nonzero(~is_near & (nodes["child_count"] == 0)) == 500
    # What a view with a coarse threshold leaves closed must not hold any of the floor from afar.
    rows, _ = drawn_from(nodes, (0, 0, 3), 10**6, least=0.14)
    hidden = np.isin(np.arange(len(parents)), rows[~is_near[rows]])
    for node in range(1, len(parents)):
        hidden[node] |= hidden[parents[node]]
    assert not (hidden & is_near).any()


@pytest.mark.slow
def test_one_splat_more_than_a_chunk(tmp_path):
    block = floor(CHUNK + 1)
    sf.write_cloud(cloud_of(block), tmp_path / "a.rad")
    found, given = leaves_of(tmp_path / "a.rad")["center"], np.float32(block["position"])
    assert np.array_equal(np.unique(found, axis=0), np.unique(given, axis=0))


@pytest.fixture(scope="module")
def strip(tmp_path_factory):
    """A road of 100 by 1, long enough for three tiers."""
    block, folder = floor(400_000), tmp_path_factory.mktemp("strip")
    block["position"] *= (10, 0.1, 0)
    source = save_ply(block_of(cloud_of(block)), folder / "a.ply")
    sf.write_cloud(sf.open_cloud(source), folder / "a.rad")
    return folder / "a.rad"


@pytest.mark.slow
def test_a_close_view_fetches_the_chunks_of_its_place(strip):
    header, nodes = read_rad(strip)
    assert len(leaves_of(strip)["center"]) == 400_000
    assert drawn_from(nodes, (0, 0, 1000), 20_000)[1] == {0}
    rows, chunks = drawn_from(nodes, (45, 0, 0.5), 30_000)
    beneath = rows[np.abs(nodes["center"][rows, 0] - 45) < 0.5]
    assert not nodes["child_count"][beneath].any()
    assert len(chunks) <= 4 < len(header["chunks"]) / 2


@pytest.mark.slow
def test_each_level_is_a_whole_cut(strip):
    clouds = [sf.open_cloud(strip, level=level).compute() for level in range(3)]
    counts = [cloud.sizes["splat"] for cloud in clouds]
    assert counts[0] == 400_000 > counts[1] > counts[2] == coarsest(Location.of(strip)).count
    nodes = read_rad(strip)[1]
    parents, below = parents_of(nodes), 1 * (nodes["child_count"] == 0)
    for node in range(len(parents) - 1, 0, -1):
        below[parents[node]] += below[node]
    keys = np.ascontiguousarray(nodes["center"]).view("V12")[:, 0].tolist()
    leaves_below = dict(zip(keys, below.tolist(), strict=True))
    for cloud in clouds[1:]:
        drawn = np.ascontiguousarray(cloud.position).view("V12")[:, 0].tolist()
        assert sum(map(leaves_below.get, drawn)) == 400_000
    with pytest.raises(sf.SplatflowError, match="levels 0 to 2, and no 3"):
        sf.open_cloud(strip, level=3)


def test_the_same_bytes_with_little_memory_and_on_a_cluster(strip, scheduler, tmp_path):
    for resources in (sf.Resources(memory="300MB", workers=1), sf.Resources(scheduler=scheduler)):
        cloud = sf.open_cloud(strip.with_suffix(".ply"))
        sf.write_cloud(cloud, tmp_path / "a.rad", resources=resources, overwrite=True)
        assert (tmp_path / "a.rad").read_bytes() == strip.read_bytes()


@pytest.mark.parametrize(("count", "is_in_parts"), [(115_000, False), (125_000, True)])
def test_a_file_in_a_bucket_is_audited_and_read(s3, count, is_in_parts):
    """Both are planned as uploads in parts."""
    block = random_block(count, 15)
    written = sf.write_cloud(cloud_of(block), s3.url("a.rad"), statistics=True)
    assert (written.bytes > PART_BYTES) == is_in_parts
    assert {"a.rad", "stats.json"} < set(s3.names())
    found = sf.open_cloud(s3.url("a.rad")).position.values
    assert np.array_equal(np.sort(found, axis=0), np.sort(block["position"], axis=0))


def globe(count):
    """Return a ball of flat splats in patches of colour, which harmonics make glossy."""
    block = random_block(count, 15)
    block["position"] = normal = block["rotation"][:, 1:].copy()
    normal /= np.linalg.norm(normal, axis=1, keepdims=True)
    x, y, z = normal.T
    block["rotation"] = np.column_stack([1 + z, -y, x, 0 * z])
    block["log_scale"] = block["log_scale"] / 10 + np.float32(
        np.log([3.5, 2.5, 0.5]) - np.log(count) / 2
    )
    block["sh_dc"] = np.sign(np.sin(7 * normal))
    block["sh_rest"] = block["sh_rest"][:1] / 2 + 0 * block["sh_rest"]
    return block


def test_spark_draws_it_as_the_ply_and_on_a_budget_as_well_as_its_own_tree(engine, tmp_path):
    source, view = save_ply(globe(48_000), tmp_path / "a.ply"), ((2, -1, 2.5), (0, 0, 0))
    sf.write_cloud(sf.open_cloud(source), tmp_path / "a.rad")
    sf.write_cloud(sf.open_cloud(source), tmp_path / "split #1.rad", split=True)
    expected, _ = engine.draw_spark(source, *view)
    whole, cost = engine.draw_spark(tmp_path / "a.rad", *view)
    assert engine.covered(expected) > 0.3
    assert engine.psnr(whole, expected) > 50
    assert cost["requests"] == 3
    ours, cost = engine.draw_spark(tmp_path / "split #1.rad", *view, "--budget", 2000)
    theirs, _ = engine.draw_spark(source, *view, "--budget", 2000, "--quality")
    assert 1900 < cost["splats"] <= 2000
    assert cost["requests"] == 2
    assert engine.psnr(ours, expected) >= engine.psnr(theirs, expected)


@pytest.mark.slow
def test_refitting_moves_only_merged_nodes_and_improves_a_cut(tmp_path):
    cloud, scores = cloud_of(globe(6000)), []
    for refit in (False, True):
        sf.write_cloud(cloud, path := tmp_path / f"{refit}.rad", refit=refit)
        nodes, data = read_rad(path)[1], path.read_bytes()
        rows, _ = drawn_from(nodes, (0, 0, 100), 750)
        every = sf.open_cloud(_without_tree(data, tmp_path)).isel(splat=np.sort(rows))
        scores.append(sf.compare(cloud, every, size=128).psnr)
    plain, refitted = (leaves_of(tmp_path / f"{refit}.rad") for refit in (False, True))
    assert all(np.array_equal(plain[name], refitted[name]) for name in plain)
    assert scores[1] > scores[0] + 0.5


def _without_tree(data, folder):
    """Return a file in which every node passes for a splat, of an opacity up to 1."""
    (folder / "nodes.rad").write_bytes(data.replace(b'"lodTree":true', b'"lodTree":null', 1))
    return folder / "nodes.rad"
