"""The plan of a map of change, and its volumes and areas."""

import json
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from splatflow.core.arguments import number, number_between
from splatflow.core.errors import SplatflowError, require
from splatflow.core.sizes import MB, batches, ceil_div
from splatflow.engine.calls import Call
from splatflow.engine.plan import Plan, PlanContext, Stage, surveyed
from splatflow.engine.workspace.workspace import Workspace
from splatflow.formats.splat_values import Array
from splatflow.place.axes import Up
from splatflow.place.crs import parsed
from splatflow.splats.cloud import Cloud
from splatflow.splats.frames import frame_of
from splatflow.splats.maps.change import squares
from splatflow.splats.maps.change.regions import Limits, real_names
from splatflow.splats.maps.change.scans import Surveyed
from splatflow.splats.maps.geotiff import encoding
from splatflow.splats.maps.sheet import MapGrid, MapRequest, spacing_of, usual_pixel
from splatflow.splats.render import bins
from splatflow.splats.render.drawing import STRIP_BYTES, Mosaic, Patch, footprints_held, projecting
from splatflow.splats.scene.sample import Sample
from splatflow.storage.address import PathLike
from splatflow.storage.location import Location

# In the spacings of the coarser scan's splats: the usual noise, and a splat that is only a blur.
_NOISE, _BLUR = 1 / 3, 12
_SQUARE_BYTES, _SMALL_SIDE = 40 * MB, 1024


class Change(NamedTuple):
    figures: dict[str, Any]
    small_map: Array


@dataclass(frozen=True)
class ChangeRequest:
    destination: Location
    pixel_size: float | None
    noise: float | None

    @classmethod
    def of(cls, path: PathLike, pixel_size: Any, noise: Any) -> "ChangeRequest":
        if not (file := Location.of(path)).name.lower().endswith((".tif", ".tiff")):
            raise SplatflowError(f"A map of change is a GeoTIFF, so {file} must end in .tif.")
        require("rasterio", "geotiff", "Writing a GeoTIFF")
        size = None if pixel_size is None else number("pixel_size", pixel_size, positive=True)
        return cls(file, size, None if noise is None else number_between("noise", noise, 0, 1e30))

    def outline(self, a: Cloud, b: Cloud, context: PlanContext) -> Plan[Change]:
        """Return the plan as far as it can be known before the survey."""
        request = MapRequest(self.pixel_size, None, None)
        rest = self._subtracting((a, b), request.stand_in(a), (), Limits(0, 1, 1), context)
        return Plan([request.plan(a, context), rest], rest.run)

    def plan(
        self, a: Surveyed, b: Surveyed, shift: Array, up: Up, context: PlanContext
    ) -> Plan[Change]:
        """`shift` takes A's positions to B's."""
        if not isinstance(up, str) or (frame_of(a.cloud).crs and up != "z"):
            raise SplatflowError(
                "A map of change looks straight down on the scans' CRS. Leave out --up, and if "
                "only one of them stands on the globe, convert it with --to-crs first."
            )
        spacing = max(spacing_of(a.sample), spacing_of(b.sample))
        # A pixel that is coarser than the splats would blur a narrow trench shut.
        size = self.pixel_size or usual_pixel(spacing / 2, a.sample.bulk)
        noise = float(f"{_NOISE * spacing:.2g}") if self.noise is None else self.noise
        request, clouds = MapRequest(size, None, up), (a.cloud, b.cloud)

        def rest(found: tuple[MapGrid, Sample] | None) -> Plan[Change]:
            sheet, sample = found or (request.stand_in(a.cloud), None)
            camera, other = sheet.camera, b.sample.fence - shift
            fence = np.array([np.fmin(camera.fence, other)[0], np.fmax(camera.fence, other)[1]])
            sheet = replace(sheet, camera=replace(camera, fence=fence, enormous=_BLUR * spacing))
            samples = (sample, b.sample) if sample else ()
            limits = Limits(noise, spacing, size)
            return self._subtracting(clouds, sheet, samples, limits, context, shift)

        return surveyed(request.plan(a.cloud, context), rest)

    def _subtracting(
        self,
        clouds: tuple[Cloud, Cloud],
        sheet: MapGrid,
        samples: tuple[Sample, ...],
        limits: Limits,
        context: PlanContext,
        shift: Array | float = 0,
    ) -> Plan[Change]:
        camera = sheet.camera
        cameras = camera, camera.moved(np.zeros(3) + shift)
        projections = [
            projecting(cloud, [own], sample, context)
            for cloud, own, sample in zip(clouds, cameras, samples or (None, None), strict=True)
        ]
        expected = max(plan.scratch_bytes for plan in projections) // bins.RECORD_BYTES
        fixed, pixels = STRIP_BYTES + 2 * _SQUARE_BYTES, camera.width * camera.height
        capacity = footprints_held(context.budget.task_bytes - fixed, expected)
        rows, columns = (batches(side, squares.SIDE) for side in (camera.height, camera.width))
        places = [*product(range(len(rows)), range(len(columns)))]
        subtracting, grouping, summing = (
            Stage(name, places, held, scratch_bytes=pixels * size, purpose="measuring change")
            for name, held, size in (
                ("Subtracting", fixed + capacity * bins.SORTING_BYTES, squares.EVIDENCE_BYTES),
                ("Grouping", 2 * _SQUARE_BYTES, squares.NAME_BYTES),
                ("Summing", 2 * _SQUARE_BYTES, 4),
            )
        )
        file = encoding(sheet, clouds[0], self.destination, "change", context)
        step = 1 << (ceil_div(max(camera.width, camera.height), _SMALL_SIDE) - 1).bit_length()

        def patches_in(folder: Location) -> dict[tuple[int, int], Patch]:
            return {
                (i, j): Patch(folder / f"{i}-{j}", x.start, y.start, len(x), len(y))
                for (i, y), (j, x) in product(enumerate(rows), enumerate(columns))
            }

        def run(workspace: Workspace) -> Change:
            drawn = (plan.run(workspace).squares(squares.SIDE, capacity) for plan in projections)
            scans = dict(zip(places, zip(*drawn, strict=True), strict=True))
            found, named, changes = (patches_in(workspace.folder("change")) for _ in range(3))
            workspace.run(
                subtracting,
                lambda at: Call(squares.subtract, scans[at], sheet.stencil, limits, found[at]),
            )
            regions = workspace.run(
                grouping, lambda at: Call(squares.group, _around(found, at), limits, named[at])
            )
            real = dict(zip(places, real_names(regions, limits), strict=True))

            def summed(at: tuple[int, int]) -> Call:
                near = _around(found, at), _around(named, at), np.concatenate(_around(real, at))
                return Call(squares.total, *near, limits, step, changes[at])

            totals, small = zip(*workspace.run(summing, summed), strict=True)
            figures = _figures(np.array(totals), [*changes.values()], sheet, clouds[0])
            figures |= {"noise": limits.noise, "pixel_size": sheet.pixel_size}
            tags = {f"splatflow_{name}": json.dumps(figure) for name, figure in figures.items()}
            file.run(workspace, Mosaic([*changes.values()], squares.no_change), tags)
            by_row = [[*small[at.start : at.stop]] for at in batches(len(places), len(columns))]
            return Change(figures, np.block(by_row))

        return Plan([*projections, subtracting, grouping, summing, file], run)


def _around(by_place: dict[tuple[int, int], Any], place: tuple[int, int]) -> list[Any]:
    near = product(*(range(at - 1, at + 2) for at in place))
    return [by_place[at] for at in near if at in by_place]


def _figures(totals: Array, patches: list[Patch], sheet: MapGrid, cloud: Cloud) -> dict[str, Any]:
    """Return the sums in the map's own unit, as they are on the ground."""
    frame, size = frame_of(cloud), sheet.pixel_size
    left, top, width, height = np.array([patch[1:] for patch in patches]).T
    middles = sheet.west + (left + width / 2) * size, sheet.north - (top + height / 2) * size
    along_x, along_y = frame.ground_scale(*middles)
    _, across, up = frame.units
    sums = (totals.T * (along_x / across * along_y / across)).sum(axis=1) * size * size
    sums[:2] *= abs(up) / across
    figures: dict[str, Any] = dict(zip(squares.Totals._fields, sums.tolist(), strict=True))
    if not figures["compared_area"]:
        raise SplatflowError(
            "There is no change to measure: seen from above, the two scans have no surface in "
            "common. Check that they are aligned, which axis is up, and any crop."
        )
    return figures | {"unit": parsed(frame.crs).axis_info[0].unit_name if frame.crs else None}
