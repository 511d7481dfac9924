"""Open a zip archive: a SOG, or else the download of one PLY, which is unpacked into scratch."""

from dataclasses import replace

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import MIB, ceil_div, most_unpacked
from splatflow.core.wording import listed
from splatflow.engine.calls import Call
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.ply.comments import Origin
from splatflow.formats.ply.header import LONGEST_HEADER
from splatflow.formats.sog.decode import META_NAME
from splatflow.formats.zips import Archive
from splatflow.splats.cloud import Cloud
from splatflow.splats.sources.ply.open import expected_ply, open_ply
from splatflow.splats.sources.probed import ProbedFile
from splatflow.splats.sources.sog import open_sog
from splatflow.storage.location import Location
from splatflow.storage.ranged_file import as_file
from splatflow.storage.requests import part_bytes, requests_to_read, requests_to_write

_READ_BYTES = 4 * MIB


def open_zip(
    found: ProbedFile, origin: Origin | None = None, linear: str | None = None
) -> Cloud | Job[Cloud]:
    location, packed = found.location, found.stat.size
    archive = Archive(as_file(location, packed), str(location))
    names = {path: path.rpartition("/")[2] for path in archive.entries}
    plies = [at for at, name in names.items() if name.lower().endswith(".ply") and name[0] != "."]
    if META_NAME in names.values() or not plies:
        if origin is not None or linear not in (None, "none"):
            raise SplatflowError(f"{location} holds no PLY, so --origin and --linear cannot apply.")
        return open_sog(found)
    if plies[1:]:
        raise SplatflowError(
            f"{location} is a zip archive of {len(plies):,} PLY files ({listed(plies, 3)}). Unpack "
            "it, and give the one that you want, or a pattern to merge them."
        )
    path, size = plies[0], archive.entries[plies[0]].file_size
    start = next(archive.pieces(path, most_unpacked(packed), LONGEST_HEADER), b"")

    def inner(folder: Location, keeps: object = None) -> ProbedFile:
        file = replace(folder / "scene.ply", label=f"{listed(plies)} in {location}")
        stat = found.stat._replace(size=size)
        return ProbedFile(file, stat, start, found.notes, archive=found, keeps=keeps)

    stand_in = expected_ply(inner(location), origin)

    def plan(context: PlanContext) -> Plan[Cloud]:
        reads = ceil_div(packed, _READ_BYTES) * requests_to_read(location)
        stage = Stage(
            "Unpacking",
            [path],
            3 * part_bytes(size) + 2 * _READ_BYTES,
            scratch_bytes=size,
            requests=reads + requests_to_write(context.scratch, size),
            purpose=f"unpacking {location}",
        )

        def run(workspace: Workspace) -> Cloud:
            ply = inner(workspace.folder("unpacked"), workspace.folders)
            workspace.run(stage, lambda _: Call(_unpack, location, packed, path, ply.location))
            opened = open_ply(ply, origin, linear)
            return workspace.execute(opened.plan(context)) if isinstance(opened, Job) else opened

        return Plan([stage], run)

    return Job(plan, identity=(found.token, origin, linear), expected=lambda _: stand_in)


def _unpack(location: Location, packed: int, path: str, target: Location) -> None:
    archive = Archive(as_file(location, packed, buffer=_READ_BYTES), str(location))
    size = archive.entries[path].file_size
    target.write_parts(archive.pieces(path, size, part_bytes(size)), size)
