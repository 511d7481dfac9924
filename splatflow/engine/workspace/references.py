"""The files to which a manifest refers: SOG, 3D Tiles, glTF, a VRT or a heightmap's JSON.

Its strings are scanned and not parsed, so comments and stray commas do not matter.
"""

import html
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import unquote

from splatflow.core.text import decode_text

MANIFEST_ENDINGS = (".json", ".gltf", ".vrt")
MAX_MANIFEST_BYTES = 2**30

_PATH_KEYS = {"file", "files", "filenames", "environment"}
_URI_KEYS = {"uri", "url", "schemaUri"}
# If a string had to be closed, one that is not would be scanned again from each quote in it.
_STRING = re.compile(r'"((?:[^"\\\n]++|\\.)*+)"?(\s*:)?')
_VRT_SOURCE = re.compile(r"<SourceFilename[^<>]*+>([^<]++)")
_TEMPLATE_FIELD = re.compile(r"\{(level|x|y|z)\}")
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:")


def references(manifest: bytes) -> Iterator[str]:
    """Yield paths from the manifest's folder. Those of implicit tiles have `*` for each number."""
    key, text = "", _text(manifest)
    yield from (html.unescape(name).replace("\\", "/") for name in _VRT_SOURCE.findall(text))
    for match in _STRING.finditer(text):
        if match[2]:
            key = match[1]
        elif key in _PATH_KEYS:
            yield from _readings(match[1])
        elif key in _URI_KEYS and not _SCHEME.match(match[1]):
            for uri in _readings(match[1]):
                yield _TEMPLATE_FIELD.sub("*", unquote(uri.partition("?")[0].partition("#")[0]))


def _text(data: bytes) -> str:
    if data.startswith(b"\x1f\x8b"):
        with suppress(zlib.error):
            data = zlib.decompressobj(31).decompress(data, MAX_MANIFEST_BYTES)
    return decode_text(data)


def _readings(string: str) -> set[str]:
    """A backslash is an escape, or else an editor's separator of folders."""
    readings = {string}
    if "\\" in string:
        with suppress(ValueError):
            readings.add(json.loads(f'"{string}"'))
    return {path.replace("\\", "/") for path in readings if path.isprintable()}
