"""Plans that assemble one file from pieces made by many tasks, on disk or object storage."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from splatflow.core.sizes import ceil_div
from splatflow.core.tokens import digest
from splatflow.engine.calls import Call
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.storage.location import Location
from splatflow.storage.page_cache import release_replaced
from splatflow.storage.pieces import Assembler, Piece, concatenate, recut, send_part, size_of
from splatflow.storage.requests import PART_BYTES, part_bytes, requests_to_read, requests_to_write

# Beyond a plain write's: to note the upload in the claim, and to look at what it replaces.
_REQUESTS_PER_JOIN = 3


def filling(target: Location, size: int, writes: Sequence[int], context: PlanContext) -> Plan[Any]:
    """Plan a file that tasks fill in any order, by writes of these sizes.

    They do so inside `with run(workspace) as assembler`.
    """
    in_place = target.is_local and context.on_one_machine
    join = joining(target, size, len(writes), context)

    @contextmanager
    def run(workspace: Workspace) -> Iterator[Assembler]:
        if in_place:
            release_replaced(target.url)
            workspace.staged(target).allocate(size)
        place = workspace.staged(target) if in_place else workspace.folder("pieces")
        yield (file := Assembler(target.name, size, place, in_place))
        if not in_place:
            join.run(workspace, file.pieces())

    if in_place:
        return Plan([], run, output_bytes=size, files=1)
    requests = sum(requests_to_write(context.scratch, each) for each in [*writes, 1])
    return Plan([join], run, requests=requests, scratch_bytes=size)


def joining(
    target: Location, size: int, spans: int, context: PlanContext, *, is_read: bool = False
) -> Plan[None]:
    """Plan a file of about `size` bytes, from about this many `spans` of scratch and some bytes.

    `run(workspace, pieces)` goes by their true size. A file that `is_read` before the commit is
    staged even on object storage.
    """
    stage = _stage(target, size)
    reads = (spans + ceil_div(size, part_bytes(size)) - 1) * requests_to_read(context.scratch)
    is_upload = stage.name == "Uploading"
    requests = reads + requests_to_write(target, size) + is_upload * _REQUESTS_PER_JOIN
    run = partial(_join, target, is_read, stage.name)
    return Plan([stage], run, output_bytes=size, files=int(not is_upload), requests=requests)


def _stage(target: Location, size: int) -> Stage:
    if target.is_s3 and size > PART_BYTES:
        return Stage("Uploading", range(ceil_div(size, part_bytes(size))), 4 * part_bytes(size))
    return Stage("Joining", [None], 3 * min(size, PART_BYTES))


def _join(
    target: Location, is_read: bool, planned: str, workspace: Workspace, pieces: Sequence[Piece]
) -> None:
    output, size, staged = workspace.output, sum(map(size_of, pieces)), workspace.staged(target)
    assert output
    # The true size may lie on the other side of a part's than the plan's did.
    stage = replace(needed := _stage(target, size), name=planned)
    if needed.name == "Joining":
        workspace.run(stage, lambda _: Call(concatenate, pieces, staged))
    elif target == output.destination and not is_read:
        output.finish, output.unstaged_bytes = _upload(workspace, stage, pieces, target), size
    elif not staged.exists():
        _upload(workspace, stage, pieces, staged)()


def _upload(
    workspace: Workspace, stage: Stage, pieces: Sequence[Piece], target: Location
) -> Callable[[], None]:
    """Send the parts, and return the function that completes the upload."""
    from splatflow.storage.upload import Upload

    output, size = workspace.output, sum(map(size_of, pieces))
    assert output
    upload = Upload(target, output.uploads.get(output.path_of(target), ""))
    if not upload.id or upload.id not in Upload.open_ids(target):
        if upload.id:
            upload.abort()
        upload = Upload.begin(target)
        output.uploads[output.path_of(target)] = upload.id
        workspace.folders.claims[0].save(uploads=dict(output.uploads))
    parts = recut(pieces, part_bytes(size))
    tags = workspace.run(
        stage, lambda at: Call(send_part, upload, at + 1, parts[at]), version=digest(upload.id)
    )
    return partial(upload.complete, tags, size)
