"""The viewers: published npm packages, which a page loads from a CDN or from a local copy."""

import json
from contextlib import suppress
from typing import NamedTuple

from splatflow.core.errors import SplatflowError, warn
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location


class Package(NamedTuple):
    name: str
    version: str
    folder: str
    """The part of it that a browser loads."""
    script: str
    style: str

    @property
    def cdn(self) -> str:
        return f"https://cdn.jsdelivr.net/npm/{self.name}@{self.version}/{self.folder}/"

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


SUPERSPLAT = Package("@playcanvas/supersplat-viewer", "1.44.0", "public", "index.js", "index.css")
CESIUM = Package(
    "cesium", "1.148.0", "Build/Cesium", "Cesium.js", "Widgets/CesiumWidget/CesiumWidget.css"
)
