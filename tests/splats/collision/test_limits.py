"""What is refused and how that is mended, and that resources do not change the result."""

import re

import numpy as np
import pytest

import splatflow as sf
from splatflow.storage.location import Location
from tests.splats.collision import places
from tests.splats.collision.reading import read_voxels
from tests.splats.render.scenes import globe
from tests.splats.scene.places import flat

NAMES = "a.voxel.json", "a.collision.glb"


def flags_in(message):
    return re.search(r"Give (--.*?), ", message)[1].split()


@pytest.mark.parametrize("size", [0, -1, 0.001, 50, float("nan"), "fine"])
def test_a_bad_voxel_size(size, tmp_path):
    with pytest.raises(sf.SplatflowError, match="voxel_size must be"):
        sf.write_cloud(globe(9), tmp_path / "a.collision.glb", voxel_size=size)


@pytest.mark.parametrize("name", ["A.VOXEL.JSON", "a.voxel.json.voxel.json"])
def test_a_name_from_which_the_viewer_could_not_tell_the_binary(name, tmp_path):
    with pytest.raises(sf.SplatflowError, match="could not find the binary"):
        sf.write_cloud(globe(9), tmp_path / name)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_an_object_is_refused(name, tmp_path):
    with pytest.raises(sf.SplatflowError, match="seems to be an object"):
        sf.write_cloud(globe(), tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tilt", "scale", "fault"),
    [
        (4, 1, r"4\.0 degrees off level"),
        (0, 0.3, r"rooms are 0\.7"),
        (9, 100, "level.*rooms are 2"),
    ],
)
def test_the_flags_that_a_refusal_names_mend_the_scan(tilt, scale, fault, cli, tmp_path):
    source, output = tmp_path / "in.ply", tmp_path / "a.voxel.json"
    sf.write_cloud(sf.transform(flat(), rotate=(tilt, 0, 0), scale=scale), source)
    refused = cli("convert", source, output)
    assert refused.status
    assert re.search(fault, refused.err)
    mended = cli("convert", source, output, *flags_in(refused.err))
    assert 25 < int(re.search(r"Found (\d+) m2", mended.err)[1]) < 37


@pytest.mark.slow
def test_a_tilt_under_three_degrees_is_taken(tmp_path):
    assert sf.write_cloud(sf.transform(flat(), rotate=(2.5, 0, 0)), tmp_path / NAMES[0]).count


@pytest.mark.slow
def test_ground_that_is_too_small_to_stand_on(tmp_path):
    with pytest.raises(sf.SplatflowError, match=r"no square metre of floor.*--scale"):
        sf.write_cloud(sf.transform(places.hill(), scale=0.03), tmp_path / NAMES[0])


@pytest.mark.slow
@pytest.mark.parametrize("eye", [(30, 3, 1.5), (3, 3, -4), (1e30, 0, 0)])
def test_a_start_with_no_floor(eye, tmp_path):
    with pytest.raises(sf.SplatflowError, match=r"cannot stand at .* Most splats lie between"):
        sf.write_cloud(flat(), tmp_path / NAMES[0], eye=eye)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(("most", "cause"), [(10_000, "need over"), (30_000, "it has")])
def test_past_the_limit_of_nodes_a_size_that_fits_is_named(most, cause, tmp_path, monkeypatch):
    for module in ("formats.voxel_octree", "splats.collision.request"):
        monkeypatch.setattr(f"splatflow.{module}.MOST_NODES", most)
    with pytest.raises(sf.SplatflowError, match=f"{cause} .* nodes") as refusal:
        sf.write_cloud(places.hill(), path := tmp_path / NAMES[0])
    size = float(flags_in(str(refusal.value))[1])
    assert most / 8 < sf.write_cloud(places.hill(), path, voxel_size=size).count <= most


@pytest.mark.slow
def test_a_vast_site_is_refused_from_its_sample(tmp_path):
    with pytest.raises(sf.SplatflowError, match=r"limit is 16,777,216\. Give --voxel-size 0\."):
        sf.write_cloud(sf.transform(places.hill(), scale=100), tmp_path / NAMES[0])


@pytest.mark.slow
def test_what_is_filtered_invalid_or_environment_is_not_solid(tmp_path):
    room = places.house_points()
    posts = [places.block((x, 1.6, 0), (x + 0.1, 1.7, 2)) for x in np.arange(6) * 0.5 + 0.6]
    cloud = places.cloud_of(np.vstack([room, *posts])).assign_attrs(up="z")
    post = np.repeat(np.arange(-1, 6), [len(room), *map(len, posts)])
    cloud["keep"], cloud["is_environment"] = ("splat", post != 0), ("splat", post == 1)
    for number, name in enumerate(["log_scale", "rotation", "opacity_logit"], 2):
        cloud[name].values[post == number] = np.nan
    cloud.position.values[:3] = [[np.nan], [np.inf], [-1e38]]
    sf.write_cloud(cloud, path := tmp_path / NAMES[0])
    middles = places.in_viewer([each.mean(axis=0) for each in posts])
    assert read_voxels(path).at(middles).tolist() == [False] * 5 + [True]


@pytest.mark.slow
def test_the_bytes_are_the_same_on_any_resources(scheduler, tmp_path, monkeypatch):
    def files(cloud, folder, **resources):
        for name in NAMES:
            sf.write_cloud(cloud, folder / name, resources=sf.Resources(**resources))
        return {path.name: path.read_bytes() for path in folder.glob("a.*")}

    house = places.house()
    expected = files(house, tmp_path / "a", workers=1)
    assert len(expected) == 3
    assert files(house.chunk(splat=30_000), tmp_path / "b", scheduler=scheduler) == expected
    monkeypatch.setattr("splatflow.splats.collision.space._MOST_RECORDS", 5000)
    backwards = house.isel(splat=slice(None, None, -1)).chunk(splat=9973)
    assert files(backwards, tmp_path / "c", workers=3, memory="300MB") == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_output_and_scratch_on_object_storage(name, s3, tmp_path):
    sf.write_cloud(flat(), tmp_path / name, voxel_size=0.1)
    resources = sf.Resources(scratch=s3.url("temp"))
    sf.write_cloud(flat(), s3.url(f"out/{name}"), voxel_size=0.1, resources=resources)
    for file in tmp_path.glob("a.*"):
        assert Location.of(s3.url(f"out/{file.name}")).read() == file.read_bytes()
