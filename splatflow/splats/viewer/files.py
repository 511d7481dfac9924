"""The files of an output: its first, and those that can be reached from it by name.

A folder may hold more than the output, so its other files are not for the server to give.
"""

import json
import posixpath
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import unquote

from splatflow.core.errors import SplatflowError
from splatflow.storage.location import Location

_TEXT = rb'"(?:[^"\\]|\\.){1,4096}"'
# In 3D Tiles and glTF, and then in SOG and .rad. Binary formats hold their JSON as it is.
_NAMING = re.compile(
    rb'"(?:uri|url|schemaUri|environment|filenames?|files)"\s*:\s*(\[[^]]*]|%s)' % _TEXT
)
_BINARIES = ".gltf", ".glb", ".b3dm", ".i3dm", ".cmpt", ".subtree"
_LONGEST_RAD_HEADER = 2**20  # Spark reads no more.
_COORDINATE = re.compile(r"\{(?:level|x|y|z)}")


class Files:
    """Paths are from `folder`, with forward slashes."""

    def __init__(self, folder: Location, first: str) -> None:
        self._folder, self._paths, self._unread = folder, {first}, [first]
        self._patterns: set[str] = set()
        self._lock = threading.Lock()

    def find(self, path: str) -> Location | None:
        """Return a file of the output, or None."""
        with self._lock:
            while not (found := self._has(path)) and self._unread:
                self._read(self._unread.pop())
            # A tile may name its textures. Reading all for that would take long, so it waits.
            if found and path.lower().endswith(_BINARIES):
                self._read(path)
        return self._folder / path if found else None

    def _has(self, path: str) -> bool:
        return path in self._paths or any(re.fullmatch(each, path) for each in self._patterns)

    def _read(self, source: str) -> None:
        for name in _names(self._folder / source):
            for spelling in {name, unquote(name.partition("?")[0])}:
                path = posixpath.normpath(posixpath.join(posixpath.dirname(source), spelling))
                if not stays_inside(path) or path in self._paths:
                    continue
                if _COORDINATE.search(path):
                    self._patterns.add("[0-9]+".join(map(re.escape, _COORDINATE.split(path))))
                    continue
                self._paths.add(path)
                self._unread += [path] * path.lower().endswith(".json")


def stays_inside(path: str) -> bool:
    """Whether a path names something below a folder, on Windows too."""
    return not re.search(r"[\\:\0]", path) and not {"", ".", ".."} & set(path.split("/"))


def _names(file: Location) -> Iterator[str]:
    with suppress(SplatflowError):
        is_rad = file.name.lower().endswith(".rad")
        data = file.read(0, _LONGEST_RAD_HEADER) if is_rad else file.read()
        for value in _NAMING.findall(data):
            for text in re.findall(_TEXT, value):
                with suppress(ValueError):
                    yield json.loads(text)
        # Instances may end in the name of their model, in place of the model.
        if data[:4] == b"i3dm" and not any(data[28:32]):
            tables = sum(int.from_bytes(data[at : at + 4], "little") for at in range(12, 28, 4))
            yield data[32 + tables :].decode(errors="replace").rstrip(" \0")
