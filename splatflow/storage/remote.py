"""Object storage and HTTP through fsspec, with retries. Every failure is an `OSError`.

Keys and endpoints come from where fsspec and its back ends look for them, on each machine, so
they never enter a task, a plan or a manifest.
"""

import itertools
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import fsspec

from splatflow.core.errors import SplatflowError, require
from splatflow.core.sizes import MIB
from splatflow.storage.pieces import PART_BYTES, Span, concatenate, part_bytes

if TYPE_CHECKING:
    from splatflow.storage.location import Location

Result = TypeVar("Result")

PAUSES_BETWEEN_TRIES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.5, 2.0, 2.0, 3.0)
# Counted from the first failure, so that a long transfer gets another try.
GIVE_UP_SECONDS = 15.0
CONNECT_SECONDS = 10
SILENCE_SECONDS = 20
# A response is held twice while it is copied, so a long range is fetched in parts.
LONGEST_READ = 16 * MIB

_FINAL = (FileNotFoundError, FileExistsError, NotADirectoryError, SplatflowError)
# S3 also answers 400 when a body was damaged on the way, or came too slowly.
_WORTH_REPEATING = (400, 408, 409, 429)
_PRECONDITION_FAILED, _PAST_THE_END, _NOT_IMPLEMENTED = 412, 416, 501


class RefusedError(OSError):
    """The server understood, and would give the same answer again."""

    def __init__(self, reason: str, status: int) -> None:
        super().__init__(reason)
        self.status = status


def filesystem(location: "Location") -> Any:
    options: dict[str, Any] = {"use_listings_cache": False}
    if location.is_s3:
        require("s3fs", "s3", "An s3:// URL")
        limits = {"connect_timeout": CONNECT_SECONDS, "read_timeout": SILENCE_SECONDS}
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"retries": {"total_max_attempts": 1}, **limits, **configured}
    elif location.is_http:
        require("aiohttp", "http", "An HTTP URL")
    try:
        system = fsspec.filesystem(location.protocol, **options)
    except (ImportError, ValueError) as error:
        raise SplatflowError(f"Cannot open {location}: {error}") from None
    if location.is_s3:
        # Ours is the one layer of retries, so that a dead endpoint fails in a known time.
        system.retries = 1
    return system


def retried(request: Callable[[], Result]) -> Result:
    pauses, deadline = iter(PAUSES_BETWEEN_TRIES), 0.0
    while True:
        try:
            return request()
        except PermissionError as error:
            raise PermissionError(f"access was denied ({error}). Check the keys") from None
        except (*_FINAL, RefusedError):
            raise
        except Exception as error:  # Each back end has its own family of errors.
            _raise_if_final(error)
            deadline = deadline or time.monotonic() + GIVE_UP_SECONDS
            pause = next(pauses, None)
            if pause is None or time.monotonic() > deadline:
                raise OSError(_reason(error)) from None
            # Spread out, or the workers of a cluster would all come back at once.
            time.sleep(pause * random.uniform(0.5, 1))


def is_refusal(status: int) -> bool:
    return (400 <= status < 500 and status not in _WORTH_REPEATING) or status == _NOT_IMPLEMENTED


def _raise_if_final(error: Exception) -> None:
    kind = type(error).__name__
    if "Credentials" in kind:
        raise PermissionError(
            "no keys were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        ) from None
    answer = getattr(error.__cause__, "response", None)
    status = (
        answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) if type(answer) is dict else 0
    )
    if is_refusal(status) or kind in ("ParamValidationError", "ProfileNotFound"):
        raise RefusedError(_reason(error), status) from None


def _reason(error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split())


def has_bucket(location: "Location") -> bool:
    bucket = location.url.split("/")[2]
    try:
        retried(lambda: filesystem(location).call_s3("head_bucket", Bucket=bucket))
    except FileNotFoundError:
        return False
    except PermissionError:
        pass  # Keys may be good for one folder only.
    return True


def stat(location: "Location") -> tuple[int, float, bool, str]:
    if location.is_http:
        size, version = _web().describe(location)
        return size, 0.0, False, version
    info = retried(lambda: filesystem(location).info(location.url))
    stamp = info.get("LastModified") or info.get("mtime") or info.get("created")
    modified = stamp.timestamp() if isinstance(stamp, datetime) else 0.0
    version = f"{info['size']}-{info.get('ETag') or info.get('etag') or stamp}"
    return info["size"] or 0, modified, info["type"] == "directory", version


def read(location: "Location", start: int, stop: int | None) -> bytes | bytearray:
    if stop is not None and stop <= start:
        return b""
    if location.is_http:
        data: bytes | bytearray = _web().read(location, start, stop)
        return data
    # Always as a range: s3fs would ask for the size of a whole file first.
    span = {"start": start, "end": stop} if start or stop or location.is_s3 else {}
    try:
        return bytes(retried(lambda: filesystem(location).cat_file(location.url, **span)))
    except RefusedError as error:
        if error.status == _PAST_THE_END:
            return b""
        raise


def read_into(location: "Location", view: memoryview, offset: int) -> int:
    filled = 0
    while filled < len(view):
        data = read(location, offset + filled, offset + min(filled + LONGEST_READ, len(view)))
        if not data:
            break
        view[filled : filled + len(data)] = data
        filled += len(data)
    return filled


def write(location: "Location", views: Sequence[memoryview], exclusive: bool) -> None:
    size = sum(map(len, views))
    if size > PART_BYTES and not exclusive:
        write_parts(location, _cut(views, part_bytes(size)), size)
        return
    if location.is_http:
        raise PermissionError("HTTP is for inputs only")
    data, mode = b"".join(views), {"mode": "create"} if exclusive else {}
    try:
        retried(lambda: filesystem(location).pipe_file(location.url, data, **mode))
    except (FileExistsError, RefusedError) as error:
        status = getattr(error, "status", _PRECONDITION_FAILED)
        if not exclusive or status not in (_PRECONDITION_FAILED, _NOT_IMPLEMENTED):
            raise
        if status == _NOT_IMPLEMENTED and not location.exists():
            write(location, views, False)
        # A try whose answer was lost may have made it.
        if read(location, 0, None) != data:
            raise FileExistsError from None


def write_parts(location: "Location", parts: Iterable[bytes | bytearray], size: int) -> None:
    if size <= PART_BYTES:
        write(location, [memoryview(part) for part in parts], False)
    elif location.is_s3:
        from splatflow.storage.upload import Upload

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


def copy(source: "Location", target: "Location") -> None:
    if source.protocol == target.protocol:
        retried(lambda: filesystem(source).cp_file(source.url, target.url))
    else:
        concatenate([Span(source, 0, source.existing().size)], target)


def names(location: "Location") -> list[str]:
    if location.is_http:
        return []
    system = filesystem(location)
    own = system._strip_protocol(location.url)
    listed = (path.rstrip("/") for path in retried(lambda: system.ls(location.url, detail=False)))
    return [path.rpartition("/")[2] for path in listed if path != own]


def files(location: "Location") -> dict[str, int]:
    system = filesystem(location)
    prefix = system._strip_protocol(location.url) + "/"
    found = retried(lambda: system.find(location.url, detail=True))
    return {
        path.removeprefix(prefix): info["size"]
        for path, info in found.items()
        if path.startswith(prefix) and not path.endswith("/")
    }


def glob(location: "Location") -> list[str]:
    system = filesystem(location)
    return [system.unstrip_protocol(path) for path in retried(lambda: system.glob(location.url))]


def remove(location: "Location") -> None:
    system = filesystem(location)
    remove_files(location, retried(lambda: system.find(location.url)))


def remove_files(location: "Location", paths: Sequence[str]) -> None:
    system = filesystem(location)
    # `rm` would read brackets in a name as a pattern.
    odd = {path for path in paths if any(mark in path for mark in "*?[")}
    for path in odd:
        retried(partial(system.rm_file, path))
    if plain := [path for path in paths if path not in odd]:
        retried(lambda: system.rm(plain))


def _web() -> Any:
    from splatflow.storage import web

    return web
