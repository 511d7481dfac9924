"""Follow the references in an asset, but only to where the user expects it to read."""

import base64
import functools
import hashlib
import os
import posixpath
import re
import stat
import sys
import unicodedata
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar
from urllib.parse import unquote, unquote_to_bytes, urljoin, urlsplit

from splatflow.core.arguments import switch
from splatflow.core.errors import UNPRINTABLE, SplatflowError, printable
from splatflow.core.text import with_slashes
from splatflow.formats.damage import MALFORMED, DamagedError, explained, inflated
from splatflow.formats.sniff import GZIP_MAGIC
from splatflow.lod.sources.memory import Ledger
from splatflow.storage.address import MissingError, Stat, redact
from splatflow.storage.location import Location
from splatflow.storage.origin import ANY_ORIGIN, Origin

_Found = TypeVar("_Found")

# Two letters at least, since one is a Windows drive.
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:(?=/)")
_FOLLOWED_SCHEMES = ("http", "https", "s3", "gs", "az", "abfs", "file")
_FIRST_REQUEST_BYTES = 4_000_000
_PEEKED_BYTES = 2**16
# Opening a pipe would otherwise block until something writes to it.
_READ_WITHOUT_WAITING = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


@dataclass(frozen=True)
class Access:
    """Where an asset may read: the disk if it is on disk, or else its own origin."""

    root: Location
    hosts: frozenset[str] = frozenset()
    local_files: bool = False
    visit: uuid.UUID = field(default_factory=uuid.uuid4, repr=False)
    """Keeps one audit from using the redirects that another met."""

    @classmethod
    def to(cls, root: Location, hosts: Iterable[str] = (), local_files: bool = False) -> "Access":
        allowed = frozenset(host.lower() for host in ([hosts] if isinstance(hosts, str) else hosts))
        local_files = switch("allow_local_files", local_files)
        return cls(replace(root, redirects_to=allowed), allowed, local_files)

    def candidates(self, base: str, uri: str) -> Iterator[Location]:
        """Yield what a URI in the file at `base` means, then what its author may have meant."""
        uri = with_slashes(uri)
        if UNPRINTABLE.search(uri) or not uri:
            raise DamagedError("is not a valid address")
        referrer, is_http = _referrer(base)
        if uri[:5].lower() == "file:":
            if not (referrer.is_local or self.local_files):
                raise DamagedError(
                    "is a local file, which a remote asset may read only with --allow-local-files"
                )
            host, uri = urlsplit(uri)[1:3]
            uri = re.sub("^/(?=[A-Za-z]:)", "", uri)
            if host not in ("", "localhost"):
                self._check_origin(f"file://{host}")
                uri = f"//{host}{uri}"
            yield Location(os.path.normpath(unquote(uri)))
        elif _SCHEME.match(uri) or uri.startswith("//") or is_http:
            if is_http and not _SCHEME.match(uri) and (moved := _moved(self, base)):
                yield self._remote(Location(moved), uri)
            # A server that signs the link of each file serves the next only under the old address.
            yield self._remote(referrer, uri)
        else:
            path = path_of(uri)
            yield _beside(referrer, path)
            forms = (unicodedata.normalize(form, path) for form in ("NFC", "NFD"))
            for other in dict.fromkeys((*forms, uri)):
                if other != path:
                    yield _beside(referrer, other)

    def key_of(self, address: str) -> str:
        """Return text that tells one file from another, and holds no token or password."""
        if Location(address).is_local:
            address, home = os.path.realpath(address), os.path.realpath(self.root.url)
            return address.removeprefix(os.path.join(os.path.dirname(home), ""))
        path, _, query = address.partition("?")
        home, _, inherited = self.root.url.partition("?")
        mark = f"?{hashlib.sha256(query.encode()).hexdigest()[:12]}" * (query != inherited)
        return redact(path.removeprefix(home.rpartition("/")[0] + "/")) + mark

    def _remote(self, referrer: Location, uri: str) -> Location:
        if _SCHEME.match(uri):
            url = uri
        else:
            url = urljoin(referrer.url, uri) if referrer.is_http else f"https:{uri}"
        target = Location(url)
        if target.is_local or "::" in urlsplit(url).path:
            raise DamagedError("is not a valid address")
        if Origin.of(url) != Origin.of(referrer.url):
            self._check_origin(url)
        if target.is_http:
            url = url.partition("#")[0]
            # Viewers hand a tileset's query, often a token, on to its tiles.
            if "?" in referrer.url and Origin.of(url) == Origin.of(referrer.url):
                url = _with_query(url, urlsplit(referrer.url).query)
        return self.at(url)

    def at(self, url: str) -> Location:
        """The user's headers may hold a token, so only an origin that the user named gets them."""
        origin = Origin.of(url)
        is_named = origin == Origin.of(self.root.url) or origin.is_among(self.hosts, "https")
        return Location(url, redirects_to=self.hosts, gets_headers=is_named)

    def _check_origin(self, url: str) -> None:
        origin = Origin.of(url)
        if not origin.scheme:
            raise DamagedError("is not a valid address")
        if not self.root.is_local and origin == Origin.of(self.root.url):
            return
        # Without a host, a back end such as local:// or zip:// would reach the disk.
        if origin.scheme not in _FOLLOWED_SCHEMES or not origin.host:
            raise DamagedError(f"uses the scheme {origin.scheme}, which is not followed")
        if ANY_ORIGIN not in self.hosts and not origin.is_among(self.hosts):
            raise DamagedError(
                "is at another origin, which is read only with "
                f"--allow-host {printable(origin.authority)}"
            )


@functools.lru_cache(16)
def _referrer(address: str) -> tuple[Location, bool]:
    """One file names thousands of others."""
    return Location(address), Location(address).is_http


_folder_of = functools.lru_cache(16)(os.path.dirname)


@functools.lru_cache(4096)
def _moved(access: Access, address: str) -> str:
    """Return the address to which a file's server redirects, or "". Its query stays at home."""
    found = access.at(address).stat()
    moved = found.moved_to if found else ""
    if moved and "?" in address and Origin.of(moved) == Origin.of(address):
        return _with_query(moved, urlsplit(address).query)
    return moved


class File(NamedTuple):
    """The place of a file that has been read, from which its references are followed."""

    access: Access
    address: str
    ledger: Ledger

    def claim(self, size: int, *, kept: bool = False) -> None:
        self.ledger.claim(size, kept=kept)

    def open(self, uri: str) -> tuple[bytes, "File"]:
        """Read what `uri` names, undoing gzip. The empty URI is this file itself."""
        if uri.startswith("data:"):
            return self._unpacked(_embedded(uri)), self
        places = self.access.candidates(self.address, uri) if uri else [self.access.root]
        place, data = self._first(places, self._read)
        self.ledger.bytes_read += len(data)
        self.ledger.files_read += 1
        try:
            return self._unpacked(data), File(self.access, place.url, self.ledger)
        except MALFORMED as error:
            raise explained(error) from None

    def follow(self, uri: str) -> tuple[bytes, "File"]:
        try:
            if not uri:
                raise DamagedError("is an empty address")
            return self.open(uri)
        except DamagedError as error:
            raise DamagedError(f"needs {name_of('', uri)}, which {error}") from None

    def size_of(self, uri: str) -> int:
        return self.locate(uri)[1].size

    def locate(self, uri: str) -> tuple[Location, Stat]:
        try:
            return self._first(self.access.candidates(self.address, uri), self._stat)
        except DamagedError as error:
            raise DamagedError(f"needs {name_of('', uri)}, which {error}") from None

    def peek(self, uri: str) -> tuple[str, int, int, Callable[[int, int], bytes]]:
        """Return a file's address, its size, its size as stored, and a reader of short spans."""
        place, found = self._first(self.access.candidates(self.address, uri), self._stat)
        if found.is_folder or (place.is_local and not os.path.isfile(place.url)):
            raise DamagedError("is a folder, a pipe or a device, and not a file")
        size = found.size

        @functools.lru_cache(2)
        def block(start: int) -> bytes:
            with self._as_damage(place):
                return place.read(start, min(start + _PEEKED_BYTES, size))

        def read(offset: int, length: int) -> bytes:
            first = offset - offset % _PEEKED_BYTES
            starts = range(first, min(offset + length, size), _PEEKED_BYTES)
            return b"".join(map(block, starts))[offset - first : offset - first + length]

        if read(0, 2) != GZIP_MAGIC:
            return place.url, size, size, read
        data, _ = self.open(uri)
        return place.url, len(data), size, lambda offset, length: data[offset : offset + length]

    def _first(
        self, places: Iterable[Location], attempt: Callable[[Location], _Found | None]
    ) -> tuple[Location, _Found]:
        """Try each place that a URI may mean. If none serves, the first refusal is the cause."""
        causes = []
        try:
            for place in places:
                try:
                    if (found := attempt(place)) is not None:
                        return place, found
                except DamagedError as error:
                    causes.append(str(error))
        except MALFORMED as error:
            raise explained(error) from None
        raise DamagedError(causes[0] if causes else "does not exist")

    def _stat(self, place: Location) -> Stat | None:
        with self._as_damage(place):
            return place.stat()

    def _read(self, place: Location) -> bytes | None:
        if place.is_local:
            return self._read_local(place.url)
        # Most tiles end inside the first request, which saves asking for their size.
        with self._as_damage(place):
            try:
                data = place.read(0, _FIRST_REQUEST_BYTES)
            except MissingError:
                return None
            size = len(data) if len(data) < _FIRST_REQUEST_BYTES else place.existing().size
        self.claim(2 * size, kept=True)
        with self._as_damage(place):
            return data if size == len(data) else place.read(0, size)

    def _read_local(self, path: str) -> bytes | None:
        """Four system calls, where `Location` makes nine: a quarter of a small tile's cost."""
        try:
            descriptor = os.open(path, _READ_WITHOUT_WAITING)
            try:
                found = os.fstat(descriptor)
                if not stat.S_ISREG(found.st_mode):
                    raise DamagedError("is a folder, a pipe or a device, and not a file")
                self.claim(found.st_size, kept=True)
                data = os.read(descriptor, found.st_size)
                while len(data) < found.st_size and (
                    more := os.read(descriptor, found.st_size - len(data))
                ):
                    data += more
                return data
            finally:
                os.close(descriptor)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise DamagedError(f"cannot be read: {error.strerror}") from None

    def _unpacked(self, data: bytes) -> bytes:
        return inflated(data, lambda size: self.claim(size, kept=True))

    @contextmanager
    def _as_damage(self, place: Location) -> Iterator[None]:
        try:
            yield
        except SplatflowError as error:
            cause = str(error).removeprefix(f"Cannot read {place}: ").replace(str(place), "it")
            if moved := re.search(r"redirects to another origin, (.*)\.$", cause):
                cause += f" To follow it, pass --allow-host {moved[1]}"
            elif not place.is_local and place != self.access.root:
                # If the server has gone, stop here: waiting out every tile would take hours.
                self.access.root.existing()
            raise DamagedError(f"cannot be read: {cause.rstrip('.')}") from None


@contextmanager
def refusals_naming(name: str) -> Iterator[None]:
    """Put a file's name before a codec's refusal, and let its damage pass as `DamagedError`."""
    try:
        yield
    except MALFORMED as error:
        ours = explained(error)
        raise ours if isinstance(ours, DamagedError) else refusal_naming(name, ours) from None


def refusal_naming(name: str, error: SplatflowError) -> SplatflowError:
    return error if name in str(error) else SplatflowError(f"Cannot audit {name}: {error}")


def path_of(uri: str) -> str:
    return unquote(uri.partition("#")[0].partition("?")[0])


def suffix_of(uri: str) -> str:
    _, dot, ending = ("" if uri.startswith("data:") else path_of(uri)).rpartition(".")
    return f".{ending.lower()}" if dot and "/" not in ending else ""


def name_of(referrer: str, uri: str) -> str:
    """Return what to call a file: its path from the root's folder, with no query or password."""
    if uri.startswith("data:"):
        return f"{referrer} (embedded)".strip()
    path = path_of(with_slashes(uri))
    if _SCHEME.match(path):
        return printable(redact(path))
    joined = path if path.startswith("/") else referrer[: referrer.rfind("/") + 1] + path
    return printable(redact(joined) if _SCHEME.match(referrer) else posixpath.normpath(joined))


def _beside(referrer: Location, path: str) -> Location:
    if referrer.is_local:
        if sys.getfilesystemencoding() == "ascii":
            # Under a bare C locale, names on disk are still UTF-8.
            path = os.fsdecode(path.encode())
        joined = os.path.normpath(os.path.join(_folder_of(referrer.url), path))
        # An escaped pair of slashes would name a network share on Windows.
        if "\0" in path or path.replace("\\", "/").startswith("//"):
            raise DamagedError("is not a valid address")
        return Location(joined)
    scheme, _, rest = referrer.url.partition("://")
    bucket, _, key = rest.partition("/")
    joined = posixpath.normpath(posixpath.join("/", posixpath.dirname(key), path))
    return Location(f"{scheme}://{bucket}/{joined.lstrip('/')}")


def _with_query(url: str, inherited: str) -> str:
    path, _, query = url.partition("?")
    own = [pair for pair in query.split("&") if pair]
    keys = {pair.partition("=")[0] for pair in own}
    added = [pair for pair in inherited.split("&") if pair.partition("=")[0] not in keys]
    return f"{path}?{'&'.join(own + added)}"


def _embedded(uri: str) -> bytes:
    header, _, body = uri.partition(",")
    try:
        data = unquote_to_bytes(body)
        return base64.b64decode(data + b"==") if header.endswith(";base64") else data
    except ValueError:
        raise DamagedError("is not valid base64") from None
