"""Streamed SOG as tiles: each level of each leaf is one, below the same leaf's next coarser."""

from urllib.parse import quote

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.errors import printable
from splatflow.formats.damage import DamagedError, as_damage
from splatflow.formats.sog.streamed import parse_lod_meta
from splatflow.lod.measure.figures import PARTS, blank_rows
from splatflow.lod.sources.files import Access, File, name_of, refusals_naming
from splatflow.lod.sources.hierarchy import Content, Tile, TileList
from splatflow.lod.sources.memory import Allowance, Ledger
from splatflow.lod.sources.volumes import box_volume

# Three images as they are decoded, the two variables, and their temporaries.
_BYTES_PER_SPLAT = 80


def walk_streamed(data: bytes, access: Access, tiles: TileList) -> None:
    """Add the rows with those of one SOG file together, so that one task decodes it."""
    meta = parse_lod_meta(data, tiles.name)
    leaves = meta.leaves()
    present = sorted({lod for leaf in leaves for lod in leaf.lods}, reverse=True)
    coarser: dict[int, int] = {}
    for level, lod in enumerate(present):
        runs = [(leaf.lods[lod], index) for index, leaf in enumerate(leaves) if lod in leaf.lods]
        for run, index in sorted(runs):
            file = meta.filenames[run.file]
            coarser[index] = tiles.add(
                Tile(
                    printable(f"{file} (node {index})"),
                    coarser.get(index, -1),
                    level,
                    level,
                    near=lod,
                    volume=box_volume(leaves[index].low, leaves[index].high),
                    contents=(Content(access.root.url, quote(file), rows=run[1:]),),
                )
            )


def file_starts(tiles: Array) -> list[int]:
    uris = [contents[0].uri for contents in tiles["contents"]]
    return [row for row, uri in enumerate(uris) if not row or uri != uris[row - 1]]


def measure_splats(tiles: Array, access: Access, allowance: Allowance) -> Array:
    """Return a row of figures for each of the nodes, whose splats all lie in one SOG file."""
    rows = blank_rows(len(tiles))
    (content,) = tiles["contents"][0]
    name = name_of("", content.uri)
    try:
        with Ledger(allowance) as ledger, refusals_naming(name):
            file = File(access, content.base, ledger)
            position, size, file_bytes, images = _decode(file, content, name)
            for row, tile in zip(rows, tiles, strict=True):
                _measure_node(row, tile, position, size, file_bytes)
            rows["file_count"][0] = 1 + images
            # The images stay on the GPU as they are. The palette of harmonics has no row per splat.
            rows["geometry_gpu_bytes"] = 4 * min(images, 6) * rows["splat_count"]
            rows["aligned_low"], rows["aligned_high"] = rows["low"], rows["high"]
    except DamagedError as error:
        rows["problem"], rows["missing_count"] = printable(f"{name} {error}"), 1
        rows["file_count"][0] = 1
    return rows


def _decode(referrer: File, content: Content, name: str) -> tuple[Array, Array, int, int]:
    from splatflow.formats.sog.decode import decode_sog, parse_meta  # Only SOG needs Pillow.

    data, file = referrer.open(content.uri)
    own_bytes = file.ledger.bytes_read
    with as_damage("cannot be read: {}".format):
        meta = parse_meta(data, name)
    file_bytes = own_bytes + sum(file.size_of(quote(image)) for image in meta.files)
    file.claim(meta.count * _BYTES_PER_SPLAT, kept=True)
    needed = (meta.images[image] for image in ("means_l", "means_u", "scales"))
    images = {image: file.follow(quote(image))[0] for image in needed}
    with as_damage("cannot be read: {}".format):
        block = decode_sog(meta, images.__getitem__, ("position", "log_scale"))
    # The cap keeps a damaged codebook from overflowing the sums.
    size = np.exp(np.minimum(block["log_scale"].max(axis=1), 100), dtype=np.float64)
    return block["position"], size, file_bytes, len(meta.files)


def _measure_node(row: np.void, tile: np.void, position: Array, size: Array, whole: int) -> None:
    start, count = tile["contents"][0].rows
    stop = start + count
    if stop > len(size):
        row["missing_count"] = 1
        row["problem"] = (
            f"{tile['name']} has an offset out of range: it needs splats {start:,} to {stop:,} "
            f"of {len(size):,}"
        )
    elif count:
        points, sizes = position[start:stop], size[start:stop]
        low, high = np.array([(axis.min(), axis.max()) for axis in points.T], np.float64).T
        centre, half = tile["volume"][1:4], tile["volume"][4::4]
        row["low"], row["high"] = low, high
        row["outside"] = np.max([centre - half - low, high - centre - half], initial=0)
        row["model_count"], row["splat_count"] = 1, count
        # A node's share of the file, rounded so that the shares add up to the whole.
        row["byte_count"] = whole * stop // len(size) - whole * start // len(size)
        for part in PARTS:
            row[f"splat_size_{part}"] = getattr(sizes, part)()
            row[f"model_size_{part}"] = (high - low).max()
