"""Splats for the tests of SOG, SPZ and .splat, and ways to compare and to damage them."""

import io

import numpy as np
from PIL import Image
from plyfile import PlyData, PlyElement
from scipy.spatial.transform import Rotation

COLUMNS = {
    "position": ["x", "y", "z"],
    "log_scale": ["scale_0", "scale_1", "scale_2"],
    "rotation": ["rot_0", "rot_1", "rot_2", "rot_3"],
    "sh_dc": ["f_dc_0", "f_dc_1", "f_dc_2"],
}


def random_block(count, coeffs=0, seed=0):
    """Return splats that every one of the formats can hold."""
    rng = np.random.default_rng(seed)
    block = {
        "position": rng.uniform(-3, 5, (count, 3)),
        "log_scale": rng.uniform(-7, -2, (count, 3)),
        "rotation": rng.normal(0, 2, (count, 4)),
        "sh_dc": rng.uniform(-1.7, 1.7, (count, 3)),
        "opacity_logit": rng.normal(0, 3, count),
    }
    if coeffs:
        block["sh_rest"] = rng.uniform(-0.4, 0.4, (count, 3, coeffs))
    return {name: values.astype(np.float32) for name, values in block.items()}


def save_ply(block, path, comments=()):
    columns = {"opacity": block["opacity_logit"]}
    for name, keys in COLUMNS.items():
        columns.update(zip(keys, block[name].T, strict=True))
    if "sh_rest" in block:
        rest = block["sh_rest"].reshape(len(block["sh_rest"]), -1)
        columns.update({f"f_rest_{index}": values for index, values in enumerate(rest.T)})
    rows = np.rec.fromarrays(list(columns.values()), names=list(columns))
    PlyData([PlyElement.describe(rows, "vertex")], comments=list(comments)).write(path)
    return path


def load_ply(path):
    rows = PlyData.read(path)["vertex"].data
    block = {name: np.stack([rows[key] for key in keys], 1) for name, keys in COLUMNS.items()}
    block["opacity_logit"] = np.array(rows["opacity"])
    if rest := sum(name.startswith("f_rest_") for name in rows.dtype.names):
        columns = [rows[f"f_rest_{index}"] for index in range(rest)]
        block["sh_rest"] = np.stack(columns, 1).reshape(len(rows), 3, -1)
    return block


def with_axes_of(found, expected):
    """Return the same ellipsoids, each in the one of its 24 forms that is nearest the expected."""
    ours, theirs = (
        Rotation.from_quat(np.asarray(at["rotation"], float)[:, [1, 2, 3, 0]])
        for at in (found, expected)
    )
    cube = Rotation.create_group("O")
    turns = cube[abs((ours.inv() * theirs).as_quat() @ cube.as_quat().T).argmax(axis=1)]
    is_same = turns.magnitude()[:, None] < 0.1
    rotation = np.where(is_same, found["rotation"], (ours * turns).as_quat()[:, [3, 0, 1, 2]])
    log_scale = np.take_along_axis(found["log_scale"], abs(turns.as_matrix()).argmax(axis=1), 1)
    return {**found, "rotation": rotation, "log_scale": log_scale}


def errors(found, expected):
    """Return the largest difference in each variable, in terms that a viewer would notice."""
    assert found.keys() == expected.keys()
    worst = {}
    if "rotation" in found and not np.array_equal(found["rotation"], expected["rotation"]):
        found = with_axes_of(found, expected)
    for name in expected:
        a, b = (np.asarray(block[name], np.float64) for block in (found, expected))
        assert a.shape == b.shape
        if name == "opacity_logit":
            a, b = (1 + np.tanh(a / 2)) / 2, (1 + np.tanh(b / 2)) / 2
        elif name == "rotation":
            a, b = (q / np.linalg.norm(q, axis=1, keepdims=True) for q in (a, b))
            a *= np.sign((a * b).sum(axis=1, keepdims=True))
        worst[name] = float(np.abs(a[a != b] - b[a != b]).max(initial=0))
    return worst


def assert_within(found, expected, limits):
    """`limits` is one number, or one for each variable."""
    for name, error in errors(found, expected).items():
        assert error <= (limits[name] if isinstance(limits, dict) else limits), (name, error)


def in_order_of(block, reference):
    """Return `block` with each row where the splat nearest to it is in `reference`."""
    gaps = np.linalg.norm(reference["position"][:, None] - block["position"], axis=2)
    order = gaps.argmin(axis=1)
    assert sorted(order) == list(range(len(block["position"])))
    return {name: values[order] for name, values in block.items()}


def read_by_libwebp(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGBA"))


def damaged_copies(data, count, seed=0):
    """Yield `data` cut off, or with bytes changed, most often near its two ends."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        copy = bytearray(data)
        for _ in range(rng.integers(1, 4)):
            depth = int(len(copy) ** rng.random()) - 1
            copy[depth if rng.random() < 0.6 else -1 - depth] = rng.choice(
                [0, 255, rng.integers(256)]
            )
        yield bytes(copy[: rng.integers(len(copy))] if rng.random() < 0.2 else copy)
