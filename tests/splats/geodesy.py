"""A site in UTM, and where pyproj says that its splats belong."""

import numpy as np
import pyproj

from tests.splats.reference import random_cloud, rotation_matrices

# At the eastern edge of zone 32, in Norway, where grid north is 2.6 degrees off.
UTM, ORIGIN = "EPSG:32632", np.array([665_000.0, 6_700_000.0, 300.0])


def site(count=2000, coeffs=0, *, reach=2500, origin=ORIGIN, crs=UTM):
    cloud = random_cloud(count, coeffs)
    cloud["position"] *= np.float32([reach / 10, reach / 10, 5])
    return cloud.assign_coords(origin=("axis", np.array(origin, float))).assign_attrs(crs=crs)


def exactly(points, source, target):
    transformer = pyproj.Transformer.from_crs(source, target, always_xy=True)
    return np.transpose(transformer.transform(*np.transpose(points)))


def derivatives(points, source, target):
    steps = [
        exactly(points + d, source, target) - exactly(points - d, source, target) for d in np.eye(3)
    ]
    return np.stack(steps, axis=2) / 2


def turns_of(matrices):
    left, _, right = np.linalg.svd(matrices)
    return left @ right


def degrees_between(quaternions, matrices):
    difference = np.linalg.norm(rotation_matrices(quaternions) - matrices, axis=(1, 2))
    return np.degrees(2 * np.arcsin(difference / 8**0.5))
