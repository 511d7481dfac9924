"""Measure what the compressed PLY's quantization does to positions."""

from functools import partial

import numpy as np

from splatflow.core.resources import Resources
from splatflow.core.summary import Summary
from splatflow.engine.job import Job
from splatflow.engine.plan import Plan, PlanContext
from splatflow.formats.ply.compressed import decode
from splatflow.formats.ply.compressed_encode import encode
from splatflow.splats.cloud import Cloud
from splatflow.splats.sort.records import Rows, positions_in
from splatflow.splats.writers.packing import Packer


def position_error(cloud: Cloud, order: str, resources: Resources | None = None) -> Summary:
    """Summarize the distance from each splat to where a viewer would draw it."""
    rows = Packer(cloud, order).rows

    def plan(_: PlanContext) -> Plan[Summary]:
        measuring = rows.ranges("Measuring")
        return Plan([measuring], lambda space: sum(measuring.run(space, _distances), Summary()))

    return Job(partial(rows.plan, then=plan), inputs=cloud.inputs).run(resources)


def _distances(rows: Rows) -> Summary:
    tables, _ = encode(rows.records, rows.order.windows(), len(rows), coeffs=0)
    drawn = decode(tables)["position"]
    return Summary.of(np.linalg.norm(drawn - positions_in(rows.records)[rows.order[:]], axis=1))
