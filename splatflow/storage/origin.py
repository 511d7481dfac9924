"""The origin of a URL: its scheme, host and port. What is meant for one is kept from all others."""

from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import urlsplit

ANY_ORIGIN = "*"

_USUAL_PORTS = {"http": 80, "https": 443}


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int | None

    @classmethod
    def of(cls, url: str) -> "Origin":
        try:
            parts = urlsplit(url)
            port = _USUAL_PORTS.get(parts.scheme) if parts.port is None else parts.port
        except ValueError:
            return cls("", "", -1)  # Unlike that of a local path too.
        return cls(parts.scheme, parts.hostname or "", port)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _USUAL_PORTS.get(self.scheme) else f"{host}:{self.port}"

    def is_among(self, names: Collection[str], scheme: str = "") -> bool:
        """A name is an origin, or a host and any port, which stand for `scheme` or else for all."""
        urls = (name if "://" in name else f"{scheme or self.scheme}://{name}" for name in names)
        return bool(self.host) and self in map(Origin.of, urls)

    def is_upgrade_of(self, other: "Origin") -> bool:
        return (other, self) == (("http", self.host, 80), ("https", other.host, 443))
