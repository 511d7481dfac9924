"""Clouds whose right decimation follows from their geometry, and independent arithmetic on them."""

import numpy as np
import xarray as xr

from splatflow.splats.cloud import DIMS


def cloud_of(block):
    return xr.Dataset({name: (DIMS[name], np.float32(values)) for name, values in block.items()})


def block_of(cloud):
    cloud = cloud.compute(scheduler="synchronous")
    return {name: cloud[name].values for name in DIMS if name in cloud}


def floor(count, seed=0):
    """Return half-clear discs that cover a square of side 10, red for x < 0 and blue beyond."""
    rng = np.random.default_rng(seed)
    position = rng.uniform(-5, 5, (count, 3)) * [1, 1, 0]
    return {
        "position": position,
        "log_scale": np.log(np.tile([8, 8, 0.4], (count, 1)) / np.sqrt(count)),
        "rotation": np.tile([1.0, 0, 0, 0], (count, 1)),
        "sh_dc": np.where(position[:, :1] < 0, [1.5, -1.5, -1.5], [-1.5, -1.5, 1.5]),
        "opacity_logit": np.full(count, -1.5),
    }


def opacity(block):
    return (1 + np.tanh(np.float64(block["opacity_logit"]) / 2)) / 2


def covariances(block):
    quaternion = np.float64(block["rotation"])
    quaternion /= np.linalg.norm(quaternion, axis=1, keepdims=True)
    w, vector = quaternion[:, None, :1], quaternion[:, None, 1:]
    axes = np.eye(3) + 2 * np.cross(vector, np.cross(vector, np.eye(3)) + w * np.eye(3))
    axes *= np.exp(np.float64(block["log_scale"]))[:, :, None]
    return axes.transpose(0, 2, 1) @ axes


def ink_seen_from_above(block, points):
    """Return the summed opacity over each of these points of the xy plane."""
    inverse = np.linalg.inv(covariances(block)[:, :2, :2])
    offsets = points[:, None] - block["position"][:, :2]
    return np.exp(-np.einsum("psi,sij,psj->ps", offsets, inverse, offsets) / 2) @ opacity(block)


def files_under(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
