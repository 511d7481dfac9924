"""Which outputs a run has finished, so that the same command carries on after it stops."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from splatflow.core.errors import SplatflowError
from splatflow.core.tokens import digest
from splatflow.core.version import __version__
from splatflow.engine.workspace.claim import REFRESH_SECONDS
from splatflow.engine.workspace.inputs import listed_files
from splatflow.pipeline.paths import covers
from splatflow.pipeline.steps import Key, StepCall, Steps
from splatflow.splats.catalog.inputs import manifest_names
from splatflow.storage.address import Stat, redact
from splatflow.storage.location import Location
from splatflow.storage.requests import map_in_threads
from splatflow.storage.store_names import MANIFEST

_ROOT_FILES = (MANIFEST, *manifest_names())


def _root_file(location: Location) -> Stat | None:
    """Return the file, or that of a store or scene which is written last."""
    # A web server has no answer for the name of a folder.
    found = (
        None if location.is_http and location.name.lower().endswith(".zarr") else location.stat()
    )
    if (found and not found.is_folder) or not (found or location.is_http):
        return found
    return next(filter(None, ((location / name).stat() for name in _ROOT_FILES)), None)


def version_of(location: Location) -> str | None:
    """Return text that changes when a file, store or scene does, or None if it is absent."""
    found = _root_file(location)
    return found.version if found else None


def identities(steps: Steps) -> dict[Key, str]:
    """Return, for each step, a digest of all that decides its result."""
    found: dict[Key, str] = {}
    outputs = sum(step.is_final for step in steps.values())
    for key, step in steps.items():
        options = {
            name: value
            for name, value in sorted(step.options.items())
            if name not in (step.step.destination, step.step.reads)
        }
        written = {steps[output].destination for output in step.after}
        written |= {destination.parent for destination in written}
        files: list[object] = []
        also = map(step.options.get, step.step.also_reads.split())
        for path in [*step.reads, *(each for each in also if isinstance(each, str))]:
            files.append(redact(Location.of(path).url))
            with suppress(SplatflowError):
                for match in Location.of(path).matches():
                    if not any(covers(match.url, target) for target in written):
                        files.append((redact(match.url), version_of(match)))
                        # A remote file costs a request, and a lone output ends its run.
                        if match.is_local or outputs > 1:
                            files += map_in_threads(version_of, listed_files(match))
        needs = [found[need] for need in step.needs]
        found[key] = digest(repr((__version__, step.step.name, options, files, needs)))
    return found


class RunRecord:
    """The finished outputs of a pipeline, noted in a hidden folder beside one of them."""

    def __init__(self, outputs: list[StepCall]) -> None:
        first = min((step.destination for step in outputs), key=lambda place: place.url)
        self.folder = first.parent / f".pipeline-{digest(first.name)[:8]}.splatflow"
        self._entries: dict[str, dict[str, Any]] = {}
        self._last_alive = 0.0

    def read(self) -> None:
        for name in self.folder.names():
            file = self.folder / name
            if name.startswith("claim-") and (found := file.stat()):
                self._last_alive = max(self._last_alive, found.modified)
            elif name.startswith("output-"):
                # An entry that was cut short only means that its output is not known for ours.
                with suppress(ValueError, TypeError):
                    self._entries[name] = dict(json.loads(file.read()))

    def finished(self, target: Location, identity: str) -> Mapping[str, Any] | None:
        """Return what was noted of an output, if it is still as this same work left it."""
        entry = self._entries.get(_name(target), {})
        if entry.get("identity") != identity or not entry.get("version"):
            return None
        return entry if entry["version"] == version_of(target) else None

    def may_replace(self, target: Location, identity: str) -> bool:
        """Whether this is a failed gate's report, or an output that a run died before noting."""
        entry = self._entries.get(_name(target), {})
        if entry.get("failure"):
            return bool(entry["version"] == version_of(target))
        if entry.get("identity") != identity or "before" not in entry:
            return False
        found = _root_file(target)
        while_alive = found is not None and found.modified <= self._last_alive + 2 * REFRESH_SECONDS
        return while_alive and version_of(target) != entry["before"]

    def begin(self, target: Location, identity: str, *, is_ours: bool) -> None:
        self._save(target, identity=identity, before=None if is_ours else version_of(target))

    def finish(self, target: Location, identity: str, **facts: Any) -> None:
        self._save(target, identity=identity, version=version_of(target), **facts)

    def abandon_if_unchanged(self, target: Location) -> None:
        if version_of(target) == self._entries[_name(target)]["before"]:
            self.abandon(target)

    def abandon(self, target: Location) -> None:
        self._entries.pop(_name(target), None)
        with suppress(SplatflowError):
            (self.folder / _name(target)).remove()

    @property
    def is_empty(self) -> bool:
        return not self._entries

    def _save(self, target: Location, **entry: Any) -> None:
        self._entries[_name(target)] = entry
        (self.folder / _name(target)).write(json.dumps(entry).encode())


def _name(target: Location) -> str:
    return f"output-{digest(redact(target.url))}.json"
