"""Put staged files and folders under their final names, and never lose the earlier ones.

An output can be several entries, and no storage replaces several at once. So the plan is written
into the run's folder beside the output first, and whoever claims that folder next can `undo` it.
The entry that readers open goes first and comes last: while it is there, the output is whole.
"""

import errno
import json
import os
import stat
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from splatflow.core.errors import RESUME, ResumableError
from splatflow.core.sizes import batches
from splatflow.engine.calls import Call
from splatflow.engine.plan import Stage
from splatflow.engine.runner import Runner
from splatflow.engine.workspace.overwrite import present
from splatflow.storage.address import MissingError, explain
from splatflow.storage.location import Location
from splatflow.storage.requests import map_in_threads
from splatflow.storage.store_names import MANIFEST

COMMIT_STAGES = frozenset({"Saving", "Publishing"})
FILES_PER_COPY_TASK = 64
PAUSES_WHILE_LOCKED = (0.05, 0.1, 0.25, 0.5, 1.0, 1.0)

_PLAN, _ASIDE = "replacing.json", "replaced"


class Replacement(NamedTuple):
    attempt: str
    """The folder, in the run's, whose `output` is staged."""
    last: str
    entries: list[str]
    """Every name that comes or goes."""
    staged: list[str]
    id: str

    @classmethod
    def of(
        cls, staging: Location, last: str, staged: list[str], obsolete: Sequence[str]
    ) -> "Replacement":
        others = [name for name in dict.fromkeys([*staged, *obsolete]) if name != last]
        return cls(staging.parent.name, last, [last, *others], staged, uuid.uuid4().hex[:8])

    @classmethod
    def found_in(cls, home: Location) -> "Replacement | None":
        # A plan that was cut short had not been begun.
        with suppress(MissingError, ValueError, TypeError):
            plan = cls(*json.loads((home / _PLAN).read()))
            names = [plan.attempt, plan.last, *plan.entries, *plan.staged]
            if all(name == os.path.basename(name) and name.strip(".") for name in names):
                return plan
        return None

    def save(self, home: Location) -> None:
        (home / _PLAN).write(json.dumps(self).encode())


def swap_in(home: Location, plan: Replacement) -> None:
    """Commit on a file system, by renaming. `home` is the run's folder beside the output."""
    folder, staging, aside = home.parent, _staging(home, plan), home / _ASIDE
    for name in plan.staged:
        _keep_mode((folder / name).url, (staging / name).url)
    plan.save(home)
    new, old = (staging / plan.last).url, (folder / plan.last).url
    if plan.entries != [plan.last] or os.path.isdir(new) or os.path.isdir(old):
        aside.make_folder()
        _move(folder, aside, plan.entries)
        _move(staging, folder, plan.entries[1:])
    _rename(staging / plan.last, folder / plan.last, folder / plan.last)


def copy_in(
    home: Location,
    plan: Replacement,
    paths: Sequence[str],
    runner: Runner,
    record: Callable[[], None],
    finish: Callable[[], None],
) -> None:
    """Commit the staged `paths` on object storage, which cannot rename.

    `record` is called before the entry that readers open is copied, and `finish` after.
    """
    folder, staging, aside = home.parent, _staging(home, plan), home / _ASIDE
    last = [path for path in paths if path in _manifests(plan)]
    rest = [path for path in paths if path not in last]

    def copy(source: Location, target: Location, some: list[str]) -> Callable[[range], Call]:
        return lambda at: Call(_copy_files, source, target, some[at.start : at.stop])

    if rest or len(plan.entries) > 1 or (folder / plan.last).files():
        if begun := Replacement.found_in(home):
            plan, old = begun, list(aside.files())
        else:
            old = _paths(folder, plan.entries)
            runner.run(copying("Saving", len(old), resumable=False), copy(folder, aside, old))
            plan.save(home)
        folder.remove_files([path for path in old if path in _manifests(plan)])
        folder.remove_files(sorted(set(old) - set(rest)))
        runner.run(copying("Publishing", len(rest)), copy(staging, folder, rest), version=plan.id)
        record()
    _copy_files(staging, folder, last)
    finish()


def copying(name: str, files: int, *, resumable: bool = True) -> Stage:
    return Stage(name, batches(files, FILES_PER_COPY_TASK), resumable=resumable)


def is_half_done(home: Location) -> bool:
    """Whether a copy to object storage was cut short, so that the output's names are ours."""
    plan = None if home.is_local else Replacement.found_in(home)
    return plan is not None and not _is_whole(home.parent, plan)


def undo(home: Location) -> bool:
    """Take back a commit that was cut short. Return False if it had used up what was staged."""
    plan = Replacement.found_in(home)
    if plan is None:
        return True
    folder, staging, aside = home.parent, _staging(home, plan), home / _ASIDE
    if home.is_local:
        if not os.path.lexists((staging / plan.last).url):
            return False
        _move(folder, staging, plan.staged)
        _move(aside, folder, plan.entries[::-1])
    elif not _is_whole(folder, plan):
        old = list(aside.files())
        folder.remove_files(sorted(set(_paths(folder, plan.entries)) - set(old)))
        _copy_files(aside, folder, [path for path in old if path not in _manifests(plan)])
        _copy_files(aside, folder, [path for path in old if path in _manifests(plan)])
    (home / _PLAN).remove()
    aside.remove()
    return True


def _staging(home: Location, plan: Replacement) -> Location:
    return home / plan.attempt / "output"


def _move(source: Location, target: Location, names: Sequence[str]) -> None:
    """Rename those of `names` that `source` has and `target` lacks."""
    for name in names:
        if os.path.lexists((source / name).url) and not os.path.lexists((target / name).url):
            # The output's own folder holds the others, so its path is the shorter.
            shown = min(source, target, key=lambda folder: len(folder.url)) / name
            _rename(source / name, target / name, shown)


def _rename(source: Location, target: Location, shown: Location) -> None:
    """A virus scanner or an indexer holds a file for a moment, and a viewer for longer."""
    for pause in (*PAUSES_WHILE_LOCKED, None):
        try:
            os.replace(source.url, target.url)
            return
        except OSError as error:
            if not isinstance(error, PermissionError) and error.errno != errno.EBUSY:
                raise explain(error, f"replace {shown}") from None
            if pause is None:
                raise ResumableError(
                    f"Cannot replace {shown}: {error.strerror}. Close any program that has it "
                    f"open, and check its permissions. {RESUME}"
                ) from None
            time.sleep(pause)


def _keep_mode(old: str, new: str) -> None:
    with suppress(OSError):  # There is no earlier one, or the disk has no modes.
        if os.path.isdir(old) == os.path.isdir(new):
            # Without its owner's right to write, a folder could not be moved into place.
            os.chmod(new, stat.S_IMODE(os.stat(old).st_mode) | stat.S_IRWXU * os.path.isdir(new))


def _manifests(plan: Replacement) -> tuple[str, str]:
    return plan.last, f"{plan.last}/{MANIFEST}"


def _is_whole(folder: Location, plan: Replacement) -> bool:
    found = ((folder / path).stat() for path in _manifests(plan))
    return any(entry and not entry.is_folder for entry in found)


def _paths(folder: Location, entries: Sequence[str]) -> list[str]:
    def under(name: str) -> list[str]:
        found = (folder / name).stat()
        if found and found.is_folder:
            return [f"{name}/{path}" for path in (folder / name).files()]
        return [name] if found else []

    return [path for paths in map_in_threads(under, present(folder, entries)) for path in paths]


def _copy_files(source: Location, target: Location, paths: Sequence[str]) -> None:
    map_in_threads(lambda path: (source / path).copy_to(target / path), paths)
