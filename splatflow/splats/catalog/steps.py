"""The steps on clouds that are not edits: opening, merging, writing and measuring."""

from dataclasses import replace

from splatflow.core.records import Step
from splatflow.splats.catalog.inputs import INPUTS
from splatflow.splats.catalog.outputs import MAPS, OUTPUTS, PICTURES

EACH_NAME = "{name}"
OPEN = Step(
    "open_cloud",
    ".splats.sources.open:opened",
    takes=None,
    formats=INPUTS,
    reads="paths",
    resizes="level",
)
EACH = Step(
    "convert_each",
    ".pipeline.each:converting_each",
    takes=None,
    gives=None,
    formats=[*INPUTS, *OUTPUTS],
    reads="paths",
    reads_as=OPEN.name,
    writes_many=True,
)
WRITE = Step("write_cloud", ".splats.writers.write:cloud_job", gives=None, formats=OUTPUTS)
RENDER = replace(WRITE, name="render", formats=PICTURES, also_reads="track")
COMPARE = Step(
    "compare",
    ".splats.quality.compare:comparison_job",
    arity=2,
    gives=None,
    text=".splats.quality.compare:comparison_text",
    destination="report",
    also_writes="change",
    gate="min_psnr",
)
INFO = Step("info", ".splats.info:info_job", gives=None, text=".splats.info:info_text")
STEPS = [
    OPEN,
    Step("merge_clouds", ".splats.merge:merging", arity=None),
    Step("surface_model", ".splats.maps.grids:surface_job", gives="terrain"),
    WRITE,
    EACH,
    RENDER,
    replace(WRITE, name="orthophoto", formats=MAPS),
    COMPARE,
    INFO,
]
