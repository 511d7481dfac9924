"""What is known of a step before it runs.

The step's own function is called, so it checks its own arguments. Where it has work to do, its job
gives a stand-in for the result, and later steps are called with that.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from splatflow.core.errors import SplatflowError, SplatflowWarning
from splatflow.core.records import Kind
from splatflow.engine.job import Job
from splatflow.pipeline.steps import Table, writes_to
from splatflow.storage.address import MissingError
from splatflow.storage.location import Location

_MADE_UP_SIDE = 257


@dataclass(frozen=True)
class Outlook:
    value: Any = None
    """The lazy result, or an output as it would open again. It is never computed."""
    job: Job[Any] | None = None
    known: bool = True
    """False if the value's size is made up, and serves only to check options."""
    note: str = ""

    @classmethod
    def unknown(cls, kind: Kind | None, note: str = "") -> "Outlook":
        value: Any = None
        if kind == "cloud":
            from splatflow.splats.cloud import Cloud

            value = Cloud.made_up()
        elif kind == "terrain":
            import numpy as np
            import xarray as xr

            value = xr.DataArray(np.zeros((_MADE_UP_SIDE,) * 2, "i2"), dims=("y", "x"))
        return cls(value, known=False, note=note)

    @property
    def size(self) -> str:
        if not self.known or self.value is None:
            return ""
        if hasattr(self.value, "is_counted"):
            return f"{'' if self.value.is_counted else 'at most '}{self.value.count:,} splats"
        return f"{' x '.join(f'{side:,}' for side in reversed(self.value.shape))} samples"


@dataclass(frozen=True)
class Lookout:
    """How far planning may go to learn of a step's inputs."""

    contact: bool
    """Whether remote storage may be asked."""
    dry_run: bool
    """A dry run allows for inputs that are missing."""
    scratch: Location

    def outlook(
        self, table: Table, inputs: Sequence[Outlook], writers: Sequence[tuple[Table, Outlook]]
    ) -> Outlook:
        """`writers` are the outputs whose files the step reads."""
        for writer, _ in writers:
            if not table.can_read(writer.format):
                raise SplatflowError(
                    f"{writer.destination} is written by [{writer.title}], and {table.function} "
                    "cannot read that format."
                )
        if table.is_output and writers:
            note = f"its inputs are known once [{writers[0][0].title}] has run"
            return Outlook.unknown(None, note)
        paths = self._paths_of_others(table, [writer for writer, _ in writers])
        if reason := self._why_unreadable(paths, table):
            return Outlook.unknown(table.step.gives, reason)
        if not writers:
            return self._called(table, inputs)
        parts = [written for _, written in writers]
        parts += (
            [self._called(replace(table, options={**table.options, "paths": paths}), [])]
            if paths
            else []
        )
        if not all(part.known and part.value is not None for part in parts):
            return Outlook.unknown(table.step.gives)
        if table.step.gives == "terrain":
            if "size" in table.options:
                return Outlook.unknown(
                    "terrain", f"it resamples what [{writers[0][0].title}] writes"
                )
            return Outlook(parts[0].value)
        from splatflow.splats.merge import merged

        cloud = merged([part.value for part in parts])
        cloud = replace(cloud, exact=cloud.exact and not table.options.get("level"))
        return Outlook(cloud, parts[-1].job if paths else None)

    def _called(self, table: Table, inputs: Sequence[Outlook]) -> Outlook:
        if not (known := all(source.known for source in inputs)):
            # A window cannot be checked against a size that is made up.
            table = replace(
                table, options={k: v for k, v in table.options.items() if k != "window"}
            )
        with warnings.catch_warnings():
            if not known:
                warnings.simplefilter("ignore", SplatflowWarning)
            result = table.call([source.value for source in inputs])
            if isinstance(result, Job):
                if (value := result.expected(self.scratch)) is None and table.step.gives:
                    note = "its size is known once it has run"
                    return replace(Outlook.unknown(table.step.gives, note), job=result)
                return Outlook(value, result, known)
            return Outlook(result, known=known)

    def _paths_of_others(self, table: Table, writers: Sequence[Table]) -> list[str]:
        """Return what a step opens, less what this pipeline writes."""
        paths = []
        for path in table.reads:
            own, location = [w for w in writers if writes_to(path, table, w)], Location.of(path)
            if not own:
                paths.append(path)
            elif table.step.gives == "cloud" and (location.is_local or self.contact):
                try:
                    matches = [match.url for match in location.matches()]
                except MissingError:
                    continue
                paths += [m for m in matches if not any(writes_to(m, table, w) for w in own)]
        return paths

    def _why_unreadable(self, paths: Sequence[str], table: Table) -> str:
        """Return why the plan must do without these paths, or nothing if they can be opened."""
        if table.options.get("allow_hosts") and not self.contact:
            return "it may refer to other hosts, which were not contacted"
        locations = [Location.of(path) for path in paths]
        for location in locations:
            if not location.is_local and not self.contact:
                return f"{location} is remote, and was not contacted"
        for location in locations if self.dry_run else ():
            try:
                # A web server has no answer for the name of a folder.
                if not location.is_http:
                    location.matches()[0].existing()
            except MissingError:
                return f"{location} does not exist yet"
        return ""
