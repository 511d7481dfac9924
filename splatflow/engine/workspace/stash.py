"""Work that a step does when it is called, and whose result waits in scratch."""

import getpass
import itertools
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Any

from splatflow.core.errors import ClusterLostError
from splatflow.engine.resources import Resources
from splatflow.engine.workspace.claim import BusyError, digest
from splatflow.engine.workspace.folders import OUR_FOLDER, is_foreign, removal_with, scratch_root
from splatflow.engine.workspace.resume import ResumableRunner, remove_folders
from splatflow.storage.location import Location, redact


class Stash(ResumableRunner):
    """A runner whose `folder` outlives its `with` block, for as long as this object does.

    An error or Ctrl-C removes the folder. A killed process leaves it, as does a lost cluster here
    or in a later run with the folder among its inputs. A pickled copy does not keep it alive.

    Args:
        identity: Everything that decides what is put in the folder, or None never to resume.
        inputs: Files that every worker must see.
    """

    folder: Location

    def __init__(
        self, resources: Resources | None, *, identity: object, inputs: Sequence[Location] = ()
    ) -> None:
        super().__init__(resources, identity=identity, inputs=inputs)
        self._root = scratch_root(resources)
        # First, so that at exit the connection which this opens is closed after the removal.
        self._root.check_bucket()
        remove = partial(remove_folders, self._claims, self._new_folders)
        self.remove = removal_with(self, self._root, remove)

    def __getstate__(self) -> dict[str, Any]:
        return {"folder": self.folder}

    def _open(self) -> None:
        super()._open()
        self._exits.push(self._release)
        # Named for the inputs alone, so that a run with other options clears the old work away.
        sources = [redact(at.url) for at in self.inputs if not OUR_FOLDER.search(at.url)]
        for rank in itertools.count():
            folder = self._root / f"splatflow-{digest(repr((_user(), sources, rank)))}"
            if not is_foreign(folder):
                with suppress(BusyError):
                    self._claim(folder, "using the same inputs")
                    break
        self._begin(self._can_resume())
        self._check_shared("Give a --scratch that every worker reaches by the same name.")
        self.folder = self.scratch
        # So that it is there to be seen, on object storage too.
        (self.folder / "stash").write(b"stash")

    def _release(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if isinstance(error, ClusterLostError):
            self._keep_folders()
        elif error is not None:
            self.remove()


def _user() -> str:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return getpass.getuser()
    return ""
