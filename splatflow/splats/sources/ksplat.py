"""Open a `.ksplat` file, by ranged reads of its fixed-size records."""

from functools import partial
from typing import Any

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import batches
from splatflow.formats.ksplat import Section, decode_ksplat, headers_size, parse_sections
from splatflow.formats.splat_values import Array, Block, with_padded_harmonics
from splatflow.splats.cloud import Cloud, rows_per_block, splat_bytes
from splatflow.splats.sources.far import centred
from splatflow.splats.sources.probed import ProbedFile
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read

_SAMPLE_ROWS = 256


def open_ksplat(found: ProbedFile) -> Cloud:
    location, size, name = found.location, found.stat.size, str(found.location)
    sections = parse_sections(location.read(0, headers_size(found.start, size, name)), size, name)
    if not sections:
        raise found.empty()
    coeffs = max(section.coeffs for section in sections)
    parts = [
        (len(rows), partial(_read, location, section, rows, coeffs))
        for section in sections
        for rows in batches(section.count, rows_per_block(splat_bytes(coeffs)))
    ]
    requests = (3 if sections[0].level else 1) * requests_to_read(location)
    cloud = Cloud.of(found.token, parts, coeffs, inputs=[location], requests=requests)
    sample = _read(location, sections[0], range(min(sections[0].count, _SAMPLE_ROWS)), coeffs)
    return centred(found, cloud, sample["position"])


def _read(location: Location, section: Section, rows: range, coeffs: int) -> Block:
    def table(offset: int, count: int, dtype: Any, first: int = 0) -> Array:
        width = np.dtype(dtype).itemsize
        location.read_into(data := np.empty(count * width, np.uint8), offset + first * width)
        return np.frombuffer(data, dtype)

    centres = None
    if section.level:
        buckets = section.buckets_of(rows, table(section.start, section.partial_buckets, "<u4"))
        first, last = int(buckets[0]), int(buckets[-1])
        if last >= section.full_buckets + section.partial_buckets:
            raise SplatflowError(
                f"{location} is damaged: some of its splats are in no bucket. Export it again."
            )
        centres = table(section.centres_at, last - first + 1, ("<f4", 3), first)[buckets - first]
    records = table(section.records_at, len(rows), section.record, rows.start)
    return with_padded_harmonics(decode_ksplat(section, records, centres), coeffs)
