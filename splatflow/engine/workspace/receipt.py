"""An output's list of the files that it put beside its name, with their fingerprints.

Only a file that is listed, and still the same, may be replaced or removed without being named.
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from splatflow.core.errors import SplatflowError
from splatflow.core.tokens import digest
from splatflow.core.wording import listed_paths
from splatflow.storage.address import DeniedError, MissingError
from splatflow.storage.fingerprints import checksum, fingerprints, has_crc, is_same
from splatflow.storage.location import Location

ENDING = ".splatflow-files"
# A name may have 255 bytes, and a hidden one that is made of it adds some.
_LONGEST_NAME_BYTES = 200
# File managers leave these in any folder that they show.
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def hidden_name(name: str, ending: str) -> str:
    return f".{name if len(os.fsencode(name)) <= _LONGEST_NAME_BYTES else digest(name)}{ending}"


def entries_of(paths: Iterable[str]) -> list[str]:
    """Return the files and folders at the top of these paths."""
    return sorted({path.partition("/")[0] for path in paths})


class Receipt:
    def __init__(self, folder: Location, output: str, title: str = "") -> None:
        self._folder, self._output, self._title = folder, output, title or str(folder / output)
        self.name = hidden_name(output, ENDING)
        self._checksums: dict[tuple[str, str], str] = {}

    def read(self) -> dict[str, str] | None:
        """Return the fingerprints by path, or None if there is no receipt."""
        return _read(self._folder / self.name)

    def write(self, files: Mapping[str, str], folder: Location | None = None) -> int:
        text = json.dumps(dict(sorted(files.items())), indent=0) + "\n"
        return ((folder or self._folder) / self.name).write(text.encode())

    def check(self, names: Sequence[str], listed: Mapping[str, str]) -> None:
        """Refuse those of these files and folders that hold anything but what is `listed`."""
        known = set(entries_of(listed))
        if strangers := [self._folder / name for name in names if name not in known]:
            self._refuse(strangers, "nothing shows that it wrote {}")
        by_crc = any(map(has_crc, listed.values()))
        now = fingerprints(self._folder, names, by_crc, self._checksum)
        files = {
            path: self._folder / path for path in now if path.rpartition("/")[2] not in _LITTER
        }
        if added := [file for path, file in files.items() if path not in listed]:
            self._refuse(added, "it did not write {}")
        if changed := [
            at for path, at in files.items() if not is_same(at, now[path], listed[path])
        ]:
            self._refuse(changed, "something else has changed {}")
        for other in self._namesakes() if names else ():
            if shared := sorted(now.keys() & (_read(self._folder / other) or {}).keys()):
                whose = self._folder / other[1 : -len(ENDING)]
                self._refuse([self._folder / path for path in shared], f"{whose} lists {{}} too")

    def _namesakes(self) -> list[str]:
        """Return the receipts of outputs such as `h.r16`, whose layers are named like `h.png`'s."""
        stem = f".{os.path.splitext(self._output)[0]}."
        with suppress(DeniedError):
            names = set(self._folder.names()) - {self.name}
            return sorted(name for name in names if name.startswith(stem) and name.endswith(ENDING))
        return []

    def _checksum(self, file: Location, by_crc: bool) -> str:
        """A run checks before its work and again after it, and need read each file only once."""
        if (key := (file.url, file.existing().version)) not in self._checksums:
            self._checksums[key] = checksum(file, by_crc)
        return self._checksums[key]

    def _refuse(self, files: Sequence[Location], cause: str) -> None:
        it, is_ = ("it", "is") if len(files) == 1 else ("them", "are")
        raise SplatflowError(
            f"{listed_paths(files)} {is_} in the way of {self._title}, and "
            f"{cause.replace('{}', it)}. Even --overwrite replaces only the path that you name, "
            f"and files that are still as that output wrote them. Move or delete {it}, or write "
            "somewhere else."
        )


def _read(file: Location) -> dict[str, str] | None:
    if file.is_local and not os.path.isfile(file.url):
        return None
    try:
        listed = json.loads(file.read()).items()
    except (MissingError, DeniedError):
        return None
    except (json.JSONDecodeError, UnicodeError, AttributeError, RecursionError):
        return {}
    # It may have come with a download, so nothing in it leads out of its folder.
    return {
        path: str(fingerprint)
        for path, fingerprint in listed
        if (top := path.partition("/")[0]).strip(".") and top == os.path.basename(top)
    }
