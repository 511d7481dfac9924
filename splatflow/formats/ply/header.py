"""The header of any PLY file, and the properties of the standard 3DGS layout."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from splatflow.core.errors import SplatflowError
from splatflow.formats.sniff import PLY_START

LONGEST_HEADER = 2**20

_MOST_ROWS = 2**62
_BYTE_ORDERS = {"binary_little_endian": "<", "binary_big_endian": ">", "ascii": "="}
_TYPES = {
    alias: code
    for code, aliases in {
        "i1": ("char", "int8"),
        "u1": ("uchar", "uint8"),
        "i2": ("short", "int16"),
        "u2": ("ushort", "uint16"),
        "i4": ("int", "int32"),
        "u4": ("uint", "uint32"),
        "i8": ("int64",),
        "u8": ("uint64",),
        "f2": ("half", "float16"),
        "f4": ("float", "float32"),
        "f8": ("double", "float64"),
    }.items()
    for alias in aliases
}
_END = re.compile(rb"[\r\n][ \t]*+end_header[ \t]*(?=[\r\n]|\Z)", re.IGNORECASE)


class Property(NamedTuple):
    name: str
    type: str
    """A numpy code without byte order, such as "f4"."""
    length_type: str | None = None
    """The type of a list's length, or None for a plain value."""


@dataclass
class Element:
    name: str
    count: int
    properties: list[Property] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [prop.name for prop in self.properties]

    @property
    def has_lists(self) -> bool:
        return any(prop.length_type for prop in self.properties)

    @property
    def row_bytes(self) -> int:
        """The size of a binary row whose lists, if it has any, are empty."""
        return sum(int((prop.length_type or prop.type)[1]) for prop in self.properties)


@dataclass
class Header:
    byte_order: str
    """"<", ">", or "=" for a body in text."""
    elements: list[Element]
    comments: list[str]
    size: int
    has_obj_info: bool = False

    def element(self, name: str) -> Element | None:
        return next((element for element in self.elements if element.name.lower() == name), None)

    def before(self, wanted: Element) -> list[Element]:
        return list(takewhile(lambda element: element is not wanted, self.elements))

    def offset_of(self, wanted: Element) -> int:
        """Return where an element starts in a binary file with no lists before it."""
        return self.size + sum(element.count * element.row_bytes for element in self.before(wanted))


def has_whole_header(start: bytes) -> bool:
    end = _END.search(start)
    return end is not None and end.end() + 2 <= len(start)


def parse_header(start: bytes, name: str) -> Header:
    """Parse the header at the start of a file. `name` is for messages."""
    first, end = PLY_START.match(start), _END.search(start, 0, LONGEST_HEADER)
    if first is None:
        raise SplatflowError(f"{name} is not a PLY file: it does not begin with 'ply'.")
    if end is None:
        if len(start) < LONGEST_HEADER:
            raise SplatflowError(f"{name} is cut short inside its header. Export or copy it again.")
        raise SplatflowError(f"{name} has no end_header within its first {LONGEST_HEADER:,} bytes.")
    # After a lone CR the next byte is data, even if it looks like LF.
    two_bytes = start[end.end() : end.end() + 2] == b"\r\n" and first[1] != b"\r"
    header = Header("", [], [], min(len(start), end.end() + (2 if two_bytes else 1)))
    for raw in start[first.end() : end.start()].splitlines():
        line = raw.decode(errors="replace").strip()
        try:
            _apply(line, header)
        except OverflowError:
            raise SplatflowError(
                f"{name} is damaged: its header has an absurd count, {line[:80]!r}. "
                "Export it again."
            ) from None
        except (ValueError, LookupError):
            raise SplatflowError(
                f"{name} has a header line that is not PLY: {line[:80]!r}. Export it again."
            ) from None
    if not header.byte_order:
        raise SplatflowError(f"{name} has no format line in its header.")
    if sum(element.name.lower() == "vertex" for element in header.elements) > 1:
        raise SplatflowError(f"{name} has two elements named 'vertex'. Export it again.")
    return header


def format_header(comments: Iterable[str], elements: Iterable[Element]) -> bytes:
    """Return a little-endian header."""
    lines = ["ply", "format binary_little_endian 1.0"]
    lines += [f"comment {' '.join(comment.split())}" for comment in comments]
    names = {code: alias for alias, code in reversed(_TYPES.items())}
    for element in elements:
        lines.append(f"element {element.name} {element.count}")
        lines += [f"property {names[prop.type]} {prop.name}" for prop in element.properties]
    return "\n".join([*lines, "end_header", ""]).encode("ascii", errors="replace")


def _apply(line: str, header: Header) -> None:
    keyword, *words = line.split() or ["comment"]
    match keyword.lower().removesuffix(":"), words:
        case "property", ["list", length, kind, _, *_] if _TYPES[length.lower()][0] != "f":
            prop = Property(" ".join(words[3:]), _TYPES[kind.lower()], _TYPES[length.lower()])
            header.elements[-1].properties.append(prop)
        case "property", [kind, _, *_]:
            prop = Property(" ".join(words[1:]), _TYPES[kind.lower()])
            header.elements[-1].properties.append(prop)
        case "comment", _:
            header.comments += [line[len(keyword) :].strip()] if words else []
        case "obj_info", _:
            header.has_obj_info = True
        case "format", [encoding, *_]:
            header.byte_order = _BYTE_ORDERS[encoding.lower()]
        case "element", [name, count] if int(count) >= 0:
            if int(count) > _MOST_ROWS:
                raise OverflowError
            header.elements.append(Element(name, int(count)))
        case _:
            raise ValueError(line)


def properties_by_variable(coeffs: int) -> dict[str, list[str]]:
    """Return the properties in the order that trainers write, which some viewers insist on."""
    return {
        "position": ["x", "y", "z"],
        "normal": ["nx", "ny", "nz"],
        "sh_dc": [f"f_dc_{i}" for i in range(3)],
        "sh_rest": [f"f_rest_{i}" for i in range(3 * coeffs)],
        "opacity_logit": ["opacity"],
        "log_scale": [f"scale_{i}" for i in range(3)],
        "rotation": [f"rot_{i}" for i in range(4)],
    }
