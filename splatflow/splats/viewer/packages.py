"""The viewers: published npm packages, which a page loads from a CDN or from a local copy."""

import base64
import hashlib
import json
from contextlib import suppress
from typing import NamedTuple

from splatflow.core.errors import SplatflowError, warn
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location

CDN = "https://cdn.jsdelivr.net/npm/"

Links = dict[str, dict[str, str]]
"""The `url` of each file that a page loads, by name, with its `integrity` if that is known."""


class Copy(NamedTuple):
    """A package that the user has installed."""

    folder: Location
    files: dict[str, Location]
    """Those that a page loads."""
    hashes: dict[str, str]
    """There are none for another version."""

    def links(self, start: str) -> Links:
        return _links(start, self.hashes) or {name: {"url": start + name} for name in self.files}


class Package(NamedTuple):
    name: str
    version: str
    folder: str
    """The part of it that a browser loads, with a slash at its end."""
    entries: tuple[str, ...]
    """The files that the page itself runs."""
    hashes: dict[str, str]
    """The SHA-256 in base64 of each file that a page may take from the CDN."""

    @property
    def cdn(self) -> str:
        return f"{CDN}{self.name}@{self.version}/{self.folder}"

    def cdn_links(self) -> Links:
        return _links(self.cdn, self.hashes)

    def copy_in(self, given: PathLike) -> Copy:
        """Return the package that is the given folder, or is installed in it."""
        start, install = Location.of(given), f"`npm install {self.name}@{self.version}`"
        for at in (start, start / self.name, start / "node_modules" / self.name):
            if (version := self._version_at(at)) is None:
                continue
            if version != self.version:
                warn(f"{at} is version {version:.20}; pages are made for {self.version}.")
            hashes = self.hashes if version == self.version else {}
            files = {name: at / (self.folder + name) for name in hashes or self.entries}
            for name, digest in hashes.items():
                if not files[name].exists() or _digest(files[name].read()) != digest:
                    raise SplatflowError(
                        f"{files[name]} is missing, cut short or altered. Remove {at} and run "
                        f"{install} again, or leave out --viewer to load it from a CDN."
                    )
            return Copy(at / self.folder.rstrip("/") if self.folder else at, files, hashes)
        raise SplatflowError(
            f"There is no copy of {self.name} in {start}. Run {install} there, or leave out "
            "--viewer to load it from a CDN."
        )

    def _version_at(self, root: Location) -> str | None:
        with suppress(ValueError, LookupError, TypeError):
            described = json.loads((root / "package.json").read())
            if described["name"] == self.name and (root / (self.folder + self.entries[0])).exists():
                return str(described["version"])
        return None


def _links(start: str, hashes: dict[str, str]) -> Links:
    return {
        name: {"url": start + name, "integrity": f"sha256-{digest}"}
        for name, digest in hashes.items()
    }


def _digest(data: bytes) -> str:
    return base64.b64encode(hashlib.sha256(data).digest()).decode()


SUPERSPLAT = Package(
    "@playcanvas/supersplat-viewer",
    "1.44.0",
    "public/",
    ("index.js", "index.css"),
    {
        "index.js": "IdCJhSEaKOw8nU9v6RsFGUX8PQ03AFTPAT3iKCw9Efw=",
        "index.css": "NBsdPq8g9QN7ldTU87wq4SLPPdVdHadYJwBd5cku7yY=",
    },
)
CESIUM = Package(
    "cesium",
    "1.148.1",
    "Build/Cesium/",
    ("Cesium.js", "Widgets/CesiumWidget/CesiumWidget.css"),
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
SPARK = Package(
    "@sparkjsdev/spark",
    "2.4.0",
    "dist/",
    ("spark.module.js",),
    {"spark.module.js": "Wuhqs11M62VdtIbcwzYpl3W7MUwoDX5bOfZORTn44Ok="},
)
_THREE_HASHES = {
    "build/three.module.js": "OShdOdNcwiANb3AqTs3XIonukF/cR+/ugjs7JUIh4l0=",
    "build/three.core.js": "0bOZCIQjhncbp06jJK8eDpd4+cNmepX7LkvvBwOFGac=",
    "examples/jsm/postprocessing/Pass.js": "REtAnCNerZhok8Ry5yDaG3eaVphcfRCyeceUS1K9YcU=",
}
THREE = Package("three", "0.188.0", "", tuple(_THREE_HASHES), _THREE_HASHES)
