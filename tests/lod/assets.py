"""Small tiles and tilesets, written from the specifications without the package's help."""

import io
import json
import math
import struct

import numpy as np
from PIL import Image

import splatflow as sf

COMPONENTS = {"int8": 5120, "uint8": 5121, "int16": 5122, "uint16": 5123, "uint32": 5125,
              "float32": 5126}  # fmt: skip
TYPES = {1: "SCALAR", 2: "VEC2", 3: "VEC3", 4: "VEC4"}
# With the default view, a tile refines at this many times its geometric error.
DISTANCE_PER_ERROR = 1000 / (16 * 2 * math.tan(math.pi / 8))


class Model:
    """A glTF under construction: `json` may be edited freely."""

    def __init__(self):
        self.body = b""
        self.json = {
            "asset": {"version": "2.0"},
            "scene": 0,
            "scenes": [{"nodes": []}],
            **{key: [] for key in ("nodes", "meshes", "accessors", "bufferViews")},
        }

    def view(self, data, **fields):
        place = {"buffer": 0, "byteOffset": len(self.body), "byteLength": len(data)}
        self.body += data + b"\0" * (-len(data) % 4)
        return self.append("bufferViews", place | fields)

    def accessor(self, values, dtype="float32", **fields):
        values = np.asarray(values, dtype)
        return self.append(
            "accessors",
            {
                "bufferView": self.view(values.tobytes()),
                "componentType": COMPONENTS[dtype],
                "count": len(values),
                "type": TYPES[1 if values.ndim == 1 else values.shape[1]],
                **fields,
            },
        )

    def mesh(self, positions, indices=None, mode=4, **node):
        index = positions if isinstance(positions, int) else self.accessor(positions)
        primitive = {"attributes": {"POSITION": index}, "mode": mode}
        if indices is not None:
            primitive["indices"] = self.accessor(np.ravel(indices), "uint32")
        mesh = self.append("meshes", {"primitives": [primitive]})
        self.json["scenes"][0]["nodes"].append(self.append("nodes", {"mesh": mesh, **node}))
        return self

    def append(self, key, item):
        self.json[key].append(item)
        return len(self.json[key]) - 1

    def glb(self):
        text = padded(json.dumps({"buffers": [{"byteLength": len(self.body)}]} | self.json))
        size = 28 + len(text) + len(self.body)
        header = struct.pack("<4sIII4s", b"glTF", 2, size, len(text), b"JSON")
        return header + text + struct.pack("<I4s", len(self.body), b"BIN\0") + self.body

    def gltf(self, uri):
        return self.json | {"buffers": [{"byteLength": len(self.body), "uri": uri}]}


def padded(text):
    return text.encode() + b" " * (-len(text.encode()) % 8)


def grid_arrays(cells=1, side=1.0, rows=None):
    """A flat square from the origin along x and y, of `cells` × `rows` pairs of triangles."""
    rows = rows or cells
    x, y = np.meshgrid(np.linspace(0, side, cells + 1), np.linspace(0, side, rows + 1))
    first = np.arange(x.size).reshape(x.shape)[:-1, :-1].reshape(-1, 1)
    faces = first + np.array([0, 1, cells + 2, 0, cells + 2, cells + 1])
    return np.stack([x, y, 0 * x], axis=-1).reshape(-1, 3), faces.reshape(-1, 3)


def grid(cells=1, side=1.0, rows=None, **node):
    return Model().mesh(*grid_arrays(cells, side, rows), **node).glb()


def triangles(count):
    return grid(count // 2, rows=1)


def legacy(magic, features, binary=b"", rest=b"", *extra):
    """A b3dm, pnts or (with the glTF format as `extra`) i3dm."""
    text = padded(json.dumps(features))
    size = 28 + 4 * len(extra) + len(text) + len(binary) + len(rest)
    numbers = (1, size, len(text), len(binary), 0, 0, *extra)
    return magic + struct.pack(f"<{len(numbers)}I", *numbers) + text + binary + rest


def feature_table(**features):
    """Return a table's JSON and body, with the numpy arrays in the body."""
    binary = b""
    for name, value in features.items():
        if isinstance(value, np.ndarray):
            features[name] = {"byteOffset": len(binary)}
            binary += value.tobytes() + b"\0" * (-value.nbytes % 8)
    return features, binary


def composite(*inner):
    body = b"".join(inner)
    return struct.pack("<4sIII", b"cmpt", 1, 16 + len(body), len(inner)) + body


def box(side=1.0):
    half = side / 2
    return {"box": [half, half, 0, half, 0, 0, 0, half, 0, 0, 0, 0]}


def tile(uri=None, error=0.0, *children, side=1.0, **fields):
    content = {"content": {"uri": uri}} if uri else {}
    below = {"children": list(children)} if children else {}
    return {"boundingVolume": box(side), "geometricError": error} | content | below | fields


def tileset(root, up="Z", **fields):
    asset = {"version": "1.1"} | ({"gltfUpAxis": up} if up else {})
    return {"asset": asset, "geometricError": 1e6, "root": {"refine": "REPLACE"} | root} | fields


def save(folder, files):
    """Write bytes or JSON under each name, and return the path of the first."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (folder / name).write_bytes(data)
    return folder / next(iter(files))


def one_tile(folder, content, up="Z", name="a.glb", files=(), **fields):
    """Return the computed statistics of a tileset that holds just this."""
    root = tileset(tile(name, **fields), up)
    return sf.lod_stats(
        save(folder, {"tileset.json": root, name: content, **dict(files)})
    ).compute()


def pyramid(folder, levels=3):
    """A quadtree of randomly crumpled tiles, each in a file of its own."""
    random, files = np.random.default_rng(5), {}

    def node(name):
        positions, faces = grid_arrays(int(random.integers(2, 6)))
        positions[:, 2] = random.uniform(-0.005, 0.005, len(positions))
        files[f"tiles/{name}.glb"] = Model().mesh(positions, faces).glb()
        children = [node(f"{name}{child}") for child in range(4 * (len(name) < levels))]
        return tile(f"tiles/{name}.glb", 0.5 ** len(name) * bool(children), *children)

    return save(folder, {"tileset.json": tileset(node("r"))} | files)


def square(x, y, side, cells=8, images=(), primitives=1, **texture):
    """A flat tile whose materials take `images`, each bytes to embed or a URI."""
    positions, faces = grid_arrays(cells, side)
    model = Model().mesh(positions + np.array([x, y, 0]), faces)
    model.json["accessors"][0] |= {"min": [x, y, 0], "max": [x + side, y + side, 0]}
    (whole,) = model.json["meshes"][0]["primitives"]
    parts = [whole] if primitives == 1 else [
        whole | {"indices": model.accessor(part.ravel(), "uint32")}
        for part in np.array_split(faces, primitives)
    ]  # fmt: skip
    model.json["meshes"][0]["primitives"] = parts
    if images:
        slots = ("emissiveTexture", "normalTexture", "occlusionTexture")[: len(images)]
        model.json["materials"] = [{slot: {"index": index} for index, slot in enumerate(slots)}]
        model.json["samplers"] = [{"minFilter": 9987}]
        model.json["textures"] = [{"source": index} | texture for index in range(len(images))]
        model.json["images"] = [
            {"uri": image} if isinstance(image, str) else {"bufferView": model.view(image)}
            for image in images
        ]
        parts[0]["material"] = 0
        whole["attributes"]["TEXCOORD_0"] = model.accessor(positions[:, :2] / side)
    return model.glb()


def image(width, height=None, kind="PNG", noisy=False, **options):
    size, out = (width, height or width), io.BytesIO()
    if noisy:
        picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), "u1"))
    else:
        picture = Image.new("1" if kind == "PNG" else "RGB", size)
    picture.save(out, kind, **options)
    return out.getvalue()


class Quadtree:
    """A sound tileset 800 across. Its `tiles`, by name, and its `files` may be edited."""

    def __init__(self, levels=3, **content):
        self.tiles, self.files, self.content = {}, {}, content
        self.json = tileset(self.branch("r", 0, 0, 800, levels), geometricError=800)
        self.tiles["r"] = self.json["root"]
        self.tiles["r"]["geometricError"] = 70

    def branch(self, name, x, y, side, levels):
        half = side / 2
        children = [
            self.branch(
                f"{name}{index}", x + index % 2 * half, y + index // 2 * half, half, levels - 1
            )
            for index in range(4 * (levels > 1))
        ]
        volume = {"box": [x + half, y + half, 0, half, 0, 0, 0, half, 0, 0, 0, 1]}
        self.files[f"{name}.glb"] = square(x, y, side, **self.content)
        self.tiles[name] = tile(
            f"{name}.glb", side / 80 * (levels > 1), *children, boundingVolume=volume
        )
        return self.tiles[name]

    def save(self, folder):
        return save(folder, {"tileset.json": self.json} | self.files)


def findings(path, **limits):
    """Return the findings of an asset by (id, level)."""
    found = sf.check_lod(sf.lod_stats(path), sf.LodRules(**limits))
    return {(finding.id, finding.level): finding for finding in found}


def levels_of(stats_json):
    """Return the (LOD node, geometry node) pairs of a `stats.json`, coarsest first."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    pairs, finer = [], [json.loads(stats_json.read_text(), parse_constant=refuse)]
    while finer:
        (node,) = finer
        geometry, *finer = node["children"]
        pairs.append((node, geometry))
    return pairs
