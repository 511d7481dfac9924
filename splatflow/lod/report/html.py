"""`report.html`: one page that runs and loads nothing, so that it can be mailed or archived."""

import functools
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import jinja2
import numpy as np

from splatflow.core.arrays import Array
from splatflow.core.sizes import MB
from splatflow.lod.judge.findings import number
from splatflow.lod.report import charts, tile_map
from splatflow.lod.report.charts import Chart, Limit, chart
from splatflow.lod.report.result import Audit
from splatflow.lod.rules import limit_fields

MOST_PROBLEMS_SHOWN = 200


class _BytecodeCache(jinja2.BytecodeCache):
    """Compiling the template takes longer than filling it in.

    Jinja's own cache on disk runs a damaged file. It also writes with `tempfile`, which on Windows
    tries two billion names in a folder that may not be written.
    """

    def __init__(self, folder: Path) -> None:
        self._file = folder / f"report.{sys.implementation.cache_tag}.jinja-{jinja2.__version__}"

    def load_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        with suppress(OSError, zlib.error):
            bucket.bytecode_from_string(zlib.decompress(self._file.read_bytes()))

    def dump_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        with suppress(OSError):  # zlib's checksum also tells a file that is half written.
            self._file.write_bytes(zlib.compress(bucket.bytecode_to_string(), 1))


@functools.cache
def _template() -> jinja2.Template:
    """The cache misses an edit to these settings, so delete `__pycache__` after one."""
    folder = Path(__file__).parent
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        bytecode_cache=_BytecodeCache(folder / "__pycache__"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.jinja")


def report_html(audit: Audit) -> bytes:
    tables = audit.tables
    irrelevant = ("3D Tiles",) * (not tables.is_tileset) + ("streamed SOG",) * (not tables.is_sog)
    settings = [
        (field.name.replace("_", "-"), number(getattr(audit.rules, field.name)), field.metadata)
        for field in limit_fields()
        if not field.metadata["meaning"].startswith(irrelevant)
    ]
    with np.errstate(all="ignore"):
        plan = tile_map.TileMap(audit)
    page = _template().render(
        audit=audit,
        problems=audit.problems,
        most_problems=MOST_PROBLEMS_SHOWN,
        most_linked=tile_map.MOST_LINKED_BY_CAUSE,
        side=tile_map.SIDE,
        files=audit.files,
        plan=plan,
        charts=[each for each in _charts(audit) if each],
        frame=charts,
        settings=settings,
    )
    return page.encode(errors="backslashreplace")


def _charts(audit: Audit) -> Iterator[Chart | None]:
    tables, view, rules = audit.tables, audit.viewer.transitions, audit.rules
    unit, is_mesh = tables.unit, tables.unit == "triangle"

    def spread(values: Array) -> list[Array]:
        return [audit.at_level(values, level) for level in range(tables.level_count)]

    def passing(*ids: str) -> set[int]:
        found = {finding.level for finding in audit.findings if finding.id in ids}
        return set(range(tables.level_count)) - found

    def totals(name: str) -> list[Array]:
        return list(np.asarray(tables.levels[name], np.float64)[:, None])

    yield chart(f"{unit.title()}s", "In the whole level.", totals(f"{unit}_count"))
    if is_mesh:
        yield chart("Points", "In the whole level.", totals("point_count"))
    yield chart(
        "Growth",
        f"{unit.title()}s after refining, over those before.",
        spread(view.growth),
        [Limit(rules.per_level_min_triangle_increase, is_upper=False)],
    )
    yield chart(
        "Mean longest edge, in pixels" if is_mesh else "Mean splat size, in pixels",
        "At the switch to the finer level.",
        spread(view.detail_pixels),
        [Limit(rules.split_point_min_triangle_edge_length, is_upper=False)] * is_mesh,
        passing("TriangleMeanMaxEdgeTooSmall"),
    )
    cover_range = [
        Limit(rules.split_point_screen_cover_min, is_upper=False, first=1),
        Limit(rules.split_point_screen_cover_max, is_upper=True, first=1),
    ]
    coarsest = Limit(rules.split_point_screen_cover_furthest_split_max, is_upper=True, stop=1)
    share = "Share of the screen at the switch to the {} level."
    near_range = [coarsest, *cover_range] * (not tables.is_streamed)
    exempt = passing("NearScreenCoverOutOfRange", "NearScreenCoverAtCoarsestLodTooBig")
    yield chart("Near cover", share.format("finer"), spread(view.near_cover), near_range, exempt)
    far_range = [limit._replace(first=2) for limit in near_range[1:]]
    exempt = passing("FarScreenCoverOutOfRange")
    yield chart("Far cover", share.format("coarser"), spread(view.far_cover), far_range, exempt)
    yield chart(
        f"{unit.title()}s in one {tables.noun}",
        "What a viewer takes or leaves as a whole.",
        spread(tables.tiles[f"{unit}_count"]),
        [Limit(rules.max_triangles_per_tile if is_mesh else rules.max_points_per_tile, True)],
    )
    if not tables.is_streamed:
        yield chart(
            "Draw calls in one tile",
            "One for each primitive of each node.",
            spread(tables.tiles["primitive_count"]),
            [Limit(rules.max_draw_calls_per_tile, is_upper=True)],
        )
        yield chart(
            "Textures in one tile, in MB",
            "As they are held on the GPU.",
            spread(tables.tiles["texture_gpu_bytes"] / MB),
            [Limit(rules.max_texture_megabytes_per_tile, is_upper=True)],
        )
