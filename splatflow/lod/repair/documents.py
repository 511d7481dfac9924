"""Write tileset files in another folder, with references that lead to the same content."""

import json
import math
import os
import posixpath
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

from splatflow.core.errors import SplatflowError
from splatflow.core.text import with_slashes
from splatflow.lod.sources.files import Access
from splatflow.lod.sources.hierarchy import TilesetFile
from splatflow.storage.location import Location

_URI_KEYS = ("uri", "url", "schemaUri")
_USERS_OWN = ("extras", "properties", "schema")
_ABSOLUTE = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:|//")


def parts_folder(destination: Location) -> str:
    """Return the name of the folder for mended copies of external tilesets."""
    return f"{posixpath.splitext(destination.name)[0]}.parts"


def prefix_to(source: Location, folder: Location, access: Access) -> str:
    """Return what to put before the relative URIs of the file `source`, once it is in `folder`."""
    if source.is_http:
        # After any redirect, and without the token or password that the address may hold.
        parts = urlsplit(next(access.candidates(source.url, "_")).url)
        return urljoin(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}", ".")
    if not source.is_local:
        home, here = (f"{at.url}/".split("/", 3) for at in (source.parent, folder))
        if folder.is_local or home[:3] != here[:3]:
            return f"{source.parent.url.rstrip('/')}/"
        return _as_prefix(posixpath.relpath(f"/{home[3]}", f"/{here[3]}"))
    with suppress(ValueError):  # Windows has no path from one drive to another.
        if folder.is_local:
            return _as_prefix(os.path.relpath(source.parent.url, folder.url).replace(os.sep, "/"))
    raise SplatflowError(
        f"A tileset in {folder} could not refer to the content in {source.parent}. Write the "
        "repaired tileset beside the original."
    )


def tileset_files(
    root: TilesetFile, changed: Iterable[TilesetFile], destination: Location, access: Access
) -> Iterator[tuple[Location, bytes]]:
    """Yield the root, and copies of the changed external tilesets and of those that lead there."""
    names, folder = {root: ""}, destination.parent / parts_folder(destination)
    for file in changed:
        while file not in names and file.referrer:
            names[file], file = f"{len(names)}.json", file.referrer
    for file in names:
        home = destination.parent if file is root else folder
        _rebase(file.json, prefix_to(Location(file.address), home, access))
    for file, name in names.items():
        if content := file.content:
            path = f"{folder.name}/{name}" if file.referrer is root else name
            content["uri" if "uri" in content else "url"] = quote(os.fsencode(path))
    for file, name in names.items():
        text = json.dumps(file.json, separators=(",", ":"), allow_nan=False)
        yield (folder / name if name else destination), f"{text}\n".encode()


def is_plain_json(data: bytes) -> bool:
    """Whether a browser can parse it, unlike much of what the audit reads."""
    try:
        json.loads(data.decode("utf-8-sig"), parse_constant=int)
    except ValueError:
        return False
    return True


def _as_prefix(path: str) -> str:
    return "" if path == "." else f"{quote(os.fsencode(path))}/"


def _rebase(tileset: dict[str, Any], prefix: str) -> None:
    pending: list[tuple[Any, bool]] = [(tileset, False)]
    while pending:
        node, is_users = pending.pop()
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            if isinstance(value, dict | list):
                pending.append((value, is_users or key in _USERS_OWN))
            elif isinstance(value, float) and not math.isfinite(value):
                node[key] = None if math.isnan(value) else math.copysign(sys.float_info.max, value)
            elif key in _URI_KEYS and value and isinstance(value, str) and not is_users:
                node[key] = _joined(prefix, value)


def _joined(prefix: str, uri: str) -> str:
    if uri.startswith("data:"):
        return uri
    uri = with_slashes(uri)
    if prefix.startswith(("http://", "https://")):
        return urljoin(prefix, uri)
    if not prefix or _ABSOLUTE.match(uri) or uri.startswith("/"):
        return uri
    scheme, slashes, folder = prefix.rpartition("://")
    path, mark, query = uri.partition("?")
    return f"{scheme}{slashes}{posixpath.normpath(folder + path)}{mark}{query}"
