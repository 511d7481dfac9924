"""Open a PLY file of any kind, as its content decides."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter

import numpy as np

from splatflow.core import progress
from splatflow.core.arguments import triple
from splatflow.core.errors import SplatflowError
from splatflow.core.sizes import batches, ceil_div
from splatflow.core.tokens import token
from splatflow.core.wording import listed
from splatflow.engine.columns import Part, Source, mapped
from splatflow.engine.job import Job, gathered
from splatflow.engine.plan import Plan, PlanContext
from splatflow.formats.ply.comments import Origin, parse_comments, with_origin
from splatflow.formats.ply.dialect import Dialect, dialect_of
from splatflow.formats.ply.header import (
    LONGEST_HEADER,
    Element,
    Header,
    has_whole_header,
    parse_header,
)
from splatflow.formats.ply.linear import LINEAR, judge_linear, rules_out_linear
from splatflow.formats.ply.rows import RowFormat
from splatflow.formats.splat_values import EXCESS, Array, Block
from splatflow.splats.cloud import Cloud, RandomAccess, rows_per_block, splat_bytes
from splatflow.splats.frames import HOLDS_A_MILLIMETRE, origin_for, step_at
from splatflow.splats.sources.far import centred, lies_far, shifted_origin
from splatflow.splats.sources.ply.binary import binary_body, check_size, cut_short
from splatflow.splats.sources.ply.body import (
    NO_SHIFT,
    PIECE_BYTES,
    Body,
    ExtentRows,
    read_columns,
    read_extras,
    read_spans,
    unread_body,
)
from splatflow.splats.sources.ply.compressed import is_compressed, open_compressed_ply
from splatflow.splats.sources.ply.text import text_body
from splatflow.splats.sources.probed import InputWarnings, ProbedFile
from splatflow.storage.location import Location
from splatflow.storage.requests import requests_to_read

_SAMPLE_ROWS, _SAMPLE_PLACES = 512, 8


def open_ply(
    found: ProbedFile, origin: Origin | None = None, linear: str | None = None
) -> Cloud | Job[Cloud]:
    location = found.location
    start = found.start if has_whole_header(found.start) else location.read(0, LONGEST_HEADER)
    header = _header_of(start, location, origin)
    vertex = _vertex_of(header, found)
    _refuse_text_mode_copy(location, header, start)
    if is_compressed(header):
        if linear not in (None, "none"):
            raise SplatflowError(f"{location} is a compressed PLY, to which --linear cannot apply.")
        is_binary = header.byte_order != "="
        unread = check_size(location, header, vertex, found.stat.size) if is_binary else 0
        cloud = open_compressed_ply(found, header)
        _note_ignored(found, header, ("chunk", "vertex", "sh"), (), unread)
        return cloud
    dialect = dialect_of(header, vertex, str(location))
    body = (text_body if header.byte_order == "=" else binary_body)(found, header, vertex, dialect)
    return cloud_of_rows(replace(found, start=start), header, dialect, linear, body)


def cloud_of_rows(
    found: ProbedFile,
    header: Header,
    dialect: Dialect,
    linear: str | None,
    body: Body | Job[Body],
    *,
    is_counted: bool = True,
    is_survey: bool = False,
) -> Cloud | Job[Cloud]:
    """Return the splats of rows with a PLY's properties, or splats that stand for their points."""
    if dialect.is_points and linear not in (None, "none"):
        raise SplatflowError(f"{found.location} holds points, to which --linear cannot apply.")
    cloud_of, identity = (
        partial(_cloud, found, header, dialect),
        (found.token, header.comments, linear),
    )
    linear = "none" if dialect.is_points else linear

    def plan(job: Job[Body], context: PlanContext) -> Plan[Cloud]:
        finding = job.plan(context)
        return Plan([finding], lambda space: cloud_of(finding.run(space), linear, space.folders))

    def expected(job: Job[Body], scratch: Location) -> Cloud:
        return replace(cloud_of(job.expected(scratch), "none"), exact=is_counted)

    def splats_of(points: Sequence[Cloud]) -> Job[Cloud]:
        from splatflow.splats.sources.points.sizing import sized

        return sized(found, points[0], "sh_dc" in dialect.properties, dialect.white, is_survey)

    rows = (
        cloud_of(body, linear)
        if isinstance(body, Body)
        else Job(partial(plan, body), identity=identity, expected=partial(expected, body))
    )
    return gathered([rows], splats_of, identity=identity) if dialect.is_points else rows


def expected_ply(found: ProbedFile, origin: Origin | None) -> Cloud:
    """Return a stand-in for a file that is still to be unpacked, from its header alone."""
    header = _header_of(found.start, found.location, origin)
    found = replace(found, start=found.start[: header.size], notes=InputWarnings())
    vertex = _vertex_of(header, found)
    if vertex.count > found.stat.size:  # Or blocks would be planned for any count at all.
        raise cut_short(found.location, vertex.count, f"only {found.stat.size:,} bytes")
    if is_compressed(header):
        return open_compressed_ply(found, header).with_unknown_place()
    dialect = dialect_of(header, vertex, str(found.location))
    dtypes = [f"<{prop.type}" for prop in vertex.properties if not prop.length_type]
    format = RowFormat.of(dtypes, dialect.properties, dialect.extras)
    return _cloud(found, header, dialect, unread_body(format, vertex.count, found.location), "none")


def _cloud(
    found: ProbedFile,
    header: Header,
    dialect: Dialect,
    body: Body,
    linear: str | None,
    keeps: object = None,
) -> Cloud:
    _note_ignored(found, header, ("vertex",), dialect.ignored, body.unread)
    dialect, sample = _inspect(found, body, dialect, _first_rows(found.start, header, body), linear)
    shift = _shift(found, sample) if body.format.has_wide_positions else NO_SHIFT
    origin, attrs = parse_comments(header.comments, found.location)
    if dialect.flat:
        attrs["render_mode"] = "2dgs"
    blocks = batches(body.count, rows_per_block(splat_bytes(dialect.coeffs)))
    spans = [(len(rows), body.spans(rows.start, rows.stop)) for rows in blocks]
    parts: list[Part] = [(n, partial(_read, dialect, body.format, at, shift)) for n, at in spans]
    size = body.count * body.format.size // len(parts)
    reads = requests_to_read(body.place, size)
    reads *= 1 if body.format.is_native else ceil_div(size, PIECE_BYTES)
    inputs = list(dict.fromkeys([*found.inputs, body.place]))
    source = {"inputs": inputs, "requests": reads, "keeps": (keeps, found.keeps)}
    name = token(found.token, dialect.linear_sizes, dialect.linear_opacity)
    access = _random_access(dialect, body)
    cloud = Cloud.of(name, parts, dialect.coeffs, origin, attrs, details=access, **source)
    if not len(sample):
        cloud = cloud.with_unknown_place()
    elif not body.format.has_wide_positions:
        cloud = centred(found, cloud, sample)
    elif any(shift):
        cloud = shifted_origin(cloud, shift, step_at(shift, 53))
    if dialect.above_one:
        cloud = cloud.also_reading(EXCESS)
    if not dialect.extras:
        return cloud
    # These are read apart, so that a job that leaves them out pays nothing for them.
    vertex = _vertex_of(header, found)
    scalars = [prop for prop in vertex.properties if not prop.length_type]
    dtypes = {name: scalars[index].type for name, index in dialect.extras.items()}
    parts = [(rows, partial(read_extras, body.format, dtypes, at)) for rows, at in spans]
    row_bytes = sum(np.dtype(dtype).itemsize for dtype in dtypes.values())
    read = Source.of(f"extras-{found.token}", parts, read_bytes=2 * row_bytes, **source)
    return cloud.with_columns(
        **{
            name: mapped(itemgetter(name), [read], dtype, dims=("splat",), variable=name)
            for name, dtype in dtypes.items()
        }
    )


def _read(dialect: Dialect, format: RowFormat, spans: Sequence[ExtentRows], shift: Origin) -> Block:
    return dialect.interpret(read_columns(format, spans, shift))


def _random_access(dialect: Dialect, body: Body) -> RandomAccess | None:
    if body.offset is None or not (body.format.is_native and body.place.is_local):
        return None
    return RandomAccess(partial(_read_spans, dialect, body.format, body.place, body.offset))


def _read_spans(
    dialect: Dialect, format: RowFormat, place: Location, offset: int, spans: Sequence[range]
) -> Block:
    return dialect.interpret(read_spans(format, place, offset, spans))


def _header_of(start: bytes, location: Location, origin: Origin | None) -> Header:
    header = parse_header(start, str(location))
    if origin is None:
        return header
    return replace(header, comments=with_origin(header.comments, triple("origin", origin)))


def _vertex_of(header: Header, found: ProbedFile) -> Element:
    vertex = header.element("vertex")
    others = [element.name for element in header.elements if element.count]
    if vertex is None and others:
        raise SplatflowError(
            f"{found.location} is a PLY with no 'vertex' element, only {listed(others)}. "
            "Export it as a standard 3DGS PLY."
        )
    if vertex is None or not vertex.count:
        raise found.empty()
    return vertex


def _refuse_text_mode_copy(location: Location, header: Header, start: bytes) -> None:
    body = start[header.size :]
    breaks = body.count(b"\n")
    converted = start[: header.size].endswith(b"\r\n") and body.count(b"\r\n") == breaks
    if header.byte_order != "=" and converted and breaks >= 4:
        raise SplatflowError(
            f"{location} is damaged: its binary data has had its line ends converted, as by git's "
            "autocrlf or FTP in text mode. Copy it again as a binary file."
        )


def _first_rows(start: bytes, header: Header, body: Body) -> Block | None:
    """Return the rows that came with the header, which in the standard layout cost no reading."""
    count = min(body.count, (len(start) - header.size) // body.format.size)
    first = header.elements[0]
    if not (count and body.format.is_native and first.name == "vertex" and not first.has_lists):
        return None
    rows = np.frombuffer(start, np.uint8, count * body.format.size, header.size)
    return body.format.views(rows.reshape(count, -1))


def _inspect(
    found: ProbedFile, body: Body, dialect: Dialect, first_rows: Block | None, linear: str | None
) -> tuple[Dialect, Array]:
    """Return the dialect with what a sample shows of it, and the sample's positions."""
    has_logits = not dialect.above_one
    if linear is None and first_rows and rules_out_linear(first_rows, has_logits):
        linear = "none"
    if linear and first_rows and not lies_far(first_rows["position"]):
        sample = first_rows
    else:
        sample = body.sample(_SAMPLE_ROWS, _SAMPLE_PLACES)
    if linear is None:
        linear = judge_linear(sample, has_logits, str(found.location))
        if linear != "none":
            progress.note_once(f"A PLY holds linear values, so it is read as by --linear {linear}.")
    sizes, opacity = LINEAR[linear]
    return replace(dialect, linear_sizes=sizes, linear_opacity=opacity), sample["position"]


def _shift(found: ProbedFile, sample: Array) -> Origin:
    """Return what to subtract from positions that are wider than float32, before rounding."""
    shift, reach = origin_for(sample)
    if reach >= HOLDS_A_MILLIMETRE:
        found.note(
            f"its splats lie over {HOLDS_A_MILLIMETRE:,} from their middle, where float32 no "
            "longer holds a millimetre. To avoid that, export smaller tiles",
        )
    return shift


def _note_ignored(
    found: ProbedFile,
    header: Header,
    read: Sequence[str],
    properties: Sequence[str],
    unread: int,
) -> None:
    elements = [e.name for e in header.elements if e.count and e.name.lower() not in read]
    ignored = []
    if properties:
        ignored.append(f"the propert{'ies' if properties[1:] else 'y'} {listed(properties)}")
    if elements:
        ignored.append(f"the element{'s' if elements[1:] else ''} {listed(elements)}")
    if header.has_obj_info:
        ignored.append("its obj_info")
    if ignored:
        found.note(f"ignored {'; '.join(ignored)}")
    # Some writers end a binary file with a line break.
    if unread > (0 if header.byte_order == "=" else 2):
        found.note(
            "ignored data past the end that its header declares. Its count may be wrong",
        )
