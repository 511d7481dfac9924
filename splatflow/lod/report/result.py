"""A finished audit, and the tables that the terminal and the report both show."""

import re
import textwrap
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import get_args

import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.sizes import format_size
from splatflow.core.wording import counted
from splatflow.lod.judge.cost_impact import MEASURES, amount
from splatflow.lod.judge.costs import Cost, Viewer
from splatflow.lod.judge.findings import Finding, number
from splatflow.lod.judge.verdict import Verdict
from splatflow.lod.measure.tables import Tables
from splatflow.lod.rules import FailOn, LodRules, fails

CAUSES_FIRST = 5
_LINE_WIDTH = 100
_WORST_PRINTED = 3
_PART = re.compile(r" \((node|chunk) \d+\)$")

Table = list[list[str]]
"""A row of headings, and the rows of cells."""


@dataclass(frozen=True)
class Audit:
    title: str
    viewer: Viewer
    verdict: Verdict

    @property
    def tables(self) -> Tables:
        return self.viewer.tree.tables

    @property
    def rules(self) -> LodRules:
        return self.viewer.rules

    @property
    def findings(self) -> list[Finding]:
        return self.verdict.findings

    @cached_property
    def problems(self) -> list[str]:
        """Why each damaged or missing file could not be measured."""
        return [problem for problem in dict.fromkeys(self.tables.tiles["problem"]) if problem]

    @property
    def fails(self) -> bool:
        return any(finding.fails for finding in self.findings)

    @property
    def would_fail_on(self) -> list[FailOn]:
        return [at for at in get_args(FailOn) if any(fails(f.fault, at) for f in self.findings)]

    def breaks(self, rule: str) -> Array:
        """Return a flag for each tile that a rule singles out."""
        flags = (check.breaks for check in self.verdict.marked if check.id == rule)
        return next(flags, np.zeros(self.viewer.tree.count, bool))

    def at_level(self, values: Array, level: int) -> Array:
        """Return the values of a level's tiles, without those that do not apply."""
        chosen = values[self.viewer.tree.is_node & (self.viewer.tree.level == level)]
        return np.asarray(chosen[~np.isnan(chosen)])

    def distances(self, level: int) -> tuple[float, float]:
        """Return the means of a level's near and far distances, over the tiles that have one."""
        at = self.viewer.transitions
        near, far = (self.at_level(values, level) for values in (at.near, at.far))
        return _bounded_mean(near) if len(near) else 0.0, _bounded_mean(far)

    def lod(self, level: int) -> int:
        """Return a level's number in streamed SOG, which counts from the finest."""
        return int(self.at_level(self.tables.tiles["lod"], level)[0])

    @cached_property
    def files(self) -> list[str]:
        """For each level, a pattern that the names of its files fit."""
        return [*map(self._files, range(self.tables.level_count))]

    def _files(self, level: int) -> str:
        tree = self.viewer.tree
        names = tree.tiles["name"][tree.is_node & (tree.level == level)]
        paths = [_PART.sub("", name).split("/") for name in names]
        if len(set(map(len, paths))) > 1:
            return _pattern(set(map("/".join, paths)), "**")
        return "/".join(_pattern(set(parts), "*") for parts in zip(*paths, strict=True))

    def weight_table(self) -> Table:
        return _table([self._weights(level) for level in range(self.tables.level_count)])

    def transition_table(self) -> Table:
        return _table([self._transition(level) for level in range(self.tables.level_count)])

    def view_table(self) -> Table:
        return _table([self._costs(view.name, view.cost) for view in self.viewer.views], "view")

    def first_picture_table(self) -> Table:
        rows = [self._costs(view.name, view.first_picture) for view in self.viewer.views]
        return _table(rows, "first picture")

    def summary(self) -> str:
        causes, tiles = self.verdict.causes, self.tables.tiles
        faults = sum(cause.fault for cause in causes)
        summary = "No findings."
        if causes:
            summary = (
                f"{counted(len(self.findings), 'finding')} from {counted(len(causes), 'cause')}, "
                f"with {counted(faults, 'fault') if faults else 'no fault'}."
            )
        gaps = []
        if unread := len(set(tiles["problem"][tiles["missing_count"] > 0])):
            gaps.append(f"{counted(unread, 'file')} could not be measured")
        if bare := int(np.count_nonzero(tiles.get("missing_texture_count", 0))):
            gaps.append(f"an image is missing in {counted(bare, 'tile')}")
        if gaps:
            summary += f" This audit is incomplete: {', and '.join(gaps)}."
        return summary

    def text(self) -> str:
        lines, causes = [f"{self.title}: {self.summary()}"], self.verdict.causes
        for rank, cause in enumerate(causes[:CAUSES_FIRST], 1):
            lines += ["", wrapped(f"{rank}. {cause.heading}", ""), wrapped(cause.summary)]
            lines += [f"     {offender.detail}" for offender in cause.worst[:_WORST_PRINTED]]
            lines.append(wrapped(cause.advice))
        if others := causes[CAUSES_FIRST:]:
            lines += ["", "The report also has:", *(wrapped(cause.heading) for cause in others)]
        tables = self.view_table(), self.first_picture_table(), self.weight_table()
        for table in (*tables, self.transition_table()):
            widths = [max(map(len, column)) for column in zip(*table, strict=True)]
            lines += ["", *("  ".join(map(str.rjust, row, widths)) for row in table)]
        return "\n".join(lines)

    @cached_property
    def _units(self) -> dict[str, Array]:
        """The counts by level of each kind of element that the asset has."""
        levels = self.tables.levels
        splats = levels["splat_count"]
        counts = {
            "triangles": levels.get("triangle_count", 0 * splats),
            "points": levels.get("point_count", splats) - splats,
            "splats": splats,
        }
        return {name: counts[name] for name in counts if counts[name].any()}

    def _costs(self, name: str, cost: Cost) -> dict[str, str]:
        absent = {"triangles", "points", "splats"} - self._units.keys()
        shown = [key for key in MEASURES if key not in absent]
        cells = {"": name, f"{self.tables.noun}s drawn": f"{cost.drawn_tiles:,}"}
        return cells | {MEASURES[key]: amount(cost, key) for key in shown}

    def _level(self, level: int) -> dict[str, str]:
        return {"level": str(level)} | ({"lod": str(self.lod(level))} if self.tables.is_sog else {})

    def _weights(self, level: int) -> dict[str, str]:
        levels = self.tables.levels

        def total(*names: str) -> int:
            return sum(int(levels[name][level]) for name in names if name in levels)

        cells = self._level(level) | {f"{self.tables.noun}s": f"{total('node_count'):,}"}
        cells |= {name: f"{counts[level]:,}" for name, counts in self._units.items()}
        if not self.tables.is_streamed:
            cells["draw calls"] = f"{total('primitive_count'):,}"
        cells["bytes"] = format_size(total("byte_count", "texture_file_bytes"))
        if "texture_count" in levels and levels["texture_count"].any():
            cells["of which textures"] = format_size(total("texture_byte_count"))
            cells["megapixels"] = number(total("texture_pixel_count") / 1e6)
        return cells | {"GPU memory": format_size(total("geometry_gpu_bytes", "texture_gpu_bytes"))}

    def _transition(self, level: int) -> dict[str, str]:
        levels, at = self.tables.levels, self.viewer.transitions

        def median(values: Array) -> str:
            chosen = np.sort(self.at_level(values, level))
            return number(chosen[len(chosen) // 2] if len(chosen) else np.nan)

        cells = self._level(level) | {
            "distance": " to ".join(map(number, self.distances(level))),
            "node size": number(levels["node_size_mean"][level]),
        }
        if self.tables.is_streamed:
            cells["splat size"] = number(levels["splat_size_mean"][level])
            cells["splat px"] = median(at.detail_pixels)
        elif "triangles" in self._units:
            cells["edge"] = number(levels["triangle_max_edge_mean"][level])
            cells["edge px"] = median(at.detail_pixels)
        return cells | {"cover": median(at.near_cover), "growth": median(at.growth)}


def _table(rows: list[dict[str, str]], corner: str = "") -> Table:
    return [[heading or corner for heading in rows[0]], *(list(row.values()) for row in rows)]


def _pattern(names: set[str], wildcard: str) -> str:
    if len(names) == 1:
        return next(iter(names))
    start = commonprefix(list(names))  # noqa: RUF071
    end = commonprefix([name[len(start) :][::-1] for name in names])[::-1]  # noqa: RUF071
    # In a single folder, the length of a name is often all that tells its level.
    lengths = {len(name) - len(start + end) for name in names}
    is_even = len(lengths) == 1 and wildcard == "*"
    return f"{start}{'?' * lengths.pop() if is_even else wildcard}{end}"


def _bounded_mean(distances: Array) -> float:
    bounded = distances[np.isfinite(distances)]
    return float(bounded.mean()) if len(bounded) else np.inf


def wrapped(text: str, indent: str = "   ") -> str:
    return textwrap.fill(text, _LINE_WIDTH, initial_indent=indent, subsequent_indent="   ")


audit_text = Audit.text
