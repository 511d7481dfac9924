"""Files of cameras, written here as their programs write them, from poses that SciPy makes."""

import json
import struct
import tracemalloc

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from splatflow import SplatflowError
from splatflow.splats.sources.cameras import camera_files, read_cameras
from tests.engine.cluster.test_http import Site

NAMES = ["b/Küche 2.jpg", "0007", "a.png"]
TO_CAMERA = Rotation.from_rotvec([[0.3, -1.1, 0.6], [2, 0.5, -1], [-0.4, 0.1, 2.9]])
EYES = np.array([[1, 2, 3], [-4, 0.5, 2], [691_000.125, 5_335_000.25, 9]])
LENSES = [(640, 480, 500.0, 500.0), (1920, 1080, 1400.5, 1410.25), (640, 480, 500.0, 500.0)]
CAMERAS = {
    7: ("SIMPLE_RADIAL", 2, [500, 320, 240, 0.1]),
    3: ("OPENCV", 4, [1400.5, 1410.25] + [0] * 6),
}
APPLIED = np.array([[1, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1.0]])


def save_colmap(folder, ending, points=(2, 0, 5)):
    cameras, images = ["# Camera list"], ["# Image list", "# Number of images: 3"]
    packed_cameras, packed_images = struct.pack("<Q", 2), struct.pack("<Q", 3)
    for (key, (model, number, values)), lens in zip(CAMERAS.items(), LENSES, strict=False):
        cameras.append(" ".join(map(str, [key, model, *lens[:2], *values])))
        packed_cameras += struct.pack(f"<iiQQ{len(values)}d", key, number, *lens[:2], *values)
    for at, (name, key, count) in enumerate(zip(NAMES, (7, 3, 7), points, strict=True)):
        pose = [*np.roll(TO_CAMERA[at].as_quat(), 1), *-TO_CAMERA[at].apply(EYES[at])]
        images += [" ".join(map(str, [at + 1, *pose, key, name])), "12.5 1e+02 -1 " * count]
        packed_images += struct.pack("<i7di", at + 1, *pose, key) + name.encode() + b"\0"
        packed_images += struct.pack("<Q", count) + struct.pack("<ddq", 12.5, 100, -1) * count
    folder.mkdir(parents=True, exist_ok=True)
    files = {"cameras": (cameras, packed_cameras), "images": (images, packed_images)}
    for name, (lines, packed) in {**files, "points3D": ([], bytes(8))}.items():
        text = "".join(f"{line}\n" for line in lines).encode()
        (folder / f"{name}{ending}").write_bytes(packed if ending == ".bin" else text)


def to_world(at):
    to_camera = np.eye(4)
    to_camera[:3] = np.column_stack([TO_CAMERA[at].as_matrix(), -TO_CAMERA[at].apply(EYES[at])])
    return np.linalg.inv(to_camera)


def nerfstudio(applied=APPLIED):
    poses = [applied @ to_world(at) * [1, -1, -1, 1] for at in range(3)]
    frames = [
        {"file_path": f"./images/{name}", "transform_matrix": pose.tolist()}
        for name, pose in zip(NAMES, poses, strict=True)
    ]
    frames[1] |= dict(zip(("w", "h", "fl_x", "fl_y"), LENSES[1], strict=True))
    shared = {"w": 640, "h": 480, "camera_angle_x": 2 * np.arctan(320 / 500), "frames": frames}
    return shared | {"applied_transform": applied[:3].tolist()}


def of_3dgs():
    return [
        {"id": at, "img_name": name, "position": EYES[at].tolist()}
        | {"rotation": to_world(at)[:3, :3].tolist()}
        | dict(zip(("width", "height", "fx", "fy"), LENSES[at], strict=True))
        for at, name in enumerate(NAMES)
    ]


def assert_right(photos, turn=None, eyes=EYES):
    assert [photo.name for photo in photos] == sorted(NAMES)
    for photo in photos:
        at = NAMES.index(photo.name)
        axes = (TO_CAMERA[at] * turn.inv() if turn else TO_CAMERA[at]).as_matrix()
        np.testing.assert_allclose(photo.axes, axes, atol=1e-12)
        np.testing.assert_allclose(photo.eye, eyes[at], 0, 1e-7)
        assert photo[3:] == pytest.approx(LENSES[at])


@pytest.mark.parametrize("ending", [".bin", ".txt"])
def test_a_colmap_model_by_its_project_its_folder_or_any_file(ending, tmp_path):
    save_colmap(model := tmp_path / "sparse" / "0", ending)
    for path in (tmp_path, model.parent, model, *model.iterdir()):
        assert_right(read_cameras(path))
        assert [file.name for file in camera_files(path)] == [f"cameras{ending}", f"images{ending}"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("gap", ["\r\n", "\r\n\r\n"])
def test_a_text_model_that_was_edited(encoding, gap, tmp_path):
    save_colmap(tmp_path, ".txt", points=(0, 0, 0))
    for file in tmp_path.iterdir():
        file.write_bytes(
            gap.join(filter(None, file.read_text("utf-8").split("\n"))).encode(encoding)
        )
    assert_right(read_cameras(tmp_path))


@pytest.mark.parametrize("ending", [".bin", ".txt"])
def test_2d_points_are_never_held(ending, tmp_path):
    save_colmap(tmp_path, ending, points=(300_000, 1, 300_000))
    tracemalloc.start()
    photos, (_, peak) = read_cameras(tmp_path), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_right(photos)
    assert peak < 1_000_000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["transforms.json", "cameras.json"])
def test_the_json_of_trainers(name, encoding, tmp_path):
    document = nerfstudio() if name == "transforms.json" else of_3dgs()
    (tmp_path / name).write_text(json.dumps(document, ensure_ascii=False), encoding)
    assert_right(read_cameras(tmp_path))
    assert_right(read_cameras((tmp_path / name).rename(tmp_path / "renamed")))


def test_the_transform_of_a_nerfstudio_run_gives_the_coordinates_of_its_splats(tmp_path):
    turn, shift = Rotation.from_rotvec([0.2, 0.1, -0.7]), np.array([0.5, -1, 2])
    run = {"transform": np.column_stack([turn.as_matrix(), shift]).tolist(), "scale": 0.25}
    (tmp_path / "transforms.json").write_text(json.dumps(nerfstudio()))
    (tmp_path / "dataparser_transforms.json").write_text(json.dumps(run))
    assert_right(read_cameras(tmp_path), turn, 0.25 * (turn.apply(EYES) + shift))
    assert len(camera_files(tmp_path)) == 2


def test_on_a_web_server(tmp_path):
    save_colmap(tmp_path / "scan" / "sparse" / "0", ".bin")
    (tmp_path / "cameras.json").write_text(json.dumps(of_3dgs()))
    with Site(tmp_path) as site:
        for path in ("scan", "scan/sparse/0/images.bin", "cameras.json"):
            assert_right(read_cameras(f"{site.url}/{path}"))


@pytest.mark.parametrize("name", ["cameras.bin", "images.bin"])
def test_a_binary_file_of_any_other_length_is_refused(name, tmp_path):
    save_colmap(tmp_path, ".bin")
    whole = (tmp_path / name).read_bytes()
    for data in (*(whole[:length] for length in range(0, len(whole), 7)), whole + b"\0"):
        (tmp_path / name).write_bytes(data)
        with pytest.raises(SplatflowError, match=f"{name} (is cut short|is empty|goes on after)"):
            read_cameras(tmp_path)


def with_frame(**changes):
    return json.dumps(nerfstudio() | {"frames": [nerfstudio()["frames"][0] | changes]})


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("cameras.txt", "7 FANCY 640 480 500", "unknown camera model 'FANCY' in line 1"),
        ("cameras.txt", "7 PINHOLE 640 480 500 500 1 1", "the camera 3, which the model lacks"),
        ("images.txt", "\n1 1 0 0 0 0 0 7 a.png", "as line 2, where IMAGE_ID"),
        ("images.txt", "1 0 0 0 0 0 0 0 7 a.png", "not finite"),
        ("images.txt", "# Number of images: 0", "holds no cameras"),
        ("images.txt", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("a.json", with_frame(transform_matrix=np.diag([1, 1, -1, 1]).tolist()), "no rotation"),
        ("a.json", with_frame(transform_matrix=to_world(0).T.tolist()), "in its last column"),
        ("a.json", with_frame(fl_x=0), "which no camera has"),
        ("a.json", json.dumps(nerfstudio() | {"w": None}), "the size of"),
        ("a.json", '[{"id": 0}]', "'rotation' is missing"),
        ("a.json", '{"asset": {}}', "lists no frames"),
        ("a.json", '[{"id": 0', "not valid JSON"),
        ("scan.ply", "ply\n", "is not JSON.*Give a COLMAP model"),
    ],
    ids=lambda value: value[:20],
)
def test_a_faulty_file_is_named_with_its_fault(name, text, cause, tmp_path):
    save_colmap(tmp_path, ".txt")
    (tmp_path / name).write_text(text)
    with pytest.raises(SplatflowError, match=cause):
        read_cameras(tmp_path / name)


def test_missing_files(tmp_path):
    (tmp_path / "images.bin").write_bytes(bytes(8))
    causes = {"": "has no cameras in it", "images.bin": "needs both", "gone": "does not exist"}
    for name, cause in causes.items():
        with pytest.raises(SplatflowError, match=cause):
            read_cameras(tmp_path / name)
