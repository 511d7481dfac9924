"""The header and JSON of a GLB file that draws one primitive."""

import json
import struct
from typing import Any

MOST_BYTES = 2**32 - 1


def glb_frame(
    primitive: dict[str, Any], node: dict[str, Any], members: dict[str, Any], size: int
) -> tuple[bytes, bytes]:
    """Return what goes before and after a buffer of `size` bytes."""
    document = {
        "asset": {"version": "2.0", "generator": "splatflow"},
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0} | node],
        "meshes": [{"primitives": [primitive]}],
        **members,
        "buffers": [{"byteLength": size}],
    }
    text = json.dumps(document, separators=(",", ":"), allow_nan=False).encode()
    text, padding = text + b" " * (-len(text) % 4), bytes(-size % 4)
    size += len(padding)
    start = struct.pack("<4sIII4s", b"glTF", 2, 28 + len(text) + size, len(text), b"JSON")
    return start + text + struct.pack("<I4s", size, b"BIN\0"), padding
