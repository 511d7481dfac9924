"""A lock on a scratch folder, which the next run takes over if its owner has died.

A run claims a folder by creating the next numbered claim file, which only one can do. A claim on
this machine is live while its process is. One from another is live until it is seen not to change,
since its age rests on two clocks, or until it is older than any clock could be wrong.
"""

import json
import math
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from splatflow.core import progress
from splatflow.core.errors import SplatflowError
from splatflow.core.tokens import digest
from splatflow.storage.address import MissingError
from splatflow.storage.location import Location

REFRESH_SECONDS = 10
SILENT_SECONDS = 60
KEPT_SECONDS = 7 * 24 * 3600

_CLAIM = re.compile(r"claim-(\d+)\.json")
_held: dict[str, "Claim"] = {}
# When each process elsewhere was found silent, so that its other claims need no second wait.
_silent: dict[object, float] = {}


class BusyError(SplatflowError):
    """A live run has the folder."""


class ClaimFile(NamedTuple):
    """What a claim file says."""

    number: int
    """0 where there is no claim."""
    state: dict[str, Any]
    age: float
    """Seconds since it was written, or 0 where the storage does not say."""

    @classmethod
    def newest(cls, folder: Location) -> "ClaimFile":
        return cls.read(folder, max(_numbers(folder), default=0))

    @classmethod
    def read(cls, folder: Location, number: int) -> "ClaimFile":
        file = _file(folder, number)
        with suppress(MissingError):
            if number:
                modified, text = file.existing().modified, file.read()
                age = time.time() - modified if modified else 0.0
                with suppress(ValueError, TypeError):
                    # The end of a longer, earlier state may still follow.
                    return cls(number, dict(json.JSONDecoder().raw_decode(text.decode())[0]), age)
                return cls(number, {}, age)
        return cls(0, {}, 0.0)

    @property
    def process(self) -> object:
        return repr([self.state.get(key) for key in ("machine", "pid", "started")])

    @property
    def is_from_here(self) -> bool:
        return self.state.get("machine") == _machine()

    @property
    def is_live(self) -> bool:
        if not self.number or self.state.get("pid", 0) is None:
            return False
        if not self.is_from_here:
            is_silent = time.monotonic() < _silent.get(self.process, -math.inf) + SILENT_SECONDS
            return self.age < KEPT_SECONDS and not is_silent
        if self.state["pid"] == os.getpid():
            return self.state["id"] in _held
        try:
            process = psutil.Process(self.state["pid"])
            same = abs(_seconds_after_boot(process) - self.state["started"]) < 2
            return bool(same and process.status() != psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            return True


class Claim:
    """This process's lock on a folder. `purpose` completes "Another run is ..."."""

    inherited: dict[str, Any]
    """What the folder's last owner saved."""

    def __init__(self, folder: Location, purpose: str, *, resumable: bool) -> None:
        self.folder, self._purpose = folder, purpose
        self._stopped, self._lock = threading.Event(), threading.Lock()
        self._spared = False
        self._owner = {
            "host": socket.gethostname(),
            "machine": _machine(),
            "pid": os.getpid(),
            "started": _seconds_after_boot(psutil.Process()),
            "id": uuid.uuid4().hex,
        }
        last = self._await_owner()
        self.inherited, self._number = last.state, last.number + 1
        self._state: dict[str, Any] = {**last.state, **self._owner, "resumable": resumable}
        _held[self._state["id"]] = self
        try:
            self._take()
        except BaseException:
            self._let_go()
            raise
        threading.Thread(target=self._refresh, name="splatflow-claim", daemon=True).start()
        if folder.is_local:
            with suppress(SplatflowError, RuntimeError):
                listing_of(folder).write(os.fsencode(folder.url))

    def save(self, **state: Any) -> None:
        """Leave `state` to whichever run takes over."""
        with self._lock:
            self._state.update(state)
            self._write()

    def check(self) -> None:
        """Stop if another run took over, as it may after this machine has slept."""
        if not self._is_newest():
            raise BusyError(
                f"This run lost its scratch, {self.folder}: it was deleted, or another run took "
                "it over. Run it again."
            )

    def clear(self) -> None:
        """Remove all but the claims."""
        for name in self.folder.names():
            if not _CLAIM.fullmatch(name):
                (self.folder / name).remove()

    def keep(self) -> None:
        """Let go of the folder and leave its content for a later run."""
        if self._let_go():
            with suppress(SplatflowError):
                if self._is_newest():
                    self.save(pid=None)

    def remove(self) -> None:
        """Let go of the folder and delete it."""
        if self._spared:
            self.keep()
        elif not self._stopped.is_set() and self._owner["pid"] == os.getpid():  # Not in a fork.
            self._stopped.set()
            try:
                if self._is_newest() or not _numbers(self.folder):
                    self._delete()
            finally:
                self._let_go()

    def _delete(self) -> None:
        # Should this be cut short, what is left must be swept and never resumed.
        with self._lock, suppress(SplatflowError):
            self._state = {**self._owner, "resumable": False}
            self._write()
        self.folder.abort_uploads()
        self.clear()
        self.folder.remove()
        if self.folder.is_local:
            with suppress(SplatflowError, RuntimeError):
                listing_of(self.folder).remove()

    def _await_owner(self) -> ClaimFile:
        """Return the last claim once it is known to be dead, or refuse."""
        first = last = ClaimFile.newest(self.folder)
        deadline = time.monotonic() + SILENT_SECONDS
        while last.is_live and (last.is_from_here or time.monotonic() < deadline):
            if last.is_from_here or last.state != first.state:
                raise self._busy(last)
            progress.note_once(
                f"Waiting up to {SILENT_SECONDS} s to see if another run is still {self._purpose}."
            )
            time.sleep(REFRESH_SECONDS / 10)
            last = ClaimFile.newest(self.folder)
        if last.is_live:
            if last.state != first.state:
                raise self._busy(last)
            _silent[last.process] = time.monotonic()
        return last

    def _take(self) -> None:
        file = _file(self.folder, self._number)
        try:
            file.write(json.dumps(self._state).encode(), exclusive=True)
        except FileExistsError:
            raise self._busy(ClaimFile.newest(self.folder)) from None
        except BaseException:
            with suppress(SplatflowError, OSError):  # A full disk leaves an empty file.
                if self.folder.is_local:
                    file.remove()
                    os.rmdir(self.folder.url)
            raise
        # If the folder was deleted meanwhile, another run has begun counting anew.
        for number in set(_numbers(self.folder)) - {self._number}:
            other = ClaimFile.read(self.folder, number)
            if other.is_live and other.state.get("id") != self.inherited.get("id"):
                file.remove()
                raise self._busy(other)
            if number < self._number:
                _file(self.folder, number).remove()

    def _busy(self, other: ClaimFile) -> BusyError:
        state = other.state
        who = f" (process {state.get('pid')} on {state.get('host')})" if state else ""
        return BusyError(f"Another run{who} is {self._purpose}. Wait for it, or stop it.")

    def _is_newest(self) -> bool:
        return max(_numbers(self.folder), default=0) == self._number

    def _let_go(self) -> bool:
        self._stopped.set()
        held = _held.pop(self._state["id"], None)
        return held is not None and self._owner["pid"] == os.getpid()

    def _write(self) -> None:
        _file(self.folder, self._number).write(json.dumps(self._state).encode())

    def _refresh(self) -> None:
        while not self._stopped.wait(REFRESH_SECONDS):
            with self._lock, suppress(SplatflowError, RuntimeError):
                if not self._stopped.is_set() and _file(self.folder, self._number).exists():
                    self._state["refreshed"] = time.time()
                    self._write()


def spare(locations: Iterable[Location], spared: bool) -> None:
    """Have this process's folders that hold any of `locations` kept, where they would go."""
    urls = [f"{location.url}{os.sep if location.is_local else '/'}" for location in locations]
    for claim in list(_held.values()):
        inside = claim.folder.url + (os.sep if claim.folder.is_local else "/")
        if any(url.startswith(inside) for url in urls):
            claim._spared = spared and claim._state["resumable"]


def listings() -> Location:
    """The folder that lists this user's local scratch, so that any later run can sweep it."""
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Location.of(cache) / "splatflow/scratch"


def listing_of(folder: Location) -> Location:
    return listings() / digest(folder.url)


def _file(folder: Location, number: int) -> Location:
    return folder / f"claim-{number}.json"


def _numbers(folder: Location) -> list[int]:
    return [int(match[1]) for match in map(_CLAIM.fullmatch, folder.names()) if match]


def _machine() -> str:
    """Name the space in which a process number has meaning: containers can share a host name."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _seconds_after_boot(process: Any) -> float:
    # On Linux a start time is worked out from the boot time, which moves when the clock is set.
    return float(process.create_time() - (psutil.boot_time() if psutil.LINUX else 0))
