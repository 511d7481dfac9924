"""Read and write `.rad` by the format's description, and walk its tree as Spark does."""

import heapq
import json
import struct
import zlib
from functools import partial
from urllib.parse import unquote

import numpy as np

CHUNK = 65_536


def _json_at(data, start, magic):
    assert data[start : start + 4] == magic
    (length,) = struct.unpack_from("<I", data, start + 4)
    return json.loads(data[start + 8 : start + 8 + length]), start + 8 + length + -length % 8


def _planes(column, data, count):
    low, high, raw = column.get("min"), column.get("max"), np.frombuffer(data, "u1")
    match column["encoding"]:
        case "f32_lebytes":
            return raw.reshape(4, -1).T.copy().view("<f4").reshape(-1, count)
        case "f16" | "u16" | "u32" as name:
            return raw.view({"f16": "<f2", "u16": "<u2", "u32": "<u4"}[name]).reshape(-1, count)
        case "ln_f16":
            return np.exp(raw.view("<f2").reshape(-1, count).astype(float))
        case "ln_0r8":
            return (np.exp(low + (raw - 1.0) / 254 * (high - low)) * (raw > 0)).reshape(-1, count)
        case "r8_delta":
            return low + raw.reshape(-1, count).cumsum(axis=1) % 256 / 255 * (high - low)
        case "s8":
            return raw.view("i1").reshape(-1, count) / 127 * high
    return raw.reshape(count, 3).T


def read_rad(path):
    """Return the header and the columns of a file of ours, having checked its layout."""
    whole = path.read_bytes()
    header, first = _json_at(whole, 0, b"RAD0")
    assert header["allChunkBytes"] == sum(entry["bytes"] for entry in header["chunks"])
    columns = {}
    for index, entry in enumerate(header["chunks"]):
        if "filename" in entry:
            data = (path.parent / unquote(entry["filename"])).read_bytes()
        else:
            data = whole[first + entry["offset"] :][: entry["bytes"]]
        chunk, end = _json_at(data, 0, b"RADC")
        assert chunk["base"] == index * CHUNK
        assert chunk["count"] == min(CHUNK, header["count"] - chunk["base"])
        payload, offset = data[end + 8 :], 0
        assert struct.unpack_from("<Q", data, end)[0] == chunk["payloadBytes"] == len(payload)
        for column in chunk["properties"]:
            assert column["offset"] == offset
            unpacked = zlib.decompress(payload[offset : offset + column["bytes"]], -15)
            columns.setdefault(column["property"], []).append(
                _planes(column, unpacked, chunk["count"]).T
            )
            offset += column["bytes"] + -column["bytes"] % 8
    nodes = {name: np.vstack(parts) for name, parts in columns.items()}
    nodes |= {name: nodes[name][:, 0].astype(int) for name in ("child_count", "child_start")}
    return header, nodes | {"alpha": nodes["alpha"][:, 0].astype(float)}


def parents_of(nodes):
    """Return each node's parent, having checked that they form one tree that reads from the top."""
    inner = np.flatnonzero(nodes["child_count"])
    inner = inner[np.argsort(nodes["child_start"][inner])]
    counts = nodes["child_count"][inner]
    assert np.array_equal(nodes["child_start"][inner], 1 + counts.cumsum() - counts)
    parents = np.append(-1, inner.repeat(counts))
    assert len(parents) == len(nodes["child_count"])
    assert (parents < np.arange(len(parents))).all()
    return parents


def drawn_from(nodes, eye, budget, least=0.0):
    """Return the nodes that Spark draws, leaving out its foveation, and the chunks it fetches."""
    sizes = 2 * nodes["scales"].mean(axis=1) * (1 + 2.8 * (nodes["alpha"] - 1).clip(0))
    ranks = (-sizes / np.linalg.norm(nodes["center"] - eye, axis=1)).tolist()
    waiting, drawn, chunks = [(ranks[0], 0)], [], {0}
    while waiting and -waiting[0][0] > least:
        start, count = (int(nodes[name][waiting[0][1]]) for name in ("child_start", "child_count"))
        if len(waiting) + len(drawn) + count - 1 > budget:
            break
        drawn += [heapq.heappop(waiting)[1]] * (not count)
        for child in range(start, start + count):
            heapq.heappush(waiting, (ranks[child], child))
            chunks.add(child // CHUNK)
    return np.array(drawn + [node for _, node in waiting]), chunks


def _framed(magic, fields):
    text = json.dumps(fields, indent=2).encode()
    return magic + struct.pack("<I", len(text)) + text + bytes(-len(text) % 8)


def stored(name, encoding, values, low=None, high=None, compression="gz"):
    """Return a column's fields and bytes, for values with a row for each node."""
    planes = np.asarray(values, float).reshape(len(values), -1).T
    base = encoding.removesuffix("_delta").removesuffix("_lebytes")
    if base == "r8":
        planes = np.rint((planes - low) / (high - low) * 255).astype("u1")
    elif base == "s8":
        planes = np.rint(planes / high * 127).astype("i1")
    elif base == "ln_0r8":
        planes = np.rint(1 + (np.log(planes) - low) / (high - low) * 254).astype("u1")
    elif base == "ln_f16":
        planes = np.log(planes).astype("<f2")
    else:
        planes = planes.astype({"f32": "<f4", "f16": "<f2", "u16": "<u2", "u32": "<u4"}[base])
    if encoding.endswith("_delta"):
        planes = np.hstack([planes[:, :1], planes[:, 1:] - planes[:, :-1]])
    data = planes.tobytes()
    if encoding.endswith("_lebytes"):
        data = b"".join(data[at :: planes.itemsize] for at in range(planes.itemsize))
    fields = {"property": name, "encoding": encoding, "min": low, "max": high}
    fields = {
        key: at for key, at in (fields | {"compression": compression}).items() if at is not None
    }
    return fields, zlib.compress(data, wbits=-15) if compression else data


def rad_bytes(count, columns, **more):
    """Return a file of one chunk. `more` are further fields of its header."""
    listed, payload = [], b""
    for fields, data in columns:
        listed.append(fields | {"offset": len(payload), "bytes": len(data)})
        payload += data + bytes(-len(data) % 8)
    shared = {"version": 1, "count": count} | {
        n: more[n] for n in ("maxSh", "lodTree") if n in more
    }
    fields = shared | {"base": 0, "payloadBytes": len(payload), "properties": listed}
    chunk = _framed(b"RADC", fields) + struct.pack("<Q", len(payload)) + payload
    fields = shared | {"type": "gsplat", "chunkSize": CHUNK, "allChunkBytes": len(chunk)}
    return (
        _framed(b"RAD0", fields | {"chunks": [{"offset": 0, "bytes": len(chunk)}]} | more) + chunk
    )


def foreign_rad(block, encodings=None, children=None, alpha=None, compression="gz"):
    """Return splats of degree 1 in the given encodings. `children` are counts and starts."""
    chosen = dict.fromkeys(("center", "alpha", "rgb", "scales", "orientation", "sh"), "f32")
    chosen |= encodings or {}
    count, column = len(block["position"]), partial(stored, compression=compression)
    turn = block["rotation"] / np.linalg.norm(block["rotation"], axis=1, keepdims=True)
    alpha = 1 / (1 + np.exp(-block["opacity_logit"])) if alpha is None else alpha
    columns = [
        column("center", chosen["center"], block["position"]),
        column("alpha", chosen["alpha"], alpha, 0, 2),
        column("rgb", chosen["rgb"], 0.5 + 0.28209479 * block["sh_dc"], -0.25, 1.25),
        column("scales", chosen["scales"], np.exp(block["log_scale"]), -8, -1),
        column("orientation", chosen["orientation"], turn[:, 1:] * np.sign(turn[:, :1])),
    ]
    harmonics, more = block["sh_rest"].transpose(0, 2, 1), {"maxSh": 1}
    if chosen["sh"] == "palette":
        more["shCodeCount"] = count
        columns.append(column("sh1_code", "f16", harmonics[::-1]))
        columns.append(column("sh_label", chosen.get("label", "u16"), np.arange(count)[::-1]))
    else:
        columns.append(column("sh1", chosen["sh"], harmonics, -0.5, 0.5))
    if children is not None:
        more["lodTree"] = True
        columns.append(column("child_count", "u16", children[0]))
        columns.append(column("child_start", "u32", children[1]))
    return rad_bytes(count, columns, **more)


def with_header(data, change):
    """Return a file whose header's fields `change` has edited in place."""
    fields, end = _json_at(data, 0, b"RAD0")
    change(fields)
    return _framed(b"RAD0", fields) + data[end:]
