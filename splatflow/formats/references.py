"""The files to which a manifest refers: SOG, streamed SOG, 3D Tiles, glTF or a heightmap's JSON."""

import re
import zlib
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from splatflow.formats.lenient_json import parse_object, with_slashes

MANIFEST_ENDINGS = (".json", ".gltf")
MAX_MANIFEST_BYTES = 2**30

_PATH_KEYS = {"file", "files", "filenames", "environment"}
_URI_KEYS = {"uri", "url", "schemaUri"}
_TEMPLATE_FIELD = re.compile(r"\{(level|x|y|z)\}")
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:")


def references(manifest: bytes) -> Iterator[str]:
    """Yield paths from the manifest's folder. Those of implicit tiles have `*` for each number."""
    if manifest.startswith(b"\x1f\x8b"):
        manifest = zlib.decompressobj(31).decompress(manifest, MAX_MANIFEST_BYTES)
    pending: list[tuple[str, Any]] = [("", parse_object(manifest))]
    while pending:
        key, value = pending.pop()
        if isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, list):
            pending += [(key, item) for item in value if isinstance(item, str | dict | list)]
        elif isinstance(value, str) and not _SCHEME.match(value):
            if key in _PATH_KEYS:
                yield with_slashes(value)
            elif key in _URI_KEYS:
                path = unquote(re.split("[?#]", with_slashes(value))[0])
                yield _TEMPLATE_FIELD.sub("*", path)
