"""SPZ's vendor extensions: records of a type, a length and a payload."""

import math
import struct
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from splatflow.formats.splat_values import Array

_RECORD = struct.Struct("<II")
_AXES, _PLACE = 0xADBE0003, 0x4E530001
_OWN_AXES = 0x53460001
"""Ours. It says that the axes are the source's own, and in one byte whether its up was guessed."""
_PLACE_FIELDS = struct.Struct("<BBH3d4ddd")
_SYSTEMS = "LDB RDB LUB RUB LDF RDF LUF RUF LBU RBU LFU RFU LBD RBD LFD RFD".split()  # noqa: SIM905
"""Where x, y and z point (left, down, back and so on), by the number in the file less one.

This is how Adobe's library writes and reads them. Its names for 9 and 10 are those of 15 and 16.
"""

SYSTEM_WITH_UP = {"-y": "RDF", "y": "RUB", "z": "RFU", "-z": "RBD"}
"""No system has x upright."""


class Place(NamedTuple):
    """Takes a position p, in right-up-back axes, to `origin + scale * rotation(p)`."""

    origin: tuple[float, float, float]
    rotation: tuple[float, float, float, float]
    """w, x, y, z."""
    scale: float
    crs: str


@dataclass(frozen=True)
class Extensions:
    axes: str | None = None
    place: Place | None = None
    unknown: bool = False
    keeps_axes: bool = False
    is_up_guessed: bool = False


def format_extensions(up: str, is_up_guessed: bool, place: Place | None) -> bytes:
    records = {_AXES: struct.pack("<I", _SYSTEMS.index(SYSTEM_WITH_UP[up]) + 1)}
    if place:
        (w, x, y, z), crs = place.rotation, place.crs.encode()
        fields = 1, 0, len(crs), *place.origin, x, y, z, w, place.scale, math.nan
        records[_PLACE] = _PLACE_FIELDS.pack(*fields) + crs
    elif is_up_guessed or up != "-y":
        records[_OWN_AXES] = bytes([is_up_guessed])
    return b"".join(_RECORD.pack(kind, len(data)) + data for kind, data in records.items())


def parse_extensions(data: bytes) -> Extensions:
    """Read the records, or raise ValueError with a clause that says what is wrong."""
    found, at = Extensions(), 0
    while at < len(data):
        kind, size = _RECORD.unpack(data[at : at + _RECORD.size].ljust(_RECORD.size, b"\xff"))
        payload, at = data[at + _RECORD.size :][:size], at + _RECORD.size + size
        if len(payload) < size:
            raise ValueError("an extension runs past the end of its section")
        if kind == _AXES:
            if not 0 <= (number := int.from_bytes(payload[:4], "little")) <= len(_SYSTEMS):
                raise ValueError(f"it names coordinate system {number}, which does not exist")
            found = replace(found, axes=_SYSTEMS[number - 1] if number else None)
        elif kind == _PLACE and payload[:1] == b"\x01":
            found = replace(found, place=_place(payload))
        elif kind == _OWN_AXES:
            found = replace(found, keeps_axes=True, is_up_guessed=any(payload[:1]))
        else:
            found = replace(found, unknown=True)
    return found


def change_of_axes(old: str, new: str) -> Array:
    """Return the matrix that takes coordinates in one system, such as "RUB", to another."""
    ways = dict(zip("RDFLUB", np.vstack([np.eye(3), -np.eye(3)]), strict=True))
    return np.array([[ways[row] @ ways[column] + 0.0 for column in old] for row in new])


def _place(payload: bytes) -> Place:
    if len(payload) < _PLACE_FIELDS.size:
        raise ValueError("its georeference is too short")
    _, _, length, x, y, z, qx, qy, qz, qw, scale, _ = _PLACE_FIELDS.unpack_from(payload)
    norm = abs(qx) + abs(qy) + abs(qz) + abs(qw)
    if not (abs(x) + abs(y) + abs(z) < 1e30 and 1e-30 < scale < 1e30 and 1e-30 < norm < 1e30):
        raise ValueError("its georeference has an origin, rotation or scale that means nothing")
    crs = payload[_PLACE_FIELDS.size :][:length].decode(errors="replace")
    return Place((x, y, z), (qw, qx, qy, qz), scale, crs)
