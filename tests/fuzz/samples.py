"""Sound inputs for each parser. A sample maps names to bytes, and its first name is opened."""

import json
import struct
import warnings
import zipfile

import DracoPy
import meshopt
import numpy as np

import splatflow as sf
from tests.lod import assets
from tests.splats.points import lidar
from tests.splats.sources import plies
from tests.support.outside import ROOT, data_folder
from tests.support.rad import foreign_rad
from tests.support.web_formats import random_block


def files_in(folder, first):
    found = (path for path in sorted(folder.rglob("*")) if path.is_file())
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}
    return {first: files.pop(first, None), **files}


def written(folder, name, count=20, coeffs=3, **options):
    folder = folder / str(len(list(folder.iterdir())))
    cloud = plies.as_cloud(random_block(count, coeffs))
    sf.write_cloud(cloud, folder / name, **options)
    return files_in(folder, name)


def ply(folder):
    plain = plies.columns_of(random_block(20, 3))
    doubles = {name: values.astype(float) * 1e5 for name, values in plain.items()}
    track = [plies.element("track", {"seen": plies.ragged(9)}, len_types={"seen": "u4"})]
    listed = {"views": plies.ragged(20), **plain}
    derived = {name: values for name, values in plain.items() if name[:4] not in ("f_dc", "opac")}
    derived |= {name: np.ones(20, "u1") for name in ("red", "green", "blue")}
    derived |= {name: np.full(20, 0.5, "f4") for name in ("opacity_linear", "filter_3D")}
    dialects = [
        (plain, {"comments": ["offsetx 1.5", "epsg 2056"]}),
        (doubles, {"byte_order": ">"}),
        (plain, {"text": True}),
        (listed, {"before": track}),
        (listed, {"before": track, "text": True}),
        (derived, {}),
    ]
    saved = (plies.save(folder / "a", columns, **options) for columns, options in dialects)
    return [*({"a.ply": path.read_bytes()} for path in saved), written(folder, "a.compressed.ply")]


def splat_and_spz(folder):
    versions = [written(folder, "a.spz", spz_version=version) for version in (3, 4)]
    return [written(folder, "a.splat", coeffs=0), *versions]


def sog(folder):
    return [
        written(folder, "a.sog"),
        written(folder, "meta.json", sog_version=3),
        written(folder, "lod-meta.json", count=64, levels=2),
    ]


def ksplat_and_zip(folder):
    """A .ksplat of one section, with a full bucket and a partial one, at each level."""
    samples = []
    for level, width in enumerate((44 + 36, 24 + 18, 24 + 9)):
        header = struct.pack("<BB2xIIIIH", 0, 1, 1, 1, 6, 6, level).ljust(4096, b"\0")
        section = struct.pack("<IIIIfH2xI4xIIH", 6, 6, 4, 2, 5.0, 12, 32767, 1, 1, 1)
        buckets = struct.pack("<I6f", 2, *range(6))
        records = np.full(6 * width, 60, "u1").tobytes()
        samples.append({"a.ksplat": header + section.ljust(1024, b"\0") + buckets + records})
    with zipfile.ZipFile(folder / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.ply", written(folder, "a.ply")["a.ply"])
    return [*samples, {"a.zip": (folder / "a.zip").read_bytes()}]


def rad(folder):
    """Ours, single and split, and one with a palette whose columns are not compressed."""
    foreign = {"a.rad": foreign_rad(random_block(20, 3), {"sh": "palette"}, compression=None)}
    return [written(folder, "a.rad"), written(folder, "a.rad", split=True), foreign]


def gltf(folder):
    tiles = written(folder, "tileset.json", location=(11, 48, 500))
    return [written(folder, "a.glb"), {"a.glb": tiles["tiles/0/0-0.glb"]}, tiles]


def polygon(_):
    ring = [[11.9, 60.3], [12.1, 60.3], [12.1, 60.5], [11.9, 60.3]]
    parts = {"type": "MultiPolygon", "coordinates": [[ring]]}
    named = {"type": "name", "properties": {"name": "urn:ogc:def:crs:OGC:1.3:CRS84"}}
    features = [{"type": "Feature", "geometry": parts}]
    documents = parts, {"type": "FeatureCollection", "crs": named, "features": features}
    return [{"area.json": json.dumps(document).encode()} for document in documents]


def las(folder):
    keys = lidar.geo_keys({1024: 1, 3072: 25832, 4096: 7837, 4099: 9002})
    old = lidar.save_las(folder / "old.las", lidar.ground(20), 3, "1.2", keys).read_bytes()
    return [{"old.las": old}, written(folder, "a.las"), written(folder, "a.laz")]


def table(folder):
    return [written(folder, "a.csv"), {"points.csv": b"X;Y;Z;R;G;B;id\n1,5;2;3;9;9;9;a\n" * 2}]


def control_points(_):
    texts = (
        "name,x,y,z,e,n,height (m)\na,0,0,0,665000,6700000,3\nb,9,0,0,665009,6700000,3\n"
        "c,0,9,0,665000,6700009,3\nd,9,9,1,665009,6700009,4\ne,4,4,2,665004,6700004,5\n",
        "sep=;\nx;y;z;lon;lat;h\n0;0;0;12;60,4;3\n5,5;0;0;12,0001;60°24'N;3\n0;11;0;12;60,4001;3\n",
    )
    return [{"points.csv": text.encode()} for text in texts]


def tracks(_):
    pose = {"position": [3, 1, 0], "target": [0, 0, 0], "fov": 50}
    values = {"position": [3, 1, 0, 0, 2, 4], "target": [0] * 6, "fov": [50, 60]}
    animation = {"duration": 1, "frameRate": 2, "keyframes": {"times": [0, 2], "values": values}}
    camera = {"camera_to_world": [1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 5, 0, 0, 0, 1], "fov": 50}
    documents = [
        {"timeline": {"frames": 3}, "poseSets": [{"poses": [pose, {"frame": 2, **pose}]}]},
        {"animTracks": [{**animation, "loopMode": "repeat"}]},
        {"frameRate": 24, "frames": [pose, {**pose, "up": [0, 0, 1]}]},
        {"render_width": 64, "render_height": 48, "fps": 24, "camera_path": [camera]},
    ]
    return [{"track.json": json.dumps(document).encode()} for document in documents]


def store(_):
    stores = ROOT / "tests" / "stores" / "format-1"
    return [
        {name: None}
        | {f"{name}/{key}": data for key, data in files_in(stores / name, "zarr.json").items()}
        for name in ("cloud.zarr", "terrain.zarr")
    ]


def heights(folder):
    world = sf.heightfield(
        33, 33, kind="fluvial", domain=sf.Domain(-20, 60, step=0.5), wavelength=20
    )
    holed, samples = world.where(world > 0), []
    for field, name, first, options in [
        (holed, "a.tif", "a.tif", {"crs": "EPSG:32633", "origin": (5e5, 5e6)}),
        (world, "a.png", "a.png", {}),
        (world, "a.raw", "a.raw", {}),
        (world, "a.r16", "a.r16.json", {"tile_size": 17}),
    ]:
        with warnings.catch_warnings(action="ignore"):
            sf.write_terrain(field, folder / name / name, **options)
        samples.append(files_in(folder / name, first))
    return samples


def content(_):
    positions, faces = assets.grid_arrays(2)
    draco = assets.Model().mesh(positions, faces)
    packing = {"bufferView": draco.view(DracoPy.encode(positions, faces))}
    draco.json["meshes"][0]["primitives"][0]["extensions"] = {
        "KHR_draco_mesh_compression": packing | {"attributes": {"POSITION": 0}}
    }
    optimized = assets.Model().mesh(positions, mode=5, scale=[1, 2, 3], rotation=[0, 0, 0, 1])
    packed = meshopt.encode_gltf_buffer(positions.astype("f4"), "ATTRIBUTES")
    view = optimized.json["bufferViews"][optimized.view(packed)]
    view = view | {"count": 9, "byteStride": 12, "mode": "ATTRIBUTES"}
    optimized.json["bufferViews"][0]["extensions"] = {"EXT_meshopt_compression": view}
    points = assets.feature_table(
        POINTS_LENGTH=1,
        POSITION_QUANTIZED=np.uint16([65535, 0, 0]),
        QUANTIZED_VOLUME_OFFSET=[1, 0, 0],
        QUANTIZED_VOLUME_SCALE=[8, 8, 8],
    )
    real = [
        path.read_bytes()
        for folder in sorted((data_folder() / "tilesets").iterdir())
        for path in sorted(folder.glob("*.*"))[:2]
        if path.suffix in (".glb", ".b3dm", ".i3dm", ".cmpt") and path.stat().st_size < 30_000
    ]
    own = [draco.glb(), optimized.glb(), assets.legacy(b"pnts", *points)]
    root = json.dumps(assets.tileset(assets.tile("a.glb"))).encode()
    # A name that `damage_one` does not favour, so that the content takes its share.
    return [{"tileset.JSON": root, "a.glb": data} for data in own + real]


def tileset(_):
    names = "implicit_quadtree", "tileset_of_tilesets", "sphere_transform", "i3dm_external_gltf"
    return [files_in(data_folder() / "tilesets" / name, "tileset.json") for name in names]


def cogs_and_streamed(folder):
    def group(errors, *lods):
        properties = {"bbox": [0, 0, 0, 1, 1, 0], "errors": errors}
        return {"type": "LodGroup", "properties": properties, "lods": list(lods)}

    model = {"model": {"source": "a.glb", "part": 0}}
    finer = {"type": "Asset", "asset": {"source": "finer.asset"}}
    documents = {
        "root.asset": {"entities": [group([5, 20], finer, model)]},
        "finer.asset": {"entities": [{"children": [group([2], model)]}]},
    }
    cogs = {name: json.dumps(document).encode() for name, document in documents.items()}
    return [cogs | {"a.glb": assets.grid()}, written(folder, "lod-meta.json", count=64, levels=2)]


def batch(_):
    return [{"batch.json": (ROOT / "configs" / "asset-stats.json").read_bytes()}]


def pipeline(_):
    return [{"job.toml": path.read_bytes()} for path in sorted(ROOT.glob("configs/*.toml"))]


def flags(_):
    lines = [
        "--where\nopacity > 0.05 and not (scale >= 2e-1 or -1 < x < 4)",
        "--crop-box\n-1,-inf,-2,4,5,inf\n--crop-sphere\n0,0,0,5",
        "--scale\n2\n--rotate\n10,-20,30\n--translate\n-1,0,2e4\n--sh-degree\n1",
        "--decimate\n50%\n--memory\n4.5GiB",
        "--drop-floaters\n--floater-strength\n1.5\n--decimate\n10",
    ]
    return [{"flags": line.encode()} for line in lines]
