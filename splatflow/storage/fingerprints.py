"""Tell whether files still hold what they held, without reading those on object storage.

A fingerprint is a size with an MD5, or with the store's own tag. S3's tag of an object that was
sent whole is its MD5, so an output that is copied between a disk and a bucket is still known.
MD5 is slower than a disk, so a large output there has CRC-32Cs, and a copy of it is read to check.
"""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import google_crc32c

from splatflow.core.sizes import MIB, batches, slices
from splatflow.storage.location import Location
from splatflow.storage.requests import LONGEST_READ, map_in_threads

MOST_BYTES_BY_MD5 = 64 * MIB
_WITH_MD5, _WITH_CRC = (re.compile(rf"\d+-[0-9a-f]{{{digits}}}") for digits in (32, 8))
_FILES_A_TASK = 32


def checksum(file: Location, by_crc: bool = False) -> str:
    """Return the fingerprint of a file's content, by reading it."""
    size = file.existing().size
    digest = google_crc32c.Checksum() if by_crc else hashlib.md5(usedforsecurity=False)
    for span in batches(size, MIB if file.is_local else LONGEST_READ):
        digest.update(file.read(span.start, span.stop))
    return f"{size}-{digest.digest().hex()}"


def crc_of(buffers: Sequence[Any]) -> str:
    """Return `checksum(file, by_crc=True)` of a file that is made of these."""
    data = b"".join(buffers)
    return f"{len(data)}-{google_crc32c.Checksum(data).digest().hex()}"


def fingerprints(
    folder: Location,
    names: Sequence[str],
    by_crc: bool = False,
    of_local: Callable[[Location, bool], str] = checksum,
    crcs: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """Return those of the named files, and of all in the named folders, by path from `folder`.

    `crcs` has any that are known already.
    """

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
    known = crcs if crcs and by_crc and folder.is_local else {}
    paths = [path for path in tags if path not in known] if folder.is_local else []
    tags |= {path: known[path] for path in known.keys() & tags.keys()}
    tasks = slices(paths, _FILES_A_TASK)
    read = map_in_threads(lambda some: [of_local(folder / path, by_crc) for path in some], tasks)
    tags.update(zip(paths, chain(*read), strict=True))
    return dict(sorted(tags.items()))


def is_same(file: Location, now: str, then: str) -> bool:
    """Compare two fingerprints of a file. An encrypted or multipart object's tag is no MD5."""
    if now == then or now.partition("-")[0] != then.partition("-")[0]:
        return now == then
    by_crc = has_crc(then)
    return bool(by_crc or _WITH_MD5.fullmatch(then)) and checksum(file, by_crc) == then


def has_crc(fingerprint: str) -> bool:
    return bool(_WITH_CRC.fullmatch(fingerprint))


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
