"""The viewers: published npm packages, which a page loads from a CDN or from a local copy."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from splatflow.core.errors import SplatflowError, warn
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location

Links = dict[str, dict[str, str]]
"""The `url` of each file that a page loads, with its `integrity` if it comes from elsewhere."""


class Package(NamedTuple):
    name: str
    version: str
    folder: str
    """The part of it that a browser loads."""
    script: str
    style: str
    hashes: dict[str, str]
    """The SHA-256 in base64 of each file that a page may take from the CDN."""

    @property
    def cdn(self) -> str:
        return f"https://cdn.jsdelivr.net/npm/{self.name}@{self.version}/{self.folder}/"

    def cdn_links(self) -> Links:
        roles = {self.script: "script", self.style: "style"}
        return {
            roles.get(name, name): {"url": self.cdn + name, "integrity": f"sha256-{digest}"}
            for name, digest in self.hashes.items()
        }

    def own_links(self, url_of: Callable[[str], str]) -> Links:
        """For the user's copy, which may be of another version."""
        return {"script": {"url": url_of(self.script)}, "style": {"url": url_of(self.style)}}

    def copy_in(self, given: PathLike) -> Location:
        """Return `folder` of the package that is the given folder, or is installed in it."""
        start = Location.of(given)
        for at in (start, start / self.name, start / "node_modules" / self.name):
            with suppress(ValueError, LookupError, TypeError):
                described = json.loads((at / "package.json").read())
                if described["name"] == self.name and (at / self.folder / self.script).exists():
                    if (version := described["version"]) != self.version:
                        warn(f"{at} is version {version!s:.20}; pages are made for {self.version}.")
                    return at / self.folder
        raise SplatflowError(
            f"There is no copy of {self.name} in {start}. Run `npm install "
            f"{self.name}@{self.version}` there, or leave out --viewer to load it from a CDN."
        )


SUPERSPLAT = Package(
    "@playcanvas/supersplat-viewer",
    "1.44.0",
    "public",
    "index.js",
    "index.css",
    {
        "index.js": "IdCJhSEaKOw8nU9v6RsFGUX8PQ03AFTPAT3iKCw9Efw=",
        "index.css": "NBsdPq8g9QN7ldTU87wq4SLPPdVdHadYJwBd5cku7yY=",
    },
)
CESIUM = Package(
    "cesium",
    "1.148.1",
    "Build/Cesium",
    "Cesium.js",
    "Widgets/CesiumWidget/CesiumWidget.css",
    {
        "Cesium.js": "ZZO8VCZsgzXTQJAQoidKvTmQblxh0zXE0trYUVrod3g=",
        "Widgets/CesiumWidget/CesiumWidget.css": "0XfYq1GN2kg8QE7Oc0FCpRuiOJ8hFNJZ8gexd8CEAjQ=",
        "ThirdParty/basis_transcoder.wasm": "loSaJxm0MQCFM4Bhma1OUT71pfYyuH5FL7HuqWHVcw4=",
        "ThirdParty/draco_decoder.wasm": "OFwLGFO3sIsao8Kq+9WQuHb3TgQYFw47lSdnLb5mQCo=",
        "ThirdParty/wasm_splats_bg.wasm": "UwywaN3ZS3Jn2x4WkOvfzZTFUrKIbXk5hDiEHEKhoU0=",
        "Assets/Images/ion-credit.png": "chhwwUF+INJeLRuDToDGaQhBjkWdz3bJW/KZfcBzMok=",
        "Assets/approximateTerrainHeights.json": "NkZuLchPbBc7YJ/8cEvAIc2f2zPCh1cL9X5PVmtY5qY=",
    },
)
