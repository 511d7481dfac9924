"""Turntables, tracks and panoramas show what single pictures and the geometry say."""

import json
import subprocess
import zipfile

import numpy as np
import pytest
from PIL import Image, ImageSequence

import splatflow as sf
from splatflow.splats.render import drawing
from splatflow.splats.sources.cameras import read_track
from splatflow.storage.location import Location
from tests.splats.edits.scenes import UTM, ball, georeferenced
from tests.splats.reference import save_ply
from tests.splats.render.scenes import globe, lawn, painted
from tests.splats.scene import places
from tests.support.outside import node_modules, node_tool

POSES = [([3, 1, 0], 50), ([0, 2, 4], 70), ([-3, 0, 1], 40), ([0, -1, -5], 60)]
EDITOR = {
    "timeline": {"frames": 40, "frameRate": 24, "smoothness": 0.7},
    "poseSets": [
        {
            "poses": [
                {"frame": frame, "position": eye, "target": [0, 0.1 * frame, 0], "fov": fov}
                for frame, (eye, fov) in zip((3, 30, 11, 50), POSES, strict=True)
            ]
        }
    ],
}


def viewer_settings(**more):
    values = {"position": np.ravel([eye for eye, _ in POSES]).tolist(), "target": [0, 0.2, 0] * 4}
    keys = {"times": [0, 5, 12, 20], "values": values | {"fov": [fov for _, fov in POSES]}}
    return {"animTracks": [{"duration": 2, "frameRate": 10, "keyframes": keys, **more}]}


def saved(document, path):
    path.write_text(json.dumps(document))
    return path


def decoded(path):
    if path.suffix == ".webp":
        frames = ImageSequence.Iterator(Image.open(path))
        return np.array([np.array(frame.convert("RGB")) for frame in frames], int)
    with pytest.importorskip("av").open(str(path)) as video:
        # FFmpeg's quick way from 4:2:0 to RGB comes out two levels too dark.
        frames = (frame.reformat(format="yuv444p") for frame in video.decode())
        return np.array([frame.to_ndarray(format="rgb24") for frame in frames], int)


@pytest.mark.parametrize("fov", [None, 40])
def test_a_turntable_holds_a_long_thing_still_and_whole(fov):
    rod = painted(np.linspace((-3, 0, 0), (5, 0, 0), 400), (1, 0, 0), 0.08)
    post = painted(np.linspace((1, 0, 0), (1, 0, 2), 200), (0, 1, 0), 0.08)
    frames = sf.render(sf.merge_clouds([rod, post]), turntable=6, size=96, up="z", fov=fov)
    shown, green = frames.alpha.values > 0.5, frames.colour.values[..., 1] > 0.8
    assert not shown[:, [0, -1]].any()
    assert not shown[:, :, [0, -1]].any()
    assert shown.any(axis=1).sum(axis=1).max() > 55
    tips = np.array([np.argwhere(frame)[0] for frame in green])
    assert np.ptp(tips, axis=0).max() <= 1


def test_a_turntables_frames_are_the_pictures_from_those_eyes():
    cloud, view = georeferenced(globe()), {"size": 48, "target": UTM}
    frames = sf.render(cloud, turntable=4, eye=UTM + np.array([0, -4, 1]), **view)
    for frame, eye in zip(frames.colour, [(0, -4), (4, 0), (0, 4), (-4, 0)], strict=True):
        alone = sf.render(cloud, eye=UTM + np.array([*eye, 1]), **view)
        np.testing.assert_allclose(frame, alone.colour, atol=0.01)


@pytest.mark.slow
def test_in_a_room_it_turns_on_a_spot_clear_of_the_walls():
    frames = sf.render(places.flat(), turntable=8, size=32, up="z")
    assert frames.alpha.mean(("y", "x")).min() > 0.9
    assert frames.depth.median(("y", "x")).min() > 0.9
    assert sf.render(places.flat(), panorama=True, size=64, up="z").alpha.mean() > 0.9
    assert sf.render(places.flat(), turntable=2, size=32, up="z", elevation=40).alpha.mean() < 0.8


@pytest.mark.slow
def test_a_panorama_has_each_direction_in_its_place_and_no_seam(monkeypatch):
    points = ball(6000)
    around = painted(3 * points, 0.5 + 0.45 * points, 0.11, 2)
    picture = sf.render(around, panorama=True, size=128, eye=(0, 0, 0), target=(0, 1, 0.4), up="z")
    east, north = np.meshgrid(np.linspace(-1, 1, 257)[1::2], np.linspace(0.5, -0.5, 129)[1::2])
    east, north = np.pi * east, np.pi * north
    rays = np.dstack([np.sin(east) * np.cos(north), np.cos(east) * np.cos(north), np.sin(north)])
    assert abs(picture.colour.values - (0.5 + 0.45 * rays)).mean() < 0.01
    np.testing.assert_allclose(picture.depth.median(), 3, atol=0.02)

    # Large splats in layers, which two faces of a cube draw differently.
    random = np.random.default_rng(0)
    blobs = painted(ball(300) * random.uniform(2, 3, (300, 1)), random.random((300, 3)), 0.4, 0)
    view = {"panorama": True, "size": 512, "eye": (0, 0, 0), "up": "z"}
    ahead, aside = (sf.render(blobs, target=(x, 1, 0), **view).colour for x in (0, 1))
    # Half a face further on, the seams lie elsewhere.
    assert abs(ahead - aside.roll(x=64)).max() < 0.02
    monkeypatch.setattr(drawing, "_MOST_TILES", 6)
    assert ahead.equals(sf.render(blobs, target=(0, 1, 0), **view).colour)


def test_a_track_takes_every_camera_in_the_order_of_their_numbers(tmp_path):
    lens = {"width": 60, "height": 40, "fx": 50, "fy": 50, "rotation": np.eye(3).tolist()}
    photos = [{"img_name": f"f{n}", "position": [0.3 * n - 3, 0, -4], **lens} for n in (10, 9, 11)]
    track = saved(photos, tmp_path / "cameras.json")
    frames = sf.render(globe(), track=track, size=60).colour
    for frame, photo in zip(frames, (photos[1], photos[0], photos[2]), strict=True):
        alone = sf.render(globe(), cameras=saved([photo], tmp_path / "one.json"), size=60)
        np.testing.assert_allclose(frame, alone.colour, atol=1e-3)
    smooth = sf.render(globe(), track=track, frames=5, size=60)
    np.testing.assert_allclose(smooth.colour[::2], frames, atol=1e-3)
    middles = (smooth.alpha * smooth.x).sum(("y", "x")) / smooth.alpha.sum(("y", "x"))
    np.testing.assert_allclose(np.diff(middles), -2, atol=0.2)


def test_each_kind_of_track_has_its_own_coordinates(tmp_path):
    cloud, size = globe().assign_coords(origin=("axis", [100.0, 0, 0])), (32, 18)
    expected = sf.render(cloud, eye=(104, -1, 0), target=(100, 0, 0), fov=40, size=size, up="-y")
    forward, down = np.array([[-4, 1, 0], [1, 4, 0]]) / 17**0.5
    pose = np.c_[np.cross(down, forward), -down, -forward, (104, -1, 0)].ravel().tolist()
    nerfstudio = {"camera_path": [{"camera_to_world": [*pose, 0, 0, 0, 1], "fov": 40}]}
    for document in (
        [{"eye": [104, -1, 0], "target": [100, 0, 0], "fov": 40}],
        {"frames": [{"position": [-4, 1, 0], "target": [0, 0, 0], "fov": 40}]},
        nerfstudio | {"render_width": 1920, "render_height": 1080},
    ):
        found = sf.render(cloud, track=saved(document, tmp_path / "t.json"), size=32, up="-y")
        np.testing.assert_allclose(found.colour[0], expected.colour, atol=1e-3)


@pytest.mark.slow
def test_supersplats_animations_are_those_that_splat_transform_plays(tmp_path):
    documents = [
        EDITOR,
        {**EDITOR, "timeline": {"frames": 40, "loop": False}},
        viewer_settings(loopMode="repeat", smoothness=0.5),
        viewer_settings(loopMode="none"),
        viewer_settings(interpolation="step"),
    ]
    node_tool("splat-transform")
    library = node_modules() / "@playcanvas/splat-transform"
    script = f"""
        import {{ loadCameraTrack }} from "{(library / "dist/index.mjs").as_uri()}";
        console.log(JSON.stringify({json.dumps(documents)}.map(document => {{
            const track = loadCameraTrack(document, 60);
            return Array.from({{ length: track.frameCount }}, (_, at) => track.poseAt(at)).map(
                ({{ position: p, target: t, fov }}) => [-p.x, -p.y, p.z, -t.x, -t.y, t.z, fov]);
        }})));"""
    played = subprocess.check_output(["node", "--input-type=module", "-e", script])
    for document, poses in zip(documents, json.loads(played), strict=True):
        with zipfile.ZipFile(project := tmp_path / "scene.ssproj", "w") as archive:
            archive.writestr("document.json", json.dumps(document))
        track, _ = read_track(project)
        np.testing.assert_allclose(track.poses(track.frames)[:, np.r_[:6, 9]], poses, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.mp4", "a.webp"])
def test_a_video_holds_the_frames_and_the_same_bytes_on_any_resources(name, scheduler, tmp_path):
    cloud, options = lawn(30), {"turntable": 45, "size": (96, 64), "up": "z"}
    one = sf.Resources(workers=1, memory="160MB")
    sf.write_cloud(cloud, first := tmp_path / name, fps=12.5, resources=one, **options)
    error = decoded(first) - 255 * sf.render(cloud, **options).colour.values
    assert abs(error).mean(axis=(1, 2, 3)).max() < 3
    assert abs(error.mean(axis=(0, 1, 2))).max() < 1.5
    if name == "a.mp4":
        with pytest.importorskip("av").open(str(first)) as video:
            assert [frame.time for frame in video.decode()] == pytest.approx(np.arange(45) / 12.5)
        assert first.read_bytes().index(b"moov") < first.read_bytes().index(b"mdat")
    else:
        (image := Image.open(first)).load()
        assert (image.info["duration"], image.info["loop"]) == (80, 0)
    blocks, cluster = cloud.chunk(splat=211), sf.Resources(scheduler=scheduler)
    sf.write_cloud(blocks, second := tmp_path / f"b{name}", fps=12.5, resources=cluster, **options)
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.slow
def test_frames_on_object_storage_are_those_on_a_disk(s3, tmp_path):
    remote = sf.Resources(scratch=s3.url("temp"))
    for name, last in (("a.mp4", "a.mp4"), ("a.webp", "a.webp"), ("a.png", "a.0001.png")):
        sf.write_cloud(lawn(9), tmp_path / name, turntable=2, size=32)
        sf.write_cloud(lawn(9), s3.url(name), turntable=2, size=32, resources=remote)
        assert Location.of(s3.url(last)).read() == (tmp_path / last).read_bytes()


def test_frames_read_the_cloud_no_more_often_than_one_picture_does(tmp_path):
    reads = []

    def counted(colours):
        reads.append(len(colours))
        return colours

    cloud = globe().chunk(splat=1000)
    cloud["sh_dc"].data = cloud.sh_dc.data.map_blocks(counted, meta=np.empty((0, 3), "f4"))
    sf.write_cloud(cloud, tmp_path / "a.webp", turntable=9, size=16)
    assert sum(reads) == 3000


@pytest.mark.slow
def test_numbered_pictures_by_command_and_pipeline_file(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_ply(globe(), "scan.ply")
    command = "preview", "scan.ply", "out/f.jpg", "--size", 33, "--turntable"
    assert "Staging" in cli(*command, 3, "--dry-run").out
    assert "f.0000.jpg to f.0002.jpg" in cli(*command, 3).err
    assert "already exists" in cli(*command, 2).err
    assert cli(*command, 2, "--overwrite").status == 0
    assert sorted(at.name for at in tmp_path.glob("out/f*")) == ["f.0000.jpg", "f.0001.jpg"]
    saved(viewer_settings(), tmp_path / "settings.json")
    (tmp_path / "job.toml").write_text(
        """
        open_cloud.scan = { paths = "scan.ply" }
        render.a = { cloud = "scan", destination = "a.mp4", track = "settings.json", size = 33 }
        render.b = { cloud = "scan", destination = "b.png", turntable = 2, size = 16 }
        [render.c]
        cloud = "scan"
        destination = "c.jpg"
        panorama = true
        eye = [0, 0, 0]
        size = 64
        """
    )
    done = cli("run", "job.toml")
    assert done.status == 0, done.err
    assert decoded(tmp_path / "a.mp4").shape == (20, 20, 34, 3)
    assert Image.open("b.0001.png").format == "PNG"
    assert b"equirectangular" in Image.open("c.jpg").info["xmp"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"turntable": 0}, "turntable, in frames, must be"),
        ({"turntable": 3, "panorama": True}, "either turntable or panorama"),
        ({"panorama": True, "size": (64, 64)}, "twice as wide"),
        ({"panorama": True}, "no place to stand"),
        ({"fps": 10}, "fps is for"),
        ({"frames": 10}, "Give --track"),
        ({"track": {"animTracks": []}}, "has no camera animation"),
        ({"track": viewer_settings(duration=1e9)}, "20,000"),
        ({"track": [{"eye": [0, 0, 1], "target": [0, 0, 1]}]}, "Key 1 .* eye at its target"),
        ({"track": [{"eye": [0, 0, 1e999], "target": [0, 0, 1]}]}, "not finite"),
        ({"track": [{"eye": [0, 0], "target": [0, 0, 1]}]}, "is malformed"),
    ],
)
def test_refusals_leave_nothing(options, cause, tmp_path):
    if "track" in options:
        options = {"track": saved(options["track"], tmp_path / "track.json")}
    with pytest.raises(sf.SplatflowError, match=cause):
        sf.write_cloud(globe(300), tmp_path / "out.webp", **options)
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.slow
def test_a_few_splats_with_none_in_their_middle_and_a_switch_that_is_off(tmp_path):
    places = [(5, 0, 0), (0, 5, 0), (-5, 0, 0), (0, 0, 5), (0, -5, -5)]
    sf.write_cloud(painted(places, (1, 1, 1), 0.4), tmp_path / "a.png", panorama=False)
    with Image.open(tmp_path / "a.png") as picture:
        assert (max(picture.size), np.max(picture)) == (1024, 255)
