"""Put the chosen volumes and errors into a tileset's JSON, and list what changed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.wording import counted, listed
from splatflow.lod.judge.findings import number
from splatflow.lod.repair.errors import TOP_TOO_SMALL, error_repairs
from splatflow.lod.repair.volumes import (
    LOOSE,
    OUTSIDE,
    OUTSIDE_ANCESTOR,
    extents_to_hold,
    fitted_box,
    volume_repairs,
)
from splatflow.lod.report.result import Audit, wrapped
from splatflow.lod.sources.hierarchy import Hierarchy, TilesetFile
from splatflow.lod.sources.tileset import content_objects

_LEAST_CONDITION = 1e-9


class Change(NamedTuple):
    name: str
    """The tile's, or the file's for its top-level error."""
    key: str
    before: Any
    """The value in the JSON, or None if it had none."""
    after: Any
    rule: str
    detail: str
    """All of that in words."""


class Unmended(NamedTuple):
    rules: tuple[str, ...]
    fault: bool
    tiles: tuple[str, ...]
    """Empty for advice on the distances of whole levels."""
    advice: str


@dataclass(frozen=True)
class Repair:
    path: str
    changes: list[Change]
    unmended: list[Unmended]

    def text(self) -> str:
        heading = counted(len(self.changes), "change") if self.changes else "No change"
        lines = ["", f"{self.path}: {heading}.", *(f"   {at.detail}" for at in self.changes)]
        for left in self.unmended:
            kind, where = "fault" if left.fault else "advice", listed(list(left.tiles), 5)
            title = f"Not mended ({kind}): {', '.join(left.rules)}{f', in {where}' * bool(where)}"
            lines += ["", wrapped(title, ""), wrapped(left.advice)]
        return "\n".join(lines)


class Mender:
    """Edits the JSON that a hierarchy has kept."""

    def __init__(self, audit: Audit, hierarchy: Hierarchy) -> None:
        self._audit, self._declared, self._entries = audit, hierarchy.tiles, hierarchy.entries
        self.changes: list[Change] = []
        self.files: dict[TilesetFile, None] = {}
        """Those that have changed, in order."""
        self._left: dict[str, Array] = {}
        is_listed, self._scales = np.zeros(len(self._declared), bool), np.ones(len(self._declared))
        for row in self._entries:
            is_listed[row] = True
            self._scales[row] = np.linalg.norm(self._transform(row)[:3, :3], axis=0).max()
        with np.errstate(all="ignore"):
            self._mend_volumes(is_listed & ~self._declared["implicit"])
            self._mend_errors(is_listed & (self._scales > 0))

    def unmended(self) -> Iterator[Unmended]:
        audit, names = self._audit, self._declared["name"]
        for rule, flags in self._left.items():
            if flags.any():
                checks = (check for check in audit.verdict.marked if check.id == rule)
                fault = any((flags & check.faulty).any() for check in checks)
                advice = (
                    "Implicit tiling decides these values, or a transform flattens the tile. "
                    "Tile the content again."
                )
                yield Unmended((rule,), fault, tuple(names[flags]), advice)
        on_distances: dict[str, None] = {}
        for cause in audit.verdict.causes:
            if not (tiles := tuple(names[audit.breaks(cause.rules[0])])):
                on_distances |= dict.fromkeys(cause.rules)
            elif cause.rules[0] not in (*self._left, TOP_TOO_SMALL):
                yield Unmended(cause.rules, cause.fault, tiles, cause.advice)
        if on_distances:
            advice = "These trade cost against detail. An audit of the new file gives the factors."
            yield Unmended(tuple(on_distances), False, (), advice)

    def _transform(self, row: int) -> Array:
        return np.asarray(self._declared["transform"][row])

    def _mend_volumes(self, movable: Array) -> None:
        tree = self._audit.viewer.tree
        for row in np.flatnonzero(movable).tolist():
            spans = np.linalg.svd(self._transform(row)[:3, :3], compute_uv=False)
            movable[row] = spans[2] > _LEAST_CONDITION * spans[0]
        found = volume_repairs(self._audit, self._declared, movable)
        self._left |= found.left
        old = tree.boxes("volume", slice(None))

        def fit(row: int, owner: dict[str, Any], key: str, rule: str, *corners: Array) -> None:
            low, high = corners[0][row], corners[1][row]
            box = {"box": fitted_box(low, high, tree.axes, self._transform(row))}
            words = f" to {_sides(high - low)}"
            if owner is self._entries[row].tile:
                shift = np.linalg.norm((low + high) / 2 @ tree.axes - old[row, :1], axis=1)
                sides = 2 * np.linalg.norm(old[row, 1:], axis=1)
                words = f" from {_sides(sides)}{words}, moved by {_sides(shift)}"
            self._set(row, owner, key, box, rule, words)

        extents, outside = extents_to_hold(tree), self._audit.breaks(OUTSIDE)
        for row in np.flatnonzero(found.small | found.loose).tolist():
            rule = OUTSIDE if outside[row] else LOOSE if found.loose[row] else OUTSIDE_ANCESTOR
            fit(row, self._entries[row].tile, "boundingVolume", rule, *extents)
        own = tree.tiles["aligned_low"], tree.tiles["aligned_high"]
        for row, index in found.contents:
            uri = self._declared["contents"][row][index].uri
            for content in content_objects(self._entries[row].tile):
                if uri in (content.get("uri"), content.get("url")):
                    corners = extents if tree.tiles["missing_count"][row] else own
                    fit(row, content, "content.boundingVolume", OUTSIDE, *corners)

    def _mend_errors(self, is_listed: Array) -> None:
        found = error_repairs(self._audit, is_listed)
        self._left |= found.left
        for row in np.flatnonzero((found.top_rules != "") | (found.rules != "")).tolist():
            tile, file = self._entries[row]
            for owner, value, rule in (
                (file.json, found.tops[row], found.top_rules[row]),
                (tile, found.errors[row], found.rules[row]),
            ):
                if rule:
                    error = float(f"{value / self._scales[row]:.12g}")
                    before = owner.get("geometricError")
                    was = "none" if before is None else number(float(before))
                    words = f" from {was} to {number(error)}"
                    self._set(row, owner, "geometricError", error, rule, words)

    def _set(
        self, row: int, owner: dict[str, Any], key: str, value: Any, rule: str, words: str
    ) -> None:
        file, member = self._entries[row].file, key.rpartition(".")[2]
        name = file.name if owner is file.json else self._declared["name"][row]
        detail = f"{name}: {key}{words} ({rule})"
        self.changes.append(Change(name, key, owner.get(member), value, rule, detail))
        owner[member], self.files[file] = value, None


def _sides(lengths: Array) -> str:
    return " × ".join(number(round(length, 6)) for length in lengths.tolist())


repair_text = Repair.text
