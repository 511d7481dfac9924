"""Stage the single files of a job, each in the way that its storage allows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from splatflow.engine.calls import Call
from splatflow.engine.runner import Runner
from splatflow.engine.workspace.claim import Claim, digest
from splatflow.storage import pieces as assemble
from splatflow.storage.location import Location
from splatflow.storage.page_cache import release_replaced
from splatflow.storage.pieces import Assembler, Piece


@dataclass
class Joiner:
    runner: Runner
    destination: Location
    staging: Location
    scratch: Location
    in_place: bool
    """Whether all tasks can write into one file."""
    claim: Claim
    uploads: dict[str, str]
    """The id of each upload, by its path from the destination's folder. The claim keeps a copy."""
    finish: Callable[[], None] = lambda: None
    """Makes the destination appear, if it is an upload. It then needs no staged copy."""
    unstaged_bytes: int = 0
    _in_pieces: list[Assembler] = field(default_factory=list)

    def file(self, size: int, name: str) -> Assembler:
        if self.in_place:
            release_replaced((self.destination.parent / name).url)
            (self.staging / name).allocate(size)
            return Assembler(name, size, self.staging / name, in_place=True)
        file = Assembler(name, size, self.scratch / "pieces" / name, in_place=False)
        self._in_pieces.append(file)
        return file

    def join_files(self) -> None:
        """Stage the files that tasks have filled piece by piece."""
        while self._in_pieces:
            file = self._in_pieces.pop(0)
            self.concatenate(file.pieces(), file.name)

    def concatenate(self, pieces: Sequence[Piece], name: str) -> None:
        size = sum(map(assemble.size_of, pieces))
        if not self.destination.is_s3 or size <= assemble.PART_BYTES:
            call = Call(assemble.concatenate, pieces, self.staging / name)
            self.runner.run("Joining", [call], task_bytes=3 * min(size, assemble.PART_BYTES))
        elif name == self.destination.name:
            self.finish, self.unstaged_bytes = self._upload(pieces, size, self.destination), size
        elif not (self.staging / name).exists():
            self._upload(pieces, size, self.staging / name)()

    def _upload(self, pieces: Sequence[Piece], size: int, target: Location) -> Callable[[], None]:
        """Send the parts, and return the function that completes the upload."""
        from splatflow.storage.upload import Upload

        path = target.url.removeprefix(f"{self.destination.parent.url}/")
        upload = Upload(target, self.uploads.get(path, ""))
        if not upload.id or upload.id not in Upload.open_ids(target):
            if upload.id:
                upload.abort()
            upload = Upload.begin(target)
            self.uploads[path] = upload.id
            self.claim.save(uploads=dict(self.uploads))
        step = assemble.part_bytes(size)
        parts = enumerate(assemble.recut(pieces, step), 1)
        calls = [Call(assemble.send_part, upload, number, part) for number, part in parts]
        tags = self.runner.run("Uploading", calls, task_bytes=4 * step, version=digest(upload.id))
        return partial(upload.complete, tags, size)
