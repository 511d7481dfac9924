"""The scratch folders that a run claims, and how those of an abandoned run are cleared away."""

import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from splatflow.core.errors import SplatflowError, warn
from splatflow.engine.workspace import replace
from splatflow.engine.workspace.claim import KEPT_SECONDS, Claim, ClaimFile, listing_of, listings
from splatflow.storage.location import Location

OUR_FOLDER = re.compile(r"splatflow-[0-9a-f]{16}|\.[^/\\]+\.splatflow")
_ATTEMPT = re.compile(r"[0-9a-f]{8}")


class Folders:
    """The folders that one run has claimed. A pickled copy holds none."""

    def __init__(self) -> None:
        self.claims: list[Claim] = []
        self._made: list[Location] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Folders, ()

    def claim(self, folder: Location, purpose: str, resumable: bool = True) -> Claim:
        above = folder.parent
        while above.is_local and not above.exists():
            self._made.append(above)
            above = above.parent
        folder.check_bucket()
        sweep(folder.parent, sparing=folder)
        self.claims.append(Claim(folder, purpose, resumable=resumable))
        return self.claims[-1]

    def keep(self) -> None:
        """Let go of them, and leave their content for a later run."""
        for claim in self.claims:
            claim.keep()

    def remove(self) -> None:
        _remove(self.claims, self._made)

    def remove_when_dropped(self, root: Location) -> None:
        """Have them removed, from `root`, when this object goes or when Python exits."""
        remove = partial(_remove, self.claims, self._made)
        if root.is_local:
            weakref.finalize(self, remove)
        else:
            # First, so that at exit the connection which this opens is closed after the removal.
            root.check_bucket()
            _before_exit(weakref.finalize(self, _off_the_event_loop, remove))


def _remove(claims: Sequence[Claim], made: Sequence[Location]) -> None:
    """Remove claimed folders, and those that were made to hold them if nothing else is there."""
    for claim in claims:
        try:
            claim.remove()
        except SplatflowError as error:
            warn(f"Scratch is left in {claim.folder}, for a later run to remove. {error}")
    for folder in sorted(made, key=lambda folder: -len(folder.url)):
        with suppress(OSError):
            os.rmdir(folder.url)


def _off_the_event_loop(remove: Callable[[], None]) -> None:
    import asyncio

    # The garbage collector may run on the thread that serves requests, which cannot wait for one.
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        remove()
    else:
        (thread := threading.Thread(target=remove, name="splatflow-removal", daemon=False)).start()
        _before_exit(thread.join)


def _before_exit(function: Callable[[], object]) -> None:
    # `atexit` would be too late: by then the thread pools that requests use are shut down.
    with suppress(AttributeError, RuntimeError):
        threading._register_atexit(function)  # type: ignore[attr-defined]


def sweep(root: Location, sparing: Location | None = None) -> None:
    """Remove dead runs' scratch, in `root` or on this machine, once nobody will resume it."""
    folders = set()
    with suppress(SplatflowError, RuntimeError):
        folders |= {
            Location(os.fsdecode((listings() / name).read())) for name in listings().names()
        }
    with suppress(SplatflowError):
        folders |= {root / name for name in root.names() if OUR_FOLDER.fullmatch(name)}
    for folder in folders - {sparing}:
        with suppress(SplatflowError, RuntimeError):
            if folder.is_local and not folder.exists():
                listing_of(folder).remove()
            elif OUR_FOLDER.fullmatch(folder.name) and not is_foreign(folder):
                remove_if_dead(folder, KEPT_SECONDS)


def remove_if_dead(folder: Location, kept_seconds: float) -> None:
    """Remove a folder that no run holds, unless it could be resumed and is younger than this."""
    last = ClaimFile.newest(folder)
    if not last.number:
        # The tasks of a dead client can go on writing after its folder was removed.
        names = folder.names() if folder.is_local else []
        is_debris = names and all(map(_ATTEMPT.fullmatch, names))
        if is_debris and time.time() - folder.existing().modified > KEPT_SECONDS:
            folder.remove()
    elif not last.is_live and (last.age > kept_seconds or not last.state.get("resumable", True)):
        claim = Claim(folder, "removing it", resumable=False)
        try:
            replace.undo(folder)
            abandon_uploads(folder, claim.inherited)
        except BaseException:
            claim.keep()
            raise
        claim.remove()


def abandon_uploads(folder: Location, state: dict[str, Any]) -> None:
    """Abort the uploads that a claim on `folder` lists, which would be billed for ever."""
    for path, upload_id in state.get("uploads", {}).items() if folder.is_s3 else ():
        from splatflow.storage.upload import Upload

        target = folder.parent / path
        if upload_id:
            Upload(target, upload_id).abort()
        Upload.abort_all(target)


def is_foreign(folder: Location) -> bool:
    """Whether another user made this folder, so that nothing in it is to be believed."""
    with suppress(OSError, AttributeError):  # Absent, or a system without user numbers.
        return folder.is_local and os.lstat(folder.url).st_uid != os.getuid()
    return False
