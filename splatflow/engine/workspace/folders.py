"""Where scratch goes, and how a dead run's is cleared away when nobody returns for it."""

import os
import re
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from splatflow.core.errors import SplatflowError
from splatflow.engine.resources import Resources
from splatflow.engine.workspace import replace
from splatflow.engine.workspace.claim import Claim, ClaimFile, listing_of, listings
from splatflow.storage.location import Location

KEPT_SECONDS = 7 * 24 * 3600

OUR_FOLDER = re.compile(r"splatflow-[0-9a-f]{16}|\.[^/\\]+\.splatflow")
_ATTEMPT = re.compile(r"[0-9a-f]{8}")


class TemporaryScratch:
    """A folder that lasts as long as this object, for work that is not worth resuming.

    A pickled copy does not keep it alive.
    """

    def __init__(self, resources: Resources | None) -> None:
        root = scratch_root(resources)
        root.check_bucket()
        sweep(root)
        self.folder = root / f"splatflow-{uuid.uuid4().hex[:16]}"
        claim = Claim(self.folder, "using it", resumable=False)
        self.remove = removal_with(self, root, partial(discard, claim))

    def __enter__(self) -> "TemporaryScratch":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __getstate__(self) -> dict[str, Any]:
        return {"folder": self.folder}


def scratch_root(resources: Resources | None) -> Location:
    """Return where scratch goes when there is no output to put it beside."""
    if resources and resources.scratch:
        root = Location.of(resources.scratch)
        if root.is_http:
            raise SplatflowError(f"Scratch cannot be {root}: HTTP is for inputs only.")
        return root
    # /tmp is often held in memory, where /var/tmp is on disk.
    if not {"TMPDIR", "TEMP", "TMP"} & os.environ.keys() and os.access("/var/tmp", os.W_OK):
        return Location.of("/var/tmp")
    return Location.of(tempfile.gettempdir())


def removal_with(owner: object, root: Location, remove: Callable[[], None]) -> Callable[[], object]:
    """Call `remove` once: when `owner` goes, when Python exits, or when the result is called."""
    if root.is_local:
        return weakref.finalize(owner, remove)
    finalizer = weakref.finalize(owner, _off_the_event_loop, remove)
    _before_exit(finalizer)
    return finalizer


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


def discard(claim: Claim) -> None:
    """Remove a claimed folder. What cannot go now is left to a later sweep."""
    with suppress(SplatflowError):
        claim.remove()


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
