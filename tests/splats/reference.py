"""Clouds to test with, and plain readings of the formats that share no code with splatflow."""

import math

import numpy as np
import xarray as xr
from plyfile import PlyData, PlyElement

SH_C0 = 0.28209479177387814
DIMS = {
    "position": ("splat", "axis"),
    "log_scale": ("splat", "axis"),
    "rotation": ("splat", "quat"),
    "sh_dc": ("splat", "channel"),
    "sh_rest": ("splat", "channel", "coeff"),
    "opacity_logit": ("splat",),
}


def random_cloud(count, coeffs=0, seed=0):
    random = np.random.default_rng(seed)
    values = {
        "position": random.uniform(-10, 10, (count, 3)),
        "log_scale": random.normal(-3, 1, (count, 3)),
        "rotation": random.normal(size=(count, 4)),
        "sh_dc": random.normal(size=(count, 3)),
        "opacity_logit": random.normal(1, 3, count),
    }
    if coeffs:
        values["sh_rest"] = random.normal(0, 0.5, (count, 3, coeffs))
    return xr.Dataset({name: (DIMS[name], v.astype(np.float32)) for name, v in values.items()})


def properties(cloud):
    """Return the standard PLY's columns by name."""
    count = cloud.sizes["splat"]
    columns = dict(zip("xyz", cloud.position.values.T, strict=True))
    columns |= {name: np.zeros(count, np.float32) for name in ("nx", "ny", "nz")}
    for name, prefix in (("sh_dc", "f_dc"), ("sh_rest", "f_rest")):
        if name in cloud:
            flat = cloud[name].values.reshape(count, -1)
            columns |= {f"{prefix}_{i}": column for i, column in enumerate(flat.T)}
    columns["opacity"] = cloud.opacity_logit.values
    for name, prefix in (("log_scale", "scale"), ("rotation", "rot")):
        columns |= {f"{prefix}_{i}": column for i, column in enumerate(cloud[name].values.T)}
    return columns


def save_ply(cloud, path):
    columns = properties(cloud)
    rows = np.rec.fromarrays(list(columns.values()), dtype=[(name, "<f4") for name in columns])
    PlyData([PlyElement.describe(rows, "vertex")]).write(str(path))
    return path


def tables(path):
    """Return the elements of a PLY file that have properties, each as a 2D array."""
    return {
        element.name: np.stack([element[prop.name] for prop in element.properties], axis=1)
        for element in PlyData.read(str(path), mmap="r").elements
        if element.properties
    }


def fields(words, widths):
    shifts = 32 - np.cumsum(widths)
    return (words[:, None].astype(np.int64) >> shifts) & (2 ** np.array(widths) - 1)


def drawn_positions(packed):
    bounds = packed.chunks[np.arange(len(packed.vertices)) // 256].astype(np.float64)
    fractions = fields(packed.vertices[:, 0], (11, 10, 11)) / (2047, 1023, 2047)
    return bounds[:, :3] + fractions * (bounds[:, 3:6] - bounds[:, :3])


def numbered(cloud):
    """Return the cloud with each row's number in its harmonics, where encoding keeps it exact."""
    digits = np.arange(cloud.sizes["splat"])[:, None] >> np.array([0, 8, 16]) & 255
    harmonics = np.repeat(((digits + 0.5) / 32 - 4)[:, None], 3, axis=1)
    return cloud.assign(sh_rest=(DIMS["sh_rest"], harmonics.astype(np.float32)))


def source_rows(packed):
    return packed.sh[:, :3].astype(np.int64) @ (1, 2**8, 2**16)


def position_errors(cloud, packed):
    """Return each source row's error, from the tables of a `numbered` cloud."""
    errors = np.empty(len(packed.vertices))
    errors[source_rows(packed)] = np.linalg.norm(
        drawn_positions(packed) - cloud.position.values[source_rows(packed)], axis=1
    )
    return errors


def encode_chunk(cloud):
    """Encode up to 256 splats, one value at a time: return bounds, words and harmonics."""
    position = cloud.position.values.astype(np.float64)
    lost = ~np.isfinite(position).all(axis=1)
    position[lost] = np.nan
    colour = (0.5 + SH_C0 * cloud.sh_dc.values.astype(np.float64)).astype(np.float32)
    groups = (position, cloud.log_scale.values.clip(-20, 20), colour)
    bounds, words = [], []
    for values, widths in zip(groups, ((11, 10, 11), (11, 10, 11), (8, 8, 8)), strict=True):
        columns = values.T.tolist()
        finite = [[value for value in column if math.isfinite(value)] or [0] for column in columns]
        bounds += [*map(min, finite), *map(max, finite)]
        packed = [0] * len(values)
        for column, present, bits in zip(columns, finite, widths, strict=True):
            low, high = min(present), max(present)
            codes = [_code(_fraction(value, low, high), bits) for value in column]
            packed = [word << bits | code for word, code in zip(packed, codes, strict=True)]
        words.append(packed)
    alphas = [
        _alpha(logit) * (not gone)
        for logit, gone in zip(cloud.opacity_logit.values.tolist(), lost, strict=True)
    ]
    colours = [word << 8 | alpha for word, alpha in zip(words[2], alphas, strict=True)]
    rotations = [_rotation(quaternion) for quaternion in cloud.rotation.values.tolist()]
    harmonics = np.nan_to_num(
        cloud.sh_rest.values.reshape(len(lost), -1).astype(np.float64), posinf=9, neginf=-9
    )
    sh = (np.floor(harmonics * 32) + 128).clip(0, 255)
    return np.array(bounds, np.float32), np.array([words[0], rotations, words[1], colours]).T, sh


def _fraction(value, low, high):
    if not math.isfinite(value) or value <= low:
        return 0
    if value >= high:
        return 1
    return 0 if high - low < 1e-5 else (value - low) / (high - low)


def _code(fraction, bits):
    return min(max(math.floor(fraction * (2**bits - 1) + 0.5), 0), 2**bits - 1)


def _alpha(logit):
    if math.isnan(logit):
        return 0
    # The code changes at a logit of exactly 0, which `exp` cannot resolve.
    return 127 if -1e-9 < logit < 0 else _code(1 / (1 + math.exp(min(-logit, 700))), 8)


def _rotation(quaternion):
    length = math.sqrt(sum(part * part for part in quaternion))
    unit = [part / length for part in quaternion] if 1e-20 <= length < math.inf else [1, 0, 0, 0]
    largest = max(range(4), key=lambda index: abs(unit[index]))
    word = largest
    for index, part in enumerate(unit):
        if index != largest:
            word = word << 10 | _code(math.copysign(1, unit[largest]) * part * 0.5**0.5 + 0.5, 10)
    return word


def rotation_matrices(quaternions):
    """Turn each axis by q v q*, written with cross products."""
    unit = np.asarray(quaternions, float) / np.linalg.norm(quaternions, axis=1, keepdims=True)
    w, vector = unit[:, :1], unit[:, 1:]
    turned = [e + 2 * np.cross(vector, np.cross(vector, e) + w * e) for e in np.eye(3)]
    return np.stack(turned, axis=2)


def covariances(splats):
    axes = rotation_matrices(np.asarray(splats["rotation"]))
    axes = axes * np.exp(np.asarray(splats["log_scale"], float))[:, None]
    return axes @ axes.transpose(0, 2, 1)
