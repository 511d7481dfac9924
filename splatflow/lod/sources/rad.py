"""Spark's `.rad` as tiles: each chunk is one, below the chunk that holds most of its parents.

A viewer fetches a chunk when it opens any node whose children lie there. So each tile gets a sample
of those *openings*, from which the cost of a view is estimated.
"""

import base64
from collections import Counter, defaultdict
from collections.abc import Iterator
from urllib.parse import quote

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.errors import printable
from splatflow.formats.damage import DamagedError, as_damage, require_bytes
from splatflow.formats.rad import decode
from splatflow.formats.rad.container import (
    CHUNK_ROWS,
    MOST_STREAMED_HEADER,
    Chunk,
    RadHeader,
    read_header,
)
from splatflow.formats.rad.values import lod_size
from splatflow.lod.sources.files import Access, File
from splatflow.lod.sources.hierarchy import MAX_DEPTH, Content, Tile, TileList

OPENING = np.dtype([("position", "<f4", 3), ("size", "<f4"), ("added", "<f4")])
"""`added` is how many more splats are drawn once it, and all that it stands for, are open."""

_FAMILIES_PER_SAMPLE = 256
# Its sample, and the sizes of its nodes' parents.
_BYTES_PER_CHUNK = 16_000 + 2 * CHUNK_ROWS


def is_rad(access: Access) -> bool:
    return access.root.name.lower().endswith(".rad")


def openings_in(text: str) -> Array:
    return np.frombuffer(base64.b64decode(text), OPENING)


def header_of(access: Access) -> RadHeader:
    return read_header(access.root.read, access.root.existing().size)


def read_chunk(root: File, content: Content, rows: range) -> Chunk:
    start, size = content.rows
    file = root.locate(content.uri)[0] if content.uri else root.access.root
    root.claim(2 * size + len(rows) * decode.DECODING_BYTES)
    with as_damage("cannot be read: {}".format):
        data = file.read(start, start + size)
    require_bytes(size, len(data), "entry in the header")
    return Chunk(lambda first, stop: data[first:stop], size, rows)


def walk_rad(root: File, tiles: TileList, name: str) -> None:
    header = header_of(root.access)
    if not header.count:
        raise DamagedError("holds no splats")
    tiles.bytes_per_tile += _BYTES_PER_CHUNK
    tiles.expect(len(header.chunks))
    samples: dict[int, list[Array]] = defaultdict(list)
    children: dict[int, Counter[int]] = defaultdict(Counter)
    """For each chunk, how many of its nodes have their parents in each."""
    limits: dict[int, Array] = {}
    listed, problems = [], {}
    for index, (file, start, size) in enumerate(header.chunks):
        content = Content(root.address, quote(file or ""), part=index, rows=(start, size))
        listed.append((printable(file or f"{name} (chunk {index})"), content))
        try:
            chunk = read_chunk(root, content, header.rows_of(index))
            for target, count, sample in _openings(chunk, header, index, limits):
                children[target][index] += count
                samples[target].append(sample)
        except DamagedError as error:
            problems[index] = printable(f"{listed[index][0]} {error}")
        limits.pop(index, None)
    depths: list[int] = []
    for index, (title, content) in enumerate(listed):
        count, found = len(header.rows_of(index)) - (index == 0), children[index].total()
        if header.has_tree and found != count and not problems:
            problem = f"{title} has {count:,} nodes under the root, but the tree names {found:,}"
        else:
            problem = problems.get(index, "" if index else _why_not_streamed(header, name))
        earlier = (at for at, _ in children[index].most_common() if at < index)
        parent = next(earlier, 0 if index else -1)
        depths.append(depths[parent] + 1 if index else 0)
        sample = np.concatenate([np.empty(0, OPENING), *samples.pop(index, ())])
        tile = Tile(title, parent, depths[-1], depths[-1], contents=(content,), problem=problem)
        tile = tile._replace(far=float(sample["size"].max(initial=0)))
        tile = tile._replace(openings=base64.b64encode(sample.tobytes()).decode())
        tiles.add(tile if index else tile._replace(index_count=1, index_bytes=header.size))


def _why_not_streamed(header: RadHeader, name: str) -> str:
    if not header.has_tree:
        cause = "it has no tree"
    elif header.chunk_rows != CHUNK_ROWS and len(header.chunks) > 1:
        cause = f"its chunks hold {header.chunk_rows:,} nodes, and not {CHUNK_ROWS:,}"
    elif header.size > MOST_STREAMED_HEADER:
        cause = "its header is longer than 1 MiB"
    else:
        return ""
    return f"{name} cannot be streamed by Spark: {cause}"


def _openings(
    chunk: Chunk, header: RadHeader, index: int, limits: dict[int, Array]
) -> Iterator[tuple[int, int, Array]]:
    """Yield each chunk that this one's nodes have children in, how many, and a sample.

    A node opens no sooner than its parent, so `limits` passes parents' sizes on to later chunks.
    """
    inner = np.flatnonzero(counts := decode.child_counts(chunk, header))
    if not len(inner):
        return
    starts = decode.child_starts(chunk, header)
    inner = inner[np.argsort(starts[inner], kind="stable")]
    starts, stops = starts[inner], (starts + counts)[inner]
    if starts[0] < 1 or stops.max() > header.count:
        raise DamagedError(f"names children outside the tree's {header.count:,} nodes")

    def family_of(nodes: Array) -> Array:
        family = starts.searchsorted(nodes, "right") - 1
        return np.where(nodes < stops[family], family, -1)

    sizes = lod_size(decode.log_scales(chunk)[inner], decode.opacities(chunk, header)[inner])
    sizes = np.append(np.fmin(sizes, limits[index][inner]) if index in limits else sizes, np.inf)
    above = family_of(inner + header.rows_of(index).start)
    for _ in range(MAX_DEPTH):
        if not (sizes[:-1] > sizes[above]).any():
            break
        sizes[:-1] = np.fmin(sizes[:-1], sizes[above])
    found = np.empty(len(inner), OPENING)
    found["position"], found["size"] = decode.positions(chunk)[inner], sizes[:-1]
    found["added"] = counts[inner] - 1
    firsts, lasts = starts // header.chunk_rows, (stops - 1) // header.chunk_rows
    for target in np.union1d(firsts, lasts).tolist():
        rows, own = header.rows_of(target), (firsts == target) | (lasts == target)
        held = np.minimum(stops[own], rows.stop) - np.maximum(starts[own], rows.start)
        if target > index:
            inherited = sizes[family_of(np.arange(rows.start, rows.stop))]
            limits[target] = np.fmin(limits.get(target, np.inf), inherited.astype(np.float16))
        yield target, int(held.sum()), _sampled(found[own])


def _sampled(openings: Array) -> Array:
    """Return two of each run: its middle for all that the run adds, and its largest for nothing."""
    firsts = np.arange(0, len(openings), _FAMILIES_PER_SAMPLE)
    sizes = np.zeros((len(firsts), _FAMILIES_PER_SAMPLE))
    sizes.flat[: len(openings)] = np.nan_to_num(openings["size"])
    usual = openings[(firsts + np.minimum(firsts + _FAMILIES_PER_SAMPLE, len(openings))) // 2]
    largest = openings[firsts + sizes.argmax(axis=1)]
    usual["added"], largest["added"] = np.add.reduceat(openings["added"], firsts), 0
    return np.concatenate([usual, largest])
