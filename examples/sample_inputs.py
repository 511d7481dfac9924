"""Write the small inputs of the manual's walk-throughs.

Usage: python examples/sample_inputs.py scan|blocks|flights|tileset

scan     raw.ply: a tilted room, with the haze, floaters and clumps that training leaves
blocks   blocks/*.ply: a farm in four overlapping blocks in UTM zone 32, and parcel.geojson
flights  may.ply and june.ply: a gravel yard in two trainers' frames, gcp.csv and yard.geojson
tileset  slow/tileset.json: terrain whose geometric errors are eight times too large
"""

import json
import sys
from pathlib import Path

import numpy as np
import xarray as xr

import splatflow as sf

random = np.random.default_rng(0)


def splats(position, colour, size, opacity=0.95):
    count = len(position)
    colour = np.broadcast_to(colour, (count, 3)) * random.normal(1, 0.03, (count, 1))
    return xr.Dataset(
        {
            "position": (("splat", "axis"), position),
            "log_scale": (("splat", "axis"), random.normal(np.log(size), 0.05, (count, 3))),
            "rotation": (("splat", "quat"), np.tile([1.0, 0, 0, 0], (count, 1))),
            "sh_dc": (("splat", "channel"), (colour - 0.5) / 0.2821),
            "opacity_logit": ("splat", np.full(count, np.log(opacity / (1 - opacity)))),
        }
    )


def farm():
    """Fields 80 m across, a road and a tower, with z up."""
    x, y = np.mgrid[-40:40:0.5, -40:40:0.5].reshape(2, -1) + random.uniform(0, 0.2, (2, 160**2))
    crops = np.array([[0.35, 0.55, 0.2], [0.8, 0.7, 0.3], [0.5, 0.37, 0.25]])
    colour = crops[(x // 20 + y // 16).astype(int) % 3]
    colour[abs(y + 10 - 6 * np.sin(x / 14)) < 2] = 0.6
    ground = splats(np.c_[x, y, 1.5 * np.sin(x / 15) * np.cos(y / 18)], colour, 0.3)

    z, angle = np.mgrid[0:22:0.25, 0 : 2 * np.pi : 60j].reshape(2, -1)
    radius = np.where(z < 16, 2.5, (22 - z) * 0.55)
    wall = np.c_[8 + radius * np.cos(angle), 8 + radius * np.sin(angle), z]
    paint = np.where(z[:, None] < 16, [0.9, 0.87, 0.8], [0.75, 0.2, 0.15])
    return sf.merge_clouds(
        [ground, splats(wall, paint * (0.85 + 0.15 * np.cos(angle))[:, None], 0.2)]
    )


def box(low, high, colour):
    """Splats 5 cm apart on the faces of a box, each face in another shade."""
    faces = []
    for axis, shade in enumerate((0.88, 0.76, 1)):
        steps = [
            np.linspace(a, b, round((b - a) / 0.05) + 1) for a, b in zip(low, high, strict=True)
        ]
        steps[axis] = steps[axis][[0, -1]]
        points = np.stack(np.meshgrid(*steps), axis=-1).reshape(-1, 3)
        points += random.normal(0, 0.003, points.shape)
        faces.append(splats(points, shade * np.array(colour), 0.03))
    return sf.merge_clouds(faces)


def room():
    """A living room of 6 by 4.5 m, with z up."""
    shell = box((0, 0, 0), (6, 4.5, 2.6), (0.95, 0.92, 0.86)).compute()
    _, y, z = shell.position.values.T
    shell.sh_dc.values[z < 0.02] = np.outer(1 + 0.15 * (y[z < 0.02] // 0.25 % 2), [0.5, -0.1, -0.7])
    furniture = [
        box((0.5, 3.5, 0), (2.9, 4.4, 0.45), (0.2, 0.4, 0.65)),
        box((0.5, 4.2, 0.45), (2.9, 4.4, 0.9), (0.2, 0.4, 0.65)),
        box((1.1, 2.2, 0), (2.3, 2.9, 0.4), (0.85, 0.7, 0.4)),
        box((3.6, 1.2, 0), (5, 2.2, 0.75), (0.7, 0.25, 0.2)),
        box((0.05, 0.4, 0), (0.5, 2, 0.9), (0.3, 0.5, 0.35)),
        box((1.2, 4.4, 1.3), (2.2, 4.45, 1.9), (0.9, 0.55, 0.15)),
    ]
    return sf.merge_clouds([shell, *furniture])


def scan():
    low, high = (0.5, 0.5, 1.2), (5.5, 4, 2.1)
    haze = splats(random.uniform(low, high, (600, 3)), 0.8, 0.1, opacity=0.03)
    floaters = splats(random.uniform((-3, -3, 4), (9, 8, 6), (60, 3)), 0.9, 0.03)
    clump = splats(random.normal((2.2, 2.9, 1.6), 0.06, (300, 3)), 0.25, 0.02)
    as_trained = sf.transform(sf.merge_clouds([room(), haze, floaters, clump]), rotate=(102, 25, 6))
    sf.write_cloud(as_trained, "raw.ply")


def blocks():
    site = farm().assign_coords(origin=("axis", [691_000.0, 5_335_000.0, 515.0])).compute()
    x, y, _ = site.position.values.T
    for name, east, north in [("ne", 1, 1), ("nw", -1, 1), ("se", 1, -1), ("sw", -1, -1)]:
        block = sf.keep_where(site, (east * x > -10) & (north * y > -10))
        sf.write_cloud(block, f"blocks/{name}.ply")
    ring = [[11.56721, 48.13933], [11.56808, 48.13929], [11.56812, 48.13968], [11.56768, 48.13989]]
    parcel = {"type": "Polygon", "coordinates": [[*ring, [11.56724, 48.13972], ring[0]]]}
    Path("parcel.geojson").write_text(json.dumps(parcel))


def mottled(x, y, seed, wavelength):
    """A pattern that never repeats, mostly from -1 to 1."""
    east, north, phase = np.random.default_rng(seed).normal(size=(3, 40, 1))
    return np.sin((east * x + north * y) * 2 * np.pi / wavelength + 9 * phase).sum(axis=0) / 9


def yard(west, east, is_worked):
    """A strip of a gravel yard, with z up. Work adds a cone of 424 m³ and digs a bowl of 113 m³."""
    x, y = np.mgrid[west:east:0.33, -36:36:0.33].reshape(2, -1)
    x, y = random.normal([x, y], 0.04)
    z = 0.02 * x + 0.8 * mottled(x, y, 1, 50) + random.normal(0, 0.02, len(x))
    shade = 1 + 0.25 * mottled(x, y, 2, 14) + 0.2 * mottled(x, y, 3, 4)
    colour = np.where(mottled(x, y, 4, 40)[:, None] > 0.3, [0.35, 0.5, 0.22], [0.6, 0.55, 0.48])
    for left, near, length, width, height, paint in [
        (-22, 18, 14, 8, 4, (0.7, 0.25, 0.2)),
        (14, -28, 6, 11, 3, (0.25, 0.4, 0.65)),
        (-14, -24, 5, 4, 2.5, (0.85, 0.85, 0.8)),
    ]:
        inside = np.minimum(
            length / 2 - abs(x - left - length / 2), width / 2 - abs(y - near - width / 2)
        )
        z += height * (inside / 2).clip(0, 1)
        colour[inside > 0] = paint
    if is_worked:
        heap = 5 * (1 - np.hypot(x - 8, y - 10) / 9).clip(0)
        pit = 2 * (1 - (np.hypot(x + 10, y + 6) / 6) ** 2).clip(0)
        z += heap - pit
        colour[heap + pit > 0], shade[heap + pit > 0] = (0.8, 0.68, 0.45), 1
    ground = splats(np.c_[x, y, z], colour * shade[:, None], 0.22)
    floaters = splats(random.uniform((west, -36, 8), (east, 36, 20), (40, 3)), 0.9, 0.2)
    return sf.merge_clouds([ground, floaters]).compute()


def flights():
    may, june = yard(-40, 28, False), yard(-28, 40, True)
    trained = sf.transform(may, scale=0.11, rotate=(115, -20, 40), translate=(0.4, 2, -1))
    sf.write_cloud(trained, "may.ply")
    sf.write_cloud(sf.transform(june, scale=0.07, rotate=(80, 130, -10)), "june.ply")

    lines, in_scan = ["name,x,y,z,easting,northing,height"], trained.position.values
    targets = {"gate": (-36, -32), "mast": (24, -33), "well": (25, 31), "shed": (-35, 30)}
    for name, place in (targets | {"scale": (-2, -14)}).items():
        row = np.linalg.norm(may.position.values - (*place, 0), axis=1).argmin()
        surveyed = may.position.values[row] + random.normal((691_000, 5_335_000, 515), 0.01)
        lines.append(
            ",".join([name, *map("{:.5f}".format, in_scan[row]), *map("{:.3f}".format, surveyed)])
        )
    Path("gcp.csv").write_text("\n".join(lines) + "\n")
    ring = [[11.56716, 48.13938], [11.56780, 48.13933], [11.56784, 48.13979], [11.56718, 48.13988]]
    Path("yard.geojson").write_text(
        json.dumps({"type": "Polygon", "coordinates": [[*ring, ring[0]]]})
    )


def tileset():
    def overstate(tile):
        tile["geometricError"] *= 8
        for child in tile.get("children", []):
            overstate(child)

    path = Path("slow/tileset.json")
    land = sf.heightfield(257, 257, seed=7, wavelength=256, domain=sf.Domain(0, 600))
    sf.write_terrain(land, path, tile_size=33)
    tree = json.loads(path.read_text())
    overstate(tree["root"])
    path.write_text(json.dumps(tree))
    first, second, *_ = tree["root"]["children"]
    first["geometricError"] = 0
    second["children"][0]["boundingVolume"] = second["children"][3]["boundingVolume"]
    Path("slow/broken.json").write_text(json.dumps(tree))


makers = {maker.__name__: maker for maker in (scan, blocks, flights, tileset)}
if len(sys.argv) != 2 or sys.argv[1] not in makers:
    sys.exit(__doc__)
makers[sys.argv[1]]()
