"""`lod-meta.json`: the tree that says which rows of which SOG file draw a region at each level."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from splatflow.core.errors import SplatflowError
from splatflow.core.version import __version__
from splatflow.formats.sog.json_fields import Fields, dump_json

MAX_LEVELS = 64
MAX_DEPTH = 128
_MAX_ROWS = 2**32

Point = tuple[float, float, float]


class LeafRows(NamedTuple):
    """Consecutive rows of the SOG file at an index of `LodMeta.filenames`."""

    file: int
    offset: int
    count: int  # type: ignore[assignment]


@dataclass(frozen=True)
class LodNode:
    """A box with either children, or a run for each level that has splats there."""

    low: Point
    high: Point
    children: tuple["LodNode", ...] = ()
    lods: Mapping[int, LeafRows] = field(default_factory=dict)

    def walk(self) -> Iterator["LodNode"]:
        yield self
        for child in self.children:
            yield from child.walk()


@dataclass(frozen=True)
class LodMeta:
    """A streamed scene. Level 0 is the finest, and levels are alternatives to one another."""

    levels: int
    filenames: tuple[str, ...]
    tree: LodNode
    environment: str | None = None
    model: str | None = None
    comments: tuple[str, ...] = ()

    def leaves(self) -> list[LodNode]:
        """Return the nodes that hold splats, depth first."""
        return [node for node in self.tree.walk() if node.lods]

    def runs(self, level: int) -> list[LeafRows]:
        """Return a level's rows in the order of the files, with adjoining runs joined."""
        joined: list[LeafRows] = []
        for run in sorted(node.lods[level] for node in self.leaves() if level in node.lods):
            last = joined[-1] if joined else None
            if last and (last.file, last.offset + last.count) == (run.file, run.offset):
                joined[-1] = last._replace(count=last.count + run.count)
            elif run.count:
                joined.append(run)
        return joined

    @property
    def counts(self) -> list[int]:
        """The number of splats in each level."""
        counts = [0] * self.levels
        for node in self.leaves():
            for level, run in node.lods.items():
                counts[level] += run.count
        return counts


def parse_lod_meta(data: bytes, name: str) -> LodMeta:
    """Check and parse a `lod-meta.json`; `name` is what errors call it."""
    root = Fields.parse(data, name)
    # The first published scenes have no version and no counts.
    if root.has("version") and root.raw["version"] != 1:
        raise SplatflowError(
            f"{name} is streamed SOG version {root.raw['version']!r:.20}, and only version 1 can "
            "be read. Upgrade splatflow, or export the scene as PLY."
        )
    levels = root.integer("lodLevels", 1, MAX_LEVELS)
    filenames = root.file_names("filenames")
    environment = root.raw.get("environment")
    meta = LodMeta(
        levels,
        filenames,
        _parse_node(root.child("tree"), levels, len(filenames), depth=0),
        root.file_name("environment", environment) if environment else None,
        root.model(),
        root.comments(),
    )
    if root.has("counts") and root.raw["counts"] != meta.counts:
        raise root.wrong("counts", f"what its tree holds, {meta.counts}")
    return meta


def dump_lod_meta(meta: LodMeta) -> bytes:
    counts = meta.counts
    return dump_json(
        {
            "version": 1,
            "asset": {"generator": f"splatflow {__version__}"},
            "count": sum(counts),
            "model": meta.model,
            "counts": counts,
            "lodLevels": meta.levels,
            "environment": meta.environment,
            "filenames": list(meta.filenames),
            "tree": _dump_node(meta.tree),
            "comments": list(meta.comments) or None,
        }
    )


def _parse_node(node: Fields, levels: int, files: int, depth: int) -> LodNode:
    if depth > MAX_DEPTH:
        raise node.damaged(f"its tree is more than {MAX_DEPTH} nodes deep")
    bound = node.child("bound")
    children = node.raw["children"] if node.has("children") else []
    if not isinstance(children, list):
        raise node.wrong("children", "a list of nodes")
    lods = {}
    if node.has("lods"):
        table = node.child("lods")
        for key in table.raw:
            if not (key.isascii() and key.isdigit() and len(key) < 4 and int(key) < levels):
                raise node.damaged(f"a node has level {key!r:.20}, but lodLevels is {levels}")
            run = table.child(key)
            lods[int(key)] = LeafRows(
                run.integer("file", 0, files - 1),
                run.integer("offset", 0, _MAX_ROWS),
                run.integer("count", 0, _MAX_ROWS),
            )
    below = (Fields(child, node.name, "a node's child.") for child in children)
    return LodNode(
        bound.vector("min"),
        bound.vector("max"),
        tuple(_parse_node(child, levels, files, depth + 1) for child in below),
        lods,
    )


def _dump_node(node: LodNode) -> dict[str, Any]:
    bound = {"min": [float(x) for x in node.low], "max": [float(x) for x in node.high]}
    if node.children:
        return {"bound": bound, "children": [_dump_node(child) for child in node.children]}
    lods = {
        str(level): {key: int(value) for key, value in run._asdict().items()}
        for level, run in sorted(node.lods.items())
    }
    return {"bound": bound, "lods": lods}
