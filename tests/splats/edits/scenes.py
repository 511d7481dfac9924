"""Clouds for the tests of edits."""

import numpy as np

from tests.splats.reference import random_cloud

UTM = np.array([609_424.34, 5_678_598.16, 264.02])


def cloud_at(position, size=0.01, seed=0):
    """Return round splats at these places, `size` being one for all or one each."""
    cloud = random_cloud(len(position), seed=seed)
    cloud.position.values[:] = position
    cloud.log_scale.values[:] = np.log(size).reshape(-1, 1)
    return cloud


def ball(count, seed=0):
    """Return points on the surface of the unit sphere."""
    points = np.random.default_rng(seed).normal(size=(count, 3))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def ground(count, seed=0):
    """Return points on 1,000 by 1,000 of nearly level ground."""
    return np.random.default_rng(seed).uniform(-1, 1, (count, 3)) * [500, 500, 0.1]


def georeferenced(cloud):
    return cloud.assign_coords(origin=("axis", UTM)).assign_attrs(crs="EPSG:32651")


def with_floaters(cloud, seed=0):
    """Add 1% more splats, like the cloud's own, uniform in a box three times its size."""
    random, count = np.random.default_rng(seed), cloud.sizes["splat"]
    low, high = cloud.position.values.min(axis=0), cloud.position.values.max(axis=0)
    more = cloud.isel(splat=np.r_[:count, random.integers(count, size=count // 100)])
    spread = random.uniform(-1.5, 1.5, (count // 100, 3))
    more.position.values[count:] = (low + high) / 2 + spread * (high - low)
    return more


def sigmoid(logit):
    return 1 / (1 + np.exp(-logit))
