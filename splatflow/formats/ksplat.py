"""`.ksplat`, of the GaussianSplats3D viewer: sections of fixed records, at three levels of packing.

Levels 1 and 2 hold positions as 16-bit steps from the centre of a bucket of neighbouring rows.
"""

import struct
from dataclasses import dataclass

import numpy as np

from splatflow.core.errors import SplatflowError
from splatflow.formats.damage import cut_short
from splatflow.formats.splat_values import COEFFS_BY_DEGREE, SH_C0, Array, Block, logit_of

HEADER_BYTES, SECTION_BYTES = 4096, 1024

_HEADER = struct.Struct("<BB2xI8xIH14xff")
_SECTION = struct.Struct("<IIIIfH2xI4xIIH")
_MOST_SECTIONS = 4096


@dataclass(frozen=True)
class Section:
    count: int
    level: int
    coeffs: int
    harmonic_range: tuple[float, float]
    step: float
    zero: int
    """The code of a bucket's centre."""
    bucket_rows: int
    full_buckets: int
    partial_buckets: int
    """Their lengths come first in the section, and their rows after those of the full ones."""
    start: int
    records_at: int

    @property
    def centres_at(self) -> int:
        return self.start + 4 * self.partial_buckets

    @property
    def record(self) -> np.dtype[np.void]:
        real = "<f2" if self.level else "<f4"
        return np.dtype(
            [
                ("position", "<u2" if self.level else "<f4", 3),
                ("scale", real, 3),
                ("rotation", real, 4),
                ("colour", "u1", 4),
                ("harmonics", "u1" if self.level == 2 else real, (3 * self.coeffs,)),
            ]
        )

    def buckets_of(self, rows: range, partial_lengths: Array) -> Array:
        index, in_full = np.arange(rows.start, rows.stop), self.full_buckets * self.bucket_rows
        later = np.searchsorted(np.cumsum(partial_lengths), index - in_full, "right")
        return np.where(
            index < in_full, index // max(1, self.bucket_rows), self.full_buckets + later
        )


def headers_size(start: bytes, size: int, name: str) -> int:
    """Return how many bytes `parse_sections` needs, given the file's first."""
    if size < HEADER_BYTES:
        raise cut_short(name, "it ends inside its header")
    major, minor, sections, _, level, _, _ = _HEADER.unpack_from(start)
    if major != 0 or minor < 1 or level > 2 or sections > _MOST_SECTIONS:
        raise SplatflowError(
            f"{name} is not a .ksplat file that can be read: it claims version {major}.{minor}, "
            f"level {level} and {sections:,} sections. Check that it is the right file."
        )
    if (needed := HEADER_BYTES + sections * SECTION_BYTES) > size:
        raise cut_short(name, "it ends inside its header")
    return int(needed)


def parse_sections(headers: bytes, size: int, name: str) -> list[Section]:
    """Return the sections that hold splats, once all are known to fit the file's size."""
    *_, total, level, low, high = _HEADER.unpack_from(headers)
    sections, start = [], len(headers)
    for at in range(HEADER_BYTES, len(headers), SECTION_BYTES):
        count, room, bucket_rows, buckets, side, stride, zero, full, partial, degree = (
            _SECTION.unpack_from(headers, at)
        )
        unbucketed = level and count and (stride != 12 or full + partial > buckets)
        if degree > 3 or count > room or unbucketed:
            raise cut_short(name, f"the header of the section at byte {at:,} contradicts itself")
        zero = zero or 32767
        packing = (low or -1.5, high or 1.5), side / 2 / zero, zero, bucket_rows, full, partial
        records_at = start + 4 * partial + stride * buckets
        section = Section(count, level, COEFFS_BY_DEGREE[degree], *packing, start, records_at)
        sections += [section] * (count > 0)
        start = records_at + room * section.record.itemsize
    if start > size or total != sum(section.count for section in sections):
        raise cut_short(name, f"it promises {total:,} splats in {start:,} bytes, and has {size:,}")
    return sections


def decode_ksplat(section: Section, records: Array, centres: Array | None) -> Block:
    """`centres` has that of each record's bucket, above level 0."""
    levels, position = np.arange(256) / 255, records["position"]
    with np.errstate(all="ignore"):
        if centres is not None:
            position = (position - np.float64(section.zero)) * section.step + centres
        block = {
            "position": position.astype(np.float32),
            "log_scale": np.log(records["scale"].astype(np.float32)),
            "rotation": records["rotation"].astype(np.float32),
            "sh_dc": ((levels - 0.5) / SH_C0).astype(np.float32)[records["colour"][:, :3]],
            "opacity_logit": logit_of(levels)[records["colour"][:, 3]],
        }
        if section.coeffs:
            values, (low, high) = records["harmonics"], section.harmonic_range
            if section.level == 2:
                values = (low + levels * (high - low)).astype(np.float32)[values]
            # Each band is whole before the next, and within it each channel.
            bands = np.split(values, [3 * n for n in (3, 8) if n < section.coeffs], axis=1)
            by_channel = [band.reshape(len(band), 3, -1) for band in bands]
            block["sh_rest"] = np.concatenate(by_channel, axis=2, dtype=np.float32)
    return block
