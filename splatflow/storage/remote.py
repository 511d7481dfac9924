"""What a `Location` does on object storage and over HTTP. Every failure is an `OSError`."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from fsspec.asyn import sync
from fsspec.core import strip_protocol

from splatflow.core.sizes import slices
from splatflow.storage import connection, web
from splatflow.storage.address import Address, Stat
from splatflow.storage.connection import NOT_IMPLEMENTED, RefusedError, filesystem, retried
from splatflow.storage.requests import LONGEST_READ, PART_BYTES, map_in_threads, part_bytes
from splatflow.storage.upload import Upload, bucket_and_key, content_type

_KEYS_PER_DELETE = 1000


def has_bucket(location: Address) -> bool:
    bucket = location.url.split("/")[2]
    try:
        retried(lambda: filesystem(location).call_s3("head_bucket", Bucket=bucket))
    except FileNotFoundError:
        return False
    except PermissionError:
        pass  # Keys may be good for one folder only.
    return True


def stat(location: Address) -> Stat:
    return web.stat(location) if location.is_http else connection.stat_object(location)


def read(location: Address, start: int, stop: int | None) -> bytes | bytearray:
    if stop is not None and stop <= start:
        return b""
    if location.is_http:
        return web.read(location, start, stop)
    # Always as a range: s3fs would ask for the size of a whole file first.
    span = {"start": start, "end": stop} if start or stop or location.is_s3 else {}
    try:
        if location.pin and location.is_s3:
            return retried(partial(_read_pinned, location, location.pin.stat, start, stop))
        data = bytes(retried(lambda: filesystem(location).cat_file(location.url, **span)))
    except RefusedError as error:
        if error.status == connection.PAST_THE_END:
            return b""
        raise
    if location.pin and connection.stat_object(location).version != location.pin.stat.version:
        raise location.changed()
    return data


def _read_pinned(location: Address, found: Stat, start: int, stop: int | None) -> bytes:
    """Not `cat_file`, which hides the tag of the object that it read."""
    system, span = filesystem(location), f"bytes={start}-{'' if stop is None else stop - 1}"
    answer = system.call_s3("get_object", **bucket_and_key(location), Range=span, **system.req_kw)
    try:
        if not found.version.endswith(answer.get("ETag", "")):
            raise location.changed()
        return bytes(sync(system.loop, answer["Body"].read))
    finally:
        system.loop.call_soon_threadsafe(answer["Body"].close)


def read_into(location: Address, view: memoryview, offset: int) -> int:
    filled = 0
    while filled < len(view):
        data = read(location, offset + filled, offset + min(filled + LONGEST_READ, len(view)))
        if not data:
            break
        view[filled : filled + len(data)] = data
        filled += len(data)
    return filled


def write(location: Address, views: Sequence[memoryview], exclusive: bool) -> None:
    size = sum(map(len, views))
    if size > PART_BYTES and not exclusive:
        write_parts(location, _cut(views, part_bytes(size)), size)
        return
    if location.is_http:
        raise PermissionError("HTTP is for inputs only")
    data, mode = b"".join(views), {"mode": "create"} if exclusive else {}
    mode |= content_type(location) if location.is_s3 else {}
    try:
        retried(lambda: filesystem(location).pipe_file(location.url, data, **mode))
    except (FileExistsError, RefusedError) as error:
        status = getattr(error, "status", connection.PRECONDITION_FAILED)
        if not exclusive or status not in (connection.PRECONDITION_FAILED, NOT_IMPLEMENTED):
            raise
        if status == NOT_IMPLEMENTED and not filesystem(location).exists(location.url):
            write(location, views, False)
        # A try whose answer was lost may have made it.
        if read(location, 0, None) != data:
            raise FileExistsError from None


def write_parts(location: Address, parts: Iterable[bytes | bytearray], size: int) -> None:
    if size <= PART_BYTES:
        write(location, [memoryview(part) for part in parts], False)
    elif location.is_s3:
        upload = Upload.begin(location)
        try:
            upload.complete(list(map(upload.send, itertools.count(1), parts)), size)
        except BaseException:
            upload.abort()
            raise
    else:
        with filesystem(location).open(location.url, "wb", block_size=PART_BYTES) as file:
            for part in parts:
                file.write(part)


def _cut(views: Sequence[memoryview], step: int) -> Iterator[bytes]:
    held: list[memoryview] = []
    room = step
    for view in views:
        while len(view) >= room:
            yield b"".join([*held, view[:room]])
            held, view, room = [], view[room:], step
        held.append(view)
        room -= len(view)
    if room < step:
        yield b"".join(held)


def copy(source: Address, target: Address) -> None:
    retried(lambda: filesystem(source).cp_file(source.url, target.url))


def names(location: Address) -> list[str]:
    if location.is_http:
        return []
    system = filesystem(location)
    own = strip_protocol(location.url)
    listed = (path.rstrip("/") for path in retried(lambda: system.ls(location.url, detail=False)))
    return [path.rpartition("/")[2] for path in listed if path != own]


def files(location: Address) -> dict[str, int]:
    system = filesystem(location)
    prefix = strip_protocol(location.url) + "/"
    found = retried(lambda: system.find(location.url, detail=True))
    return {
        path.removeprefix(prefix): info["size"]
        for path, info in found.items()
        if path.startswith(prefix) and not path.endswith("/")
    }


def glob(location: Address) -> list[str]:
    system = filesystem(location)
    return [system.unstrip_protocol(path) for path in retried(lambda: system.glob(location.url))]


def remove(location: Address) -> None:
    system = filesystem(location)
    remove_files(location, retried(lambda: system.find(location.url)))


def remove_files(location: Address, paths: Sequence[str]) -> None:
    system = filesystem(location)
    if not location.is_s3:
        # Not `rm`, which would read brackets in a name as a pattern.
        map_in_threads(lambda path: retried(partial(system.rm_file, path)), paths)
        return
    keys = [system.split_path(path)[1] for path in paths]
    for some in slices(keys, _KEYS_PER_DELETE):
        retried(partial(_delete, system, location, some))


def _delete(system: Any, location: Address, keys: list[str]) -> None:
    """Not s3fs's `rm`, which hides the keys that the server refuses. `keys` is left with those."""
    wanted = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
    bucket = bucket_and_key(location)["Bucket"]
    try:
        errors = system.call_s3("delete_objects", Bucket=bucket, Delete=wanted).get("Errors", [])
    except OSError as error:
        if connection.status_of(error) not in (400, NOT_IMPLEMENTED):
            raise
        # This request needs a checksum, and some stores know only one that botocore has dropped.
        map_in_threads(lambda key: system.call_s3("delete_object", Bucket=bucket, Key=key), keys)
        return
    if refused := [error for error in errors if error.get("Code") != "NoSuchKey"]:
        keys[:] = [error["Key"] for error in refused]
        cause = refused[0].get("Code")
        raise OSError(f"the server kept {len(keys):,} of its objects, such as {keys[0]} ({cause})")
