"""Open Spark's `.rad`, single or split: the leaves of its tree, or what its first chunks draw.

A chunk's header does not count its leaves, so opening reads the small columns that tell.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import ceil_div
from splatflow.core.tokens import token
from splatflow.formats.damage import DamagedError, require_bytes
from splatflow.formats.ply.comments import parse_comments
from splatflow.formats.rad import decode
from splatflow.formats.rad.container import Chunk, RadHeader, read_header
from splatflow.formats.splat_values import EXCESS, Array, Block
from splatflow.splats.cloud import Cloud
from splatflow.splats.sources.far import centred
from splatflow.splats.sources.gltf_tables import naming
from splatflow.splats.sources.probed import InputWarnings, ProbedFile
from splatflow.storage.location import Location
from splatflow.storage.requests import map_in_threads, requests_to_read

_LEVEL_RATIO = 4


@dataclass(frozen=True)
class _StoredChunk:
    file: Location
    start: int
    size: int
    index: int
    rows: range

    @contextmanager
    def opened(self, *, whole: bool = False) -> Iterator[Chunk]:
        def read(start: int, stop: int) -> bytes:
            return (
                data[start:stop] if whole else self.file.read(self.start + start, self.start + stop)
            )

        data = self.file.read(self.start, self.start + self.size) if whole else b""
        with naming(self.file):
            try:
                yield Chunk(read, self.size, self.rows)
            except DamagedError as error:
                where = f"has a chunk, number {self.index:,}, that " if self.start else ""
                raise DamagedError(f"{where}{error}") from None


class _Tally(NamedTuple):
    drawn: int
    passes_opaque: bool


def open_rad(found: ProbedFile, level: int = 0) -> Cloud:
    with naming(found.location):
        header = read_header(found.location.read, found.stat.size)
    if not header.count:
        raise found.empty()
    coarsest_level = 0
    while header.has_tree and _LEVEL_RATIO**coarsest_level < len(header.chunks):
        coarsest_level += 1
    if level > coarsest_level:
        raise SplatflowError(
            f"{found.location} has the levels 0 to {coarsest_level}, and no {level}."
        )
    return _cloud(found, header, ceil_div(len(header.chunks), _LEVEL_RATIO**level))


def coarsest(location: Location) -> Cloud:
    """Return what a viewer draws with the first chunk alone."""
    stat = location.existing()
    found = ProbedFile(location.pinned(stat), stat, b"", InputWarnings())
    with naming(location):
        header = read_header(found.location.read, stat.size)
    if not header.count:
        raise found.empty()
    return _cloud(found, header, 1)


def _cloud(found: ProbedFile, header: RadHeader, fetched: int) -> Cloud:
    location = found.location
    chunks = map_in_threads(partial(_located, found, header), range(fetched))
    # Tasks get the header, and have no use for its list of chunks.
    brief = replace(header, chunks=(), comments=())
    end = chunks[-1].rows.stop
    if end < header.count:
        end = min(map_in_threads(partial(_last_whole_family, brief, end), chunks))
    tallies = map_in_threads(partial(_tally, brief, end), chunks)
    has_palette = header.codes and header.degree
    parts = [
        (tally.drawn, partial(_read, brief, end, chunk, chunks[0] if has_palette else None))
        for chunk, tally in zip(chunks, tallies, strict=True)
        if tally.drawn
    ]
    if not parts:
        raise SplatflowError(f"{location} is damaged: its tree has no leaves. Export it again.")
    files = list(dict.fromkeys(chunk.file for chunk in chunks))
    name = token(found.token, fetched, [file.pin and file.pin.stat.version for file in files])
    # Every worker checks every input, which on a server would take a request for each chunk.
    inputs = [location, *(files if location.is_local else ())]
    requests = requests_to_read(location) * (2 if has_palette else 1)
    origin, attrs = parse_comments(header.comments, location)
    cloud = Cloud.of(name, parts, header.coeffs, origin, attrs, inputs=inputs, requests=requests)
    if any(tally.passes_opaque for tally in tallies):
        cloud = cloud.also_reading(EXCESS)
    with chunks[0].opened() as first:
        return centred(found, cloud, decode.positions(first))


def _located(found: ProbedFile, header: RadHeader, index: int) -> _StoredChunk:
    name, start, size = header.chunks[index]
    file, stat = found.location, found.stat
    if name:
        file = file.beside(stat, name)
        file = file.pinned(stat := file.existing())
    with naming(file):
        require_bytes(start + size, stat.size)
    return _StoredChunk(file, start, size, index, header.rows_of(index))


def _last_whole_family(header: RadHeader, end: int, stored: _StoredChunk) -> int:
    """Return `end`, or the start of a family that it cuts in two."""
    with stored.opened() as chunk:
        starts = decode.child_starts(chunk, header)
        is_cut = (starts < end) & (starts + decode.child_counts(chunk, header) > end)
    return int(starts[is_cut].min(initial=end))


def _is_drawn(chunk: Chunk, header: RadHeader, first: int, end: int) -> Array:
    """Return which nodes show, given those before `end`."""
    drawn = decode.child_counts(chunk, header) == 0
    if end < header.count:
        drawn |= decode.child_starts(chunk, header) >= end
        drawn[max(end - first, 0) :] = False
    return np.asarray(drawn)


def _tally(header: RadHeader, end: int, stored: _StoredChunk) -> _Tally:
    with stored.opened() as chunk:
        drawn = _is_drawn(chunk, header, stored.rows.start, end)
        passes = (decode.opacities(chunk, header)[drawn] > 1).any()
    return _Tally(int(np.count_nonzero(drawn)), bool(passes))


def _read(header: RadHeader, end: int, stored: _StoredChunk, first: _StoredChunk | None) -> Block:
    palette = None
    if first:
        with first.opened() as chunk:
            palette = decode.decode_palette(chunk, header)
    with stored.opened(whole=True) as chunk:
        rows = np.flatnonzero(_is_drawn(chunk, header, stored.rows.start, end))
        nodes = decode.decode_nodes(chunk, header, palette)
    return {name: values.take(rows, axis=0) for name, values in nodes.items()}
