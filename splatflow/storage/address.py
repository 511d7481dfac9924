"""Paths and URLs, and the messages for failures to reach them.

No message holds a URL's password or query.
"""

import errno
import os
import re
import tempfile
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self
from urllib.parse import quote, unquote, urlsplit

from splatflow.core.errors import SplatflowError
from splatflow.storage.origin import ANY_ORIGIN, Origin

PathLike = str | os.PathLike[str]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_PASSWORD = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*", re.IGNORECASE)
_KEYS_IN_BUCKET_URL = re.compile(r"(s3a?|gs|gcs)://([^/]*[:@]|.*\?.*=)", re.IGNORECASE)


class MissingError(SplatflowError):
    """A file that should be there is not."""


class DeniedError(SplatflowError):
    """Access was denied. Where listing is, a missing file is too."""


class Stat(NamedTuple):
    size: int
    modified: float
    is_folder: bool
    version: str = ""
    """Changes when the content does."""
    moved_to: str = ""
    """The URL to which a web server redirected."""


class Pin(NamedTuple):
    stat: Stat
    host: str
    """Another host may hold a copy of a local file, which has a time of its own."""


def redact(text: str) -> str:
    """Remove passwords and signed queries from any URLs in `text`."""
    return _QUERY.sub(r"\1", _PASSWORD.sub("", text)) if "://" in text else text


def explain(error: OSError, action: str) -> SplatflowError:
    """Word a failure of storage. `action` reads like "write city.ply"."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        cause = "the disk is full. Free some space, or put the output or --scratch on another disk"
    elif error.errno == errno.EFBIG:
        cause = "the file is too large for this disk or for the limit on file sizes"
    else:
        cause = redact(error.strerror or str(error) or type(error).__name__).rstrip(".")
    kinds = {FileNotFoundError: MissingError, PermissionError: DeniedError}
    kind = kinds.get(type(error), SplatflowError)
    return kind(f"Cannot {action}: {cause}.")


@dataclass(frozen=True, repr=False)
class Address:
    """An absolute path or a URL. It pickles, so tasks can take it to a worker."""

    url: str
    label: str = field(default="", compare=False)
    """The name that the user gave, for messages."""
    redirects_to: frozenset[str] = field(default=frozenset([ANY_ORIGIN]), compare=False)
    """The other origins to which an HTTP redirect may lead."""
    pin: "Pin | None" = field(default=None, compare=False)
    """What an input was when it was opened. Reading anything else there is an error."""
    gets_headers: bool = field(default=True, compare=False)
    """False at an origin that a redirect led to, since the user's headers may hold a token."""
    if_missing: str = field(default="", compare=False)
    """Says why a file here may be gone."""

    @classmethod
    def of(cls, path: "PathLike | Self") -> Self:
        if isinstance(path, cls):
            return path
        text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
        if not isinstance(text, str) or not text or "\0" in text:
            raise SplatflowError(f"Expected a path or a URL, not {path!r:.80}.")
        if text.startswith("file://"):
            from urllib.request import url2pathname  # Slow to import.

            host, file = urlsplit(text)[1:3]
            text = url2pathname(file if host in ("", "localhost") else f"//{host}{file}")
        if _KEYS_IN_BUCKET_URL.match(text):
            raise SplatflowError(
                "A bucket's URL cannot hold keys or a query. Give keys and the endpoint in the "
                "environment: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
            )
        if _URL.match(text):
            return cls(text if "?" in text else text.rstrip("/"))
        return cls(os.path.abspath(os.path.expanduser(text)), os.path.normpath(text))

    def __str__(self) -> str:
        return self.label or redact(self.url.partition("?")[0] if self.is_http else self.url)

    def changed(self) -> SplatflowError:
        return SplatflowError(
            f"{self} has changed since it was opened, and its old and new content cannot be mixed. "
            "Run it again once the file is complete, or work on a copy."
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    @property
    def protocol(self) -> str:
        """The URL's scheme, or "" for a local path."""
        return self.url.partition("://")[0].lower() if _URL.match(self.url) else ""

    @property
    def is_local(self) -> bool:
        return "://" not in self.url or not self.protocol

    @property
    def is_http(self) -> bool:
        return self.protocol in ("http", "https")

    @property
    def is_s3(self) -> bool:
        return self.protocol in ("s3", "s3a")

    @property
    def name(self) -> str:
        if self.is_http:
            return unquote(urlsplit(self.url).path.rpartition("/")[2])
        return os.path.basename(self.url) if self.is_local else self.url.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        if self.is_local:
            label = self.label and os.path.normpath(os.path.join(self.label, os.pardir))
            return self._at(os.path.dirname(self.url), label)
        path, mark, query = self.url.partition("?") if self.is_http else (self.url, "", "")
        above = path.rpartition("/")[0] if path.count("/") > 2 else path
        return self._at(above + mark + query)

    def __truediv__(self, name: str) -> Self:
        """Append a relative path. Names from a file must first be checked for ".."."""
        if self.is_local:
            label = self.label and os.path.normpath(os.path.join(self.label, name))
            return self._at(os.path.normpath(os.path.join(self.url, name)), label)
        if self.is_http:
            path, mark, query = self.url.partition("?")
            return self._at(f"{path}/{quote(name)}{mark}{query}")
        return self._at(f"{self.url}/{name}")

    def may_redirect(self, url: str) -> bool:
        own, other = Origin.of(self.url), Origin.of(url)
        is_allowed = ANY_ORIGIN in self.redirects_to or other.is_among(self.redirects_to)
        return is_allowed or other == own or other.is_upgrade_of(own)

    def redirected(self, url: str) -> Self:
        """Return the address to which a server sent a request for this one."""
        stays = self.gets_headers and Origin.of(url) == Origin.of(self.url)
        return replace(self._at(url), gets_headers=stays)

    def _at(self, url: str, label: str = "") -> Self:
        return type(self)(url, label, self.redirects_to, None, self.gets_headers, self.if_missing)


def temporary_folder() -> str:
    # /tmp is often held in memory, where /var/tmp is on disk.
    if not {"TMPDIR", "TEMP", "TMP"} & os.environ.keys() and os.access("/var/tmp", os.W_OK):
        return "/var/tmp"
    return tempfile.gettempdir()
