"""Tell whether files still hold what they held, without reading those on object storage.

A fingerprint is a size with an MD5, or with the store's own tag. S3's tag of an object that was
sent whole is its MD5, so an output that is copied between a disk and a bucket is still known.
"""

import hashlib
import re
from collections.abc import Callable, Sequence

from splatflow.core.sizes import MIB, batches, slices
from splatflow.storage.location import Location
from splatflow.storage.requests import LONGEST_READ, map_in_threads

_WITH_MD5 = re.compile(r"\d+-[0-9a-f]{32}")
_FILES_AT_ONCE = 4096


def checksum(file: Location) -> str:
    """Return the fingerprint of a file's content, by reading it."""
    size, md5 = file.existing().size, hashlib.md5(usedforsecurity=False)
    for span in batches(size, MIB if file.is_local else LONGEST_READ):
        md5.update(file.read(span.start, span.stop))
    return f"{size}-{md5.hexdigest()}"


def fingerprints(
    folder: Location, names: Sequence[str], of_local: Callable[[Location], str] = checksum
) -> dict[str, str]:
    """Return those of the named files, and of all in the named folders, by path from `folder`."""

    def under(name: str) -> dict[str, str]:
        if not (found := (folder / name).stat()):
            return {}
        if not found.is_folder:
            return {name: found.version.replace('"', "")}
        inside = (
            dict.fromkeys((folder / name).files(), "") if folder.is_local else _tags(folder / name)
        )
        return {f"{name}/{path}": tag for path, tag in inside.items()}

    tags = {path: tag for found in map_in_threads(under, names) for path, tag in found.items()}
    paths = list(tags) if folder.is_local else []
    for some in slices(paths, _FILES_AT_ONCE):
        tags.update(zip(some, map_in_threads(lambda at: of_local(folder / at), some), strict=True))
    return dict(sorted(tags.items()))


def is_same(file: Location, now: str, then: str) -> bool:
    """Compare two fingerprints of a file. An encrypted or multipart object's tag is no MD5."""
    if now == then or file.is_local or now.partition("-")[0] != then.partition("-")[0]:
        return now == then
    return bool(_WITH_MD5.fullmatch(then)) and checksum(file) == then


def _tags(folder: Location) -> dict[str, str]:
    from fsspec.core import strip_protocol

    from splatflow.storage.connection import filesystem, retried

    prefix, tags = strip_protocol(folder.url) + "/", {}
    for key, info in retried(lambda: filesystem(folder).find(folder.url, detail=True)).items():
        if (path := key.removeprefix(prefix)) != key and not key.endswith("/"):
            tag = info.get("ETag") or info.get("etag")
            version = f"{info['size']}-{tag}" if tag else (folder / path).existing().version
            tags[path] = version.replace('"', "")
    return tags
