"""Ranges of a file over HTTP, from servers that serve ranges and from those that do not.

Not fsspec's `cat_file`, which takes the whole body from a server that ignores ranges.
"""

import asyncio
import os
import re
import tempfile
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import IO, Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import fsspec.asyn

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import MIB, MOST_UNPACKED_RATIO, most_unpacked
from splatflow.storage import connection
from splatflow.storage.address import Address, Stat, explain, temporary_folder
from splatflow.storage.origin import Origin
from splatflow.storage.retry_after import RetryAfterError, refusal_to_wait, seconds_asked

MOST_REDIRECTS = 10
# Without ranges, a read this far in is served from a copy on disk, not by skipping the start again.
LONGEST_SKIP = 4 * MIB
COPY_IDLE_SECONDS = 60

_WHOLE, _PAST_THE_END = 200, connection.PAST_THE_END
_REDIRECTS = (301, 302, 303, 307, 308)
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)")


def stat(location: Address) -> Stat:
    found: Stat = _request(location, _describe)
    return found


def read(location: Address, start: int, stop: int | None) -> bytes | bytearray:
    """A server may send less of a range than was asked for, so the rest is asked for in turn."""
    data, version = bytearray(), ""
    while True:
        reply: _Reply | _Copy = _request(location, _read, start + len(data), stop)
        if isinstance(reply, _Copy):
            return reply.read(location, start, stop)
        if data and reply.data and reply.version != version:
            raise location.changed()
        if data:
            data += reply.data
        else:
            data, version = reply.data, reply.version
        if reply.is_last:
            return data


class _Reply(NamedTuple):
    data: bytearray
    version: str = ""
    is_last: bool = True


@dataclass
class _Copy:
    """A whole file in a nameless temporary file, which goes when nobody has read it for a while."""

    key: tuple[str, str]
    file: IO[bytes] | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)
    timer: threading.Timer | None = None

    def read(self, location: Address, start: int, stop: int | None) -> bytes:
        with self.lock:
            if self.timer:
                self.timer.cancel()
            self.file = self.file or _request(location, _download)
            self.file.seek(start)
            data = self.file.read(-1 if stop is None else stop - start)
            self.timer = threading.Timer(COPY_IDLE_SECONDS, self.close)
            self.timer.daemon = True
            self.timer.start()
            return data

    def close(self) -> None:
        with self.lock:
            _copies.pop(self.key, None)
            if self.file:
                self.file.close()
            self.file = None


_copies: dict[tuple[str, str], _Copy] = {}


def _request(location: Address, handler: Any, *args: Any) -> Any:
    system = connection.filesystem(location)
    return connection.retried(
        lambda: fsspec.asyn.sync(system.loop, handler, system, location, *args)
    )


async def _describe(system: Any, location: Address) -> Stat:
    # Not HEAD, for which a signed URL is not signed.
    async with _answer(system, location, 0, 1) as response:
        size = stated = _size(response)
        if response.status == _PAST_THE_END and size:
            raise _wrong_range(location)
        if response.status != _WHOLE:
            await response.read()  # So that the connection can be used again.
        elif size is None or _is_packed(response):
            size = sum([len(part) async for part in _content(location, response)])
        if size is None:
            raise SplatflowError(f"The server of {location} does not tell its size. Download it.")
        moved_to = (
            str(response.url) if response.url != _encoded(location.url).with_user(None) else ""
        )
        return Stat(size, 0.0, False, f"{stated or size}-{_stamp(response)}", moved_to)


async def _read(system: Any, location: Address, start: int, stop: int | None) -> _Reply | _Copy:
    async with _answer(system, location, start, stop) as response:
        data, position = bytearray(), 0
        if response.status == _PAST_THE_END:
            return _Reply(data)
        size = _size(response)
        version = f"{size}-{_stamp(response)}"
        if response.status != _WHOLE:
            match = _CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
            position = int(match[1]) if match and match[1] else -1
            if not 0 <= position <= start:
                raise _wrong_range(location)
        elif start > LONGEST_SKIP:
            key = location.url, version
            return _copies.setdefault(key, _Copy(key))
        async for part in _content(location, response):
            data += part[max(0, start - position) : None if stop is None else stop - position]
            position += len(part)
            if stop is not None and position >= stop:
                return _Reply(data, version)
        is_last = response.status == _WHOLE or (size is not None and position >= size)
        if not (data or is_last):
            raise _wrong_range(location)
        return _Reply(data, version, is_last)


def _wrong_range(location: Address) -> SplatflowError:
    return SplatflowError(f"The server of {location} sent a wrong range. Download it.")


async def _download(system: Any, location: Address) -> IO[bytes]:
    folder = temporary_folder()
    file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    try:
        async with _asked(system, location, None) as response:
            async for part in _content(location, response):
                try:
                    file.write(part)
                except OSError as error:
                    raise explain(error, f"download {location} to {folder}{os.sep}") from None
    except BaseException:
        file.close()
        raise
    return file


async def _content(location: Address, response: Any) -> AsyncIterator[bytes]:
    size = 0
    async for part in response.content.iter_chunked(MIB):
        size += len(part)
        if size > most_unpacked(response.content.total_raw_bytes):
            raise SplatflowError(
                f"{location} is sent compressed, and unpacks to over {MOST_UNPACKED_RATIO} times "
                "its size. Download it."
            )
        yield part


@asynccontextmanager
async def _answer(
    system: Any, location: Address, start: int, stop: int | None
) -> AsyncIterator[Any]:
    """Yield the response for a range. A file that is stored compressed comes whole and unpacked."""
    async with _asked(system, location, f"{start}-{'' if stop is None else stop - 1}") as response:
        is_packed = _is_packed(response)
        if response.status == _PAST_THE_END and start:
            async with _asked(system, location, "0-0") as first:
                is_packed = _is_packed(first)
        if not is_packed:
            yield response
            return
    async with _asked(system, location, None) as response:
        yield response


@asynccontextmanager
async def _asked(system: Any, location: Address, span: str | None) -> AsyncIterator[Any]:
    """Ask for a range or for all, follow redirects, and yield a response that is no error."""
    import aiohttp

    limits = {"sock_connect": connection.CONNECT_SECONDS, "sock_read": connection.SILENCE_SECONDS}
    ours = {"Accept-Encoding": "identity", **({"Range": f"bytes={span}"} if span else {})}
    url, waited = location.url, 0.0
    for _ in range(MOST_REDIRECTS):
        # Headers that the user configured may hold a token, which is for this origin alone.
        gets_headers = location.redirected(url).gets_headers
        sender = (
            system if gets_headers else connection.filesystem(replace(location, gets_headers=False))
        )
        session = await sender.set_session()
        options = {"timeout": aiohttp.ClientTimeout(**limits), "proxy": _proxy_for(url)}
        options |= system.kwargs if gets_headers else {}
        headers = {**dict(options.pop("headers", {})), **ours}
        options |= {"headers": headers, "allow_redirects": False, "auto_decompress": not span}
        try:
            response = await session.get(_encoded(url), **options)
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError, ValueError) as error:
            cause = "its certificate is not trusted" if isinstance(error, OSError) else None
            raise connection.RefusedError(cause or "it is not a valid HTTP address", 0) from None
        async with response:
            if response.status not in _REDIRECTS:
                _check_status(response)
                _check_unchanged(location, response)
                yield response
                return
            url = urljoin(url, response.headers.get("Location", ""))
        if not location.may_redirect(url):
            raise SplatflowError(f"{location} redirects to another origin, {Origin.of(url)}.")
        asked = seconds_asked(response.headers)
        waited += asked
        if refusal := refusal_to_wait(waited):
            raise connection.RefusedError(refusal, response.status)
        await asyncio.sleep(asked)
    raise SplatflowError(f"{location} redirects more than {MOST_REDIRECTS} times.")


def _check_status(response: Any) -> None:
    status, reason = response.status, f"HTTP {response.status} {response.reason or ''}".rstrip()
    if status in (404, 410):
        raise FileNotFoundError(reason)
    if status in (401, 403):
        advice = "Check that the link is public and has not expired"
        raise connection.RefusedError(f"access was denied ({reason}). {advice}", status)
    if status == 400 or (connection.is_refusal(status) and status != _PAST_THE_END):
        raise connection.RefusedError(reason, status)
    if status >= 300 and status != _PAST_THE_END:
        raise RetryAfterError(reason, seconds_asked(response.headers))


def _check_unchanged(location: Address, response: Any) -> None:
    if location.pin and response.status != _PAST_THE_END:
        size = _size(response) or location.pin.stat.size
        if f"{size}-{_stamp(response)}" != location.pin.stat.version:
            raise location.changed()


def _encoded(url: str) -> Any:
    """Leave a query's escapes as they are, since a signature covers them."""
    from yarl import URL

    address, mark, query = url.partition("#")[0].partition("?")
    return URL(f"{URL(address)}{mark}{quote(query, safe='%/:=&?~+!$,;@()*[]')}", encoded=True)


def _proxy_for(url: str) -> str | None:
    """Not aiohttp's `trust_env`, which also sends the passwords in .netrc."""
    proxies = getproxies()
    proxy = proxies.get(urlsplit(url).scheme) or proxies.get("all")
    if not proxy or proxy_bypass(Origin.of(url).authority):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_packed(response: Any) -> bool:
    return response.headers.get("Content-Encoding", "").lower() in ("gzip", "deflate", "br", "zstd")


def _size(response: Any) -> int | None:
    header = "Content-Length" if response.status == _WHOLE else "Content-Range"
    stated = response.headers.get(header, "").rpartition("/")[2]
    if response.status == _PAST_THE_END and not stated:
        return 0
    return int(stated) if stated.isdecimal() else None


def _stamp(response: Any) -> str:
    return str(response.headers.get("ETag") or response.headers.get("Last-Modified"))
