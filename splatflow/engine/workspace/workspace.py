"""A run with an output, which appears whole or not at all."""

import math
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from types import TracebackType

from splatflow.core.errors import ClusterLostError, SplatflowError, warn
from splatflow.core.sizes import format_size
from splatflow.engine.resources import Resources
from splatflow.engine.workspace import overwrite as commit
from splatflow.engine.workspace import replace
from splatflow.engine.workspace.claim import BusyError, digest
from splatflow.engine.workspace.folders import abandon_uploads, remove_if_dead, scratch_root
from splatflow.engine.workspace.joining import Joiner
from splatflow.engine.workspace.resume import ResumableRunner
from splatflow.storage.location import Location, PathLike, redact
from splatflow.storage.pieces import Assembler, Piece

# A name may have 255 bytes, and the folder beside the output adds some.
_LONGEST_NAME_BYTES = 200


class Job(ResumableRunner):
    """Stage an output beside its destination, then `commit()` it.

    An error or Ctrl-C removes all that the job made. A killed process or a lost cluster leaves it,
    and the next job with the same destination and `identity` skips the finished tasks. That job
    gets the earlier `budget` if it still fits, so plans must follow from `identity` and `budget`.

    Args:
        identity: Everything that decides the output's bytes: dask names and options. None says
            that this cannot be told, and that nothing is to be resumed.
        inputs: Files that the output must not replace, and that every worker must see.
        companions: Names that will be written beside the destination, to refuse them early.
    """

    staging: Location
    """Stands in for the destination's folder: each entry in it is moved there by `commit`."""

    def __init__(
        self,
        destination: PathLike | Location,
        resources: Resources | None,
        *,
        overwrite: bool,
        identity: object,
        inputs: Sequence[Location] = (),
        companions: Sequence[str] = (),
    ) -> None:
        super().__init__(resources, identity=identity, inputs=inputs)
        self.destination = Location.of(destination)
        if self.destination.is_local and os.path.islink(self.destination.url) and not companions:
            self.destination = Location(
                os.path.realpath(self.destination.url), self.destination.label
            )
        self._folder, name = self.destination.parent, self.destination.name
        short = name if len(os.fsencode(name)) <= _LONGEST_NAME_BYTES else digest(name)
        self._home = self._folder / f".{short}.splatflow"
        self._overwrite, self._companions = overwrite, companions
        self._uploads = {name: ""}
        self._earlier_is_useful = self._committed = False

    @property
    def staged(self) -> Location:
        """Stands in for the destination."""
        return self.staging / self.destination.name

    def need_space(self, *, output: int, scratch: int = 0) -> None:
        """Refuse the job if a local disk cannot hold these many bytes."""
        needs: dict[int, int] = {}
        for claim, size in ((self._claims[0], output), (self._claims[-1], scratch)):
            if claim.folder.is_local and not self.resumed:
                device = os.stat(claim.folder.url).st_dev
                needs[device] = needs.get(device, 0) + size
                free = shutil.disk_usage(claim.folder.url).free
                if needs[device] > free:
                    raise SplatflowError(
                        f"Not enough disk space for {self.destination}: it needs "
                        f"{format_size(needs[device])} in {claim.folder.parent.url}, where "
                        f"{format_size(free)} is free. Free some space, or put the output or "
                        "--scratch on another disk."
                    )

    def file(self, size: int, name: str | None = None) -> Assembler:
        """Begin a staged file of `size` bytes (by default the destination) for tasks to fill."""
        return self._joiner.file(size, name or self.destination.name)

    def concatenate(self, pieces: Sequence[Piece], name: str | None = None) -> None:
        """Stage a file (by default the destination) made of bytes and spans of other files."""
        self._joiner.concatenate(pieces, name or self.destination.name)

    def commit(self, *, obsolete: Sequence[str] = ()) -> int:
        """Move all that is staged into place, the destination last, and return its size.

        `obsolete` names entries that belonged to the output being replaced, and go with it.
        """
        self._joiner.join_files()
        for claim in self._claims:
            claim.check()
        files = self.staging.files()
        files |= commit.mark_folders(self.staging, files)
        names = sorted({path.partition("/")[0] for path in files})
        obsolete = obsolete if self._overwrite else ()
        plan = replace.Replacement.of(self.staging, self.destination.name, names, obsolete)
        self._check_targets(plan.entries)
        if self.destination.is_local:
            replace.swap_in(self._home, plan)
        else:
            replace.copy_in(self._home, plan, list(files), self, self._joiner.finish)
        self._committed = True
        return sum(files.values()) + self._joiner.unstaged_bytes

    def _open(self) -> None:
        if self.destination.is_http:
            raise SplatflowError(f"Cannot write {self.destination}: HTTP is for inputs only.")
        names = [self.destination.name, *self._companions]
        if not self._home.exists():
            self._check_targets(names)
        super()._open()
        self._exits.push(self._release)
        purpose = f"writing {self.destination}"
        self._claim(self._home, purpose)
        earlier = self._claims[0].inherited
        # A rerun that is refused, for want of --overwrite say, must not cost the finished work.
        self._earlier_is_useful = "attempt" in earlier
        scratch_name = f"splatflow-{digest(redact(self.destination.url))}"
        if self.resources.scratch or not (self._home.is_local or self.cluster):
            self._claim(scratch_root(self.resources) / scratch_name, purpose)
        resumed = self._can_resume()
        if not (resumed and replace.is_half_done(self._home)) and not replace.undo(self._home):
            resumed = self._earlier_is_useful = False
        self._check_targets(names)
        if resumed:
            self._uploads = dict(earlier["uploads"])
        else:
            abandon_uploads(self._home, earlier)
            with suppress(SplatflowError, KeyError):
                if (old_scratch := Location(earlier["setting"][-1])).name == scratch_name:
                    remove_if_dead(old_scratch, -math.inf)
        self._earlier_is_useful = False
        self._begin(resumed, uploads=dict(self._uploads))
        self.staging = Location((self._home / self._attempt / "output").url, self._folder.label)
        in_place = self.destination.is_local and self.on_one_machine
        places = self.destination, self.staging, self.scratch
        self._joiner = Joiner(self, *places, in_place, self._claims[0], self._uploads)
        self._check_shared(
            "Give an output and a --scratch that every worker reaches by the same name."
        )

    def _release(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            if not self._earlier_is_useful:
                if self._claims and not self._committed:
                    self._claims[0].check()
                    abandon_uploads(self._home, {"uploads": self._uploads})
                    replace.undo(self._home)
                if not isinstance(error, ClusterLostError):
                    self._remove_folders()
        except BusyError:
            self._remove_folders()
        except SplatflowError:
            warn(
                f"Could not clear up after the failure, so {self._home} is kept, with any earlier "
                "output that was set aside. Run the same command again to finish."
            )
        finally:
            self._keep_folders()

    def _check_targets(self, names: Sequence[str]) -> None:
        if not replace.is_half_done(self._home):
            for name in commit.present(self._folder, names):
                target = self.destination if name == self.destination.name else self._folder / name
                commit.check_replaceable(target, self.inputs, self._overwrite)
