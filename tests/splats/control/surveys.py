"""A site in true metres, a trainer's frame for it, and where pyproj puts its points on a map."""

import numpy as np
import pyproj

from tests.splats.reference import random_cloud, rotation_matrices

TURN, SCALE, SHIFT = rotation_matrices([[0.3, -0.5, 0.7, 0.4]])[0], 310.0, np.array([1.5, -2, 0.5])
MUNICH, UTM = (11.57, 48.14), "EPSG:32632"
HILLS = np.array(
    [[-1, -1, 0], [1, -0.9, 0.02], [0.9, 1, -0.03], [-1, 0.8, 0.05], [0.1, 0, 0.2], [0.5, -0.4, 0]]
)
HEADER = "name", "x", "y", "z", "easting", "northing", "height"


def in_scan(local):
    return np.asarray(local) @ TURN / SCALE + SHIFT


def on_map(local, crs=UTM, place=MUNICH):
    """Take metres east, north and up of a place, by way of the Earth's centre."""
    system = pyproj.CRS(crs)
    flat, ellipsoid = (system.sub_crs_list or [system])[0], system.ellipsoid
    shape = f"+a={ellipsoid.semi_major_metre} +b={ellipsoid.semi_minor_metre}"
    to_centre = pyproj.Transformer.from_pipeline(f"+proj=cart {shape}")
    lon, lat = np.radians(place)
    up = np.array([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
    east = np.array([-np.sin(lon), np.cos(lon), 0])
    centred = to_centre.transform(*place, 500) + local @ np.array([east, np.cross(up, east), up])
    if system.is_geocentric:
        return centred
    lon, lat, height = to_centre.transform(*centred.T, direction="INVERSE")
    if system.is_geographic:
        return np.column_stack([lon, lat, height])
    x, y = pyproj.Proj(flat)(lon, lat)
    return np.column_stack([x, y, height / system.axis_info[-1].unit_conversion_factor])


def scan_of(local, coeffs=0):
    cloud = random_cloud(len(local), coeffs)
    return cloud.assign(position=(("splat", "axis"), in_scan(local).astype(np.float32)))


def save(path, scanned, surveyed, header=HEADER):
    rows = np.column_stack([scanned, surveyed]).tolist()
    lines = [header, *([f"P{number}", *row] for number, row in enumerate(rows))]
    path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return path


def world(cloud):
    return cloud.position.values.astype(float) + cloud.coords.get("origin", np.zeros(3)).data
