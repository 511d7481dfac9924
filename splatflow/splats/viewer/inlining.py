"""A file as text inside a page: deflated, and then in Ascii85, which adds a quarter.

It has `~` for `<`, so no data can close its element, and no `z` for zeros. `inlined.js` reads it.
"""

import zlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from splatflow.core.sizes import MIB, batches
from splatflow.engine.calls import Call
from splatflow.engine.plan import Plan, PlanContext, Stage
from splatflow.engine.workspace.workspace import Workspace
from splatflow.storage.location import Location
from splatflow.storage.pieces import Span, spilled
from splatflow.storage.requests import requests_to_read, requests_to_write

PART_BYTES = MIB
"""A longer file takes several elements, so that neither we nor a browser hold its text whole."""

_DIGITS = np.frombuffer(bytes(range(33, 118)).replace(b"<", b"~"), np.uint8)


def inlined(name: str, data: bytes | memoryview) -> bytes:
    """Return the elements that hold a file, or the next part of one. The name is our own."""
    starts = range(0, len(data) or 1, PART_BYTES)
    return b"".join(_element(name, zlib.compress(data[at : at + PART_BYTES])) for at in starts)


def inlined_size(size: int) -> int:
    """For data that deflate cannot shrink."""
    return size * 5 // 4


def inlining_files(context: PlanContext) -> Plan[list[Span]]:
    """Plan the text of a few files in scratch, for `run(workspace, files_by_name)`."""
    requests = 2 * (2 * requests_to_read(context.scratch) + requests_to_write(context.scratch))
    stage = Stage("Embedding", range(2), 8 * PART_BYTES, requests=requests)

    def run(workspace: Workspace, files: Mapping[str, Location]) -> list[Span]:
        folder = workspace.folder("text")
        calls = [
            Call(_inline, name, file, part, folder / f"{name}-{part.start}")
            for name, file in files.items()
            for part in batches(file.existing().size, PART_BYTES)
        ]
        return workspace.run(replace(stage, tasks=calls))

    return Plan([stage], run)


def _inline(name: str, file: Location, part: range, target: Location) -> Span:
    return spilled(target, inlined(name, file.read(part.start, part.stop)))


def _element(name: str, packed: bytes) -> bytes:
    words = np.frombuffer(packed + bytes(-len(packed) % 4), ">u4").astype(np.uint32)
    text = np.empty((len(words), 5), np.uint8)
    for place in reversed(range(5)):
        words, digits = np.divmod(words, np.uint32(85))
        text[:, place] = _DIGITS[digits]
    opening = f'<script type="text/plain" data-file="{name}" data-bytes="{len(packed)}">'
    return b"".join([opening.encode(), text.data, b"</script>\n"])
