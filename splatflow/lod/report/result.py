"""A finished audit, and the table of levels that the terminal and the report both show."""

import textwrap
from dataclasses import dataclass

import numpy as np

from splatflow.core.sizes import format_size
from splatflow.formats.gltf.buffers import Array
from splatflow.lod.findings import Finding, number
from splatflow.lod.measure.tables import Tables
from splatflow.lod.rules import LodRules
from splatflow.lod.view import View

_LINE_WIDTH = 100
_WORST_PRINTED = 3


@dataclass(frozen=True)
class Audit:
    tables: Tables
    view: View
    rules: LodRules
    findings: list[Finding]

    @property
    def problems(self) -> list[str]:
        """Why each damaged or missing file could not be measured."""
        return [problem for problem in dict.fromkeys(self.tables.tiles["problem"]) if problem]

    def at_level(self, values: Array, level: int) -> Array:
        """Return the values of a level's tiles, without those that do not apply."""
        chosen = values[self.view.is_node & (self.tables.tiles["level"] == level)]
        return np.asarray(chosen[~np.isnan(chosen)])

    def distances(self, level: int) -> tuple[float, float]:
        """Return the means of a level's near and far distances, over the tiles that have one."""
        near, far = (self.at_level(values, level) for values in (self.view.near, self.view.far))
        return _bounded_mean(near) if len(near) else 0.0, _bounded_mean(far)

    def lod(self, level: int) -> int:
        """Return a level's number in streamed SOG, which counts from the finest."""
        return int(self.at_level(self.tables.tiles["lod"], level)[0])

    def level_table(self) -> list[list[str]]:
        """Return a row of headings, and a row for each level."""
        rows = [self._level_cells(level) for level in range(self.tables.level_count)]
        return [list(rows[0]), *(list(row.values()) for row in rows)]

    def verdict(self) -> str:
        count, missing = len(self.findings), len(self.problems)
        verdict = f"{count or 'No'} finding{'s' * (count != 1)}."
        if missing:
            files = "1 file" if missing == 1 else f"{missing:,} files"
            verdict += f" This audit is incomplete: {files} could not be measured."
        return verdict

    def text(self) -> str:
        table = self.level_table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in table]
        for finding in self.findings:
            lines += ["", f"Level {finding.level}: {finding.id}", _wrapped(finding.summary)]
            lines += [f"    {offender.detail}" for offender in finding.worst[:_WORST_PRINTED]]
            lines.append(_wrapped(finding.advice))
        return "\n".join([*lines, "", self.verdict()])

    def _level_cells(self, level: int) -> dict[str, str]:
        levels, splats = self.tables.levels, self.tables.unit == "splat"

        def median(values: Array) -> str:
            chosen = np.sort(self.at_level(values, level))
            return number(chosen[len(chosen) // 2] if len(chosen) else np.nan)

        cells = {"level": str(level)} | ({"lod": str(self.lod(level))} if splats else {})
        cells["nodes" if splats else "tiles"] = f"{levels['node_count'][level]:,}"
        cells[f"{self.tables.unit}s"] = f"{levels[f'{self.tables.unit}_count'][level]:,}"
        if not splats and levels["point_count"].any():
            cells["points"] = f"{levels['point_count'][level]:,}"
        detail = "splat_size_mean" if splats else "triangle_max_edge_mean"
        return cells | {
            "bytes": format_size(int(levels["byte_count"][level])),
            "node size": number(levels["node_size_mean"][level]),
            "splat size" if splats else "edge": number(levels[detail][level]),
            "distance": " to ".join(map(number, self.distances(level))),
            "splat px" if splats else "edge px": median(self.view.detail_pixels),
            "cover": median(self.view.near_cover),
            "growth": median(self.view.growth),
        }


def _bounded_mean(distances: Array) -> float:
    bounded = distances[np.isfinite(distances)]
    return float(bounded.mean()) if len(bounded) else np.inf


def _wrapped(text: str) -> str:
    return textwrap.fill(text, _LINE_WIDTH, initial_indent="  ", subsequent_indent="  ")
