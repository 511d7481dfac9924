"""The body of an ASCII PLY: a line a row.

A kernel reads ordinary lines, several times as fast as `numpy.loadtxt` and without the GIL. Python
takes over for any line that it stops at, to read a rare spelling or to say what is wrong.
"""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from splatflow.core.jit import inline, kernel
from splatflow.formats.damage import cut_short
from splatflow.formats.ply.header import Property
from splatflow.formats.splat_values import Array

# Control characters count as blanks, since DOS and fixed-size buffers leave them after the text.
_WORD = re.compile(rb"[^\0- ]+")
_WINDOWS_NAN = re.compile(rb"[-+]?(?:nan\(\w*\)|1\.#(?:IND|[QS]NAN)0*)", re.IGNORECASE)
_WINDOWS_INFINITY = re.compile(rb"([-+]?)1\.#INF0*", re.IGNORECASE)
_LF, _CR, _SPACE, _PLUS, _COMMA, _MINUS, _POINT, _ZERO, _NINE, _E, _F, _I, _N = b"\n\r +,-.09efin"
_LOWER_CASE = 32
_POWERS = np.array([float(10**power) for power in range(100)])
_FULL_MANTISSA = 10**17


def line_start(data: bytes, at: int) -> int | None:
    """Return where the line begins that follows the first line break from `at` on."""
    breaks = [found for mark in b"\n\r" if (found := data.find(mark, at)) >= 0]
    return min(breaks) + 1 if breaks else None


def count_lines(text: bytes) -> int:
    """Count the lines that are not blank."""
    return _skip_lines(_ended(text), 0, len(text))[0]


def parse_rows(
    text: bytes, skip: int, count: int, properties: Sequence[Property], name: str, first: int
) -> Array:
    """Return the plain properties of `count` lines after the first `skip`, as float64.

    `name` and `first`, the number of splats before these, are for messages.
    """
    data, is_list = _ended(text), np.array([bool(prop.length_type) for prop in properties])
    # A value takes two bytes at least, so a short line is met before this table is full.
    rows = min(count, len(data) // (2 * len(properties)) + 1)
    table = np.empty((rows, np.count_nonzero(~is_list)))
    done, at = 0, _skip_lines(data, 0, skip)[1]
    while True:
        done, at = _parse_lines(data, at, is_list, table, done)
        if done == count:
            return table
        end = _skip_lines(data, at, 1)[1]
        try:
            table[done] = _values(_WORD.findall(text, at, end), properties)
        except ValueError as error:
            raise cut_short(name, f"the line of splat {first + done + 1:,} {error}") from None
        done, at = done + 1, end


def _ended(text: bytes) -> Array:
    """A last line break stops every scan, so the kernels need not check each index."""
    return np.frombuffer(text + b"\n", np.uint8)


def _values(words: list[bytes], properties: Sequence[Property]) -> list[float]:
    values, at = [], 0
    for prop in properties:
        if at >= len(words):
            raise ValueError(f"ends after {len(words):,} values, before {prop.name!r:.40}")
        if not prop.length_type:
            values.append(_number(words[at]))
        elif words[at].isdigit() and len(words[at]) < 10:
            at += int(words[at])
        else:
            raise ValueError(f"has {_shown(words[at])} as the length of a list")
        at += 1
    if at != len(words):
        raise ValueError(f"has {len(words):,} values where {at:,} are declared")
    return values


def _number(word: bytes) -> float:
    with suppress(ValueError):
        # PLY has no thousands marks, so a comma is the decimal mark of the writer's locale.
        return float(word.replace(b",", b"."))
    if _WINDOWS_NAN.fullmatch(word):
        return np.nan
    if match := _WINDOWS_INFINITY.fullmatch(word):
        return float(match[1] + b"inf")
    raise ValueError(f"has {_shown(word)}, which is not a number")


def _shown(word: bytes) -> str:
    return repr(word[:40].decode(errors="replace"))


@kernel
def _skip_lines(data: Array, at: int, most: int) -> tuple[int, int]:
    lines, filled = 0, False
    while at < len(data) and lines < most:
        byte = data[at]
        if byte > _SPACE:
            filled = True
        elif filled and (byte == _LF or byte == _CR):  # noqa: SIM109
            lines, filled = lines + 1, False
        at += 1
    return lines, at


@inline
def _past_blanks(data: Array, at: int) -> int:
    while data[at] <= _SPACE and data[at] != _LF and data[at] != _CR:
        at += 1
    return at


@inline
def _decimal(data: Array, at: int) -> tuple[float, int]:
    """Return a number, right to a few parts in 10^16, and its end; or NaN for any other word."""
    sign = -1.0 if data[at] == _MINUS else 1.0
    at += data[at] == _MINUS or data[at] == _PLUS
    if data[at] == _I and data[at + 1] == _N and data[at + 2] == _F and data[at + 3] <= _SPACE:
        return sign * np.inf, at + 3
    mantissa = power = digits = fraction = 0
    while True:
        byte = data[at]
        if _ZERO <= byte <= _NINE:
            digits += 1
            if mantissa < _FULL_MANTISSA:
                mantissa, power = 10 * mantissa + (byte - _ZERO), power - fraction
            else:
                power += 1 - fraction
        elif not fraction and (byte == _POINT or byte == _COMMA):  # noqa: SIM109
            fraction = 1
        else:
            break
        at += 1
    if data[at] | _LOWER_CASE == _E:
        direction, exponent = -1 if data[at + 1] == _MINUS else 1, 0
        at += 1 + (data[at + 1] == _MINUS or data[at + 1] == _PLUS)
        digits *= _ZERO <= data[at] <= _NINE
        while _ZERO <= data[at] <= _NINE and exponent < len(_POWERS):
            exponent, at = 10 * exponent + (data[at] - _ZERO), at + 1
        power += direction * exponent
    if not digits or data[at] > _SPACE or abs(power) >= len(_POWERS):
        return np.nan, at
    return sign * (mantissa * _POWERS[power] if power > 0 else mantissa / _POWERS[-power]), at


@kernel
def _parse_lines(data: Array, at: int, is_list: Array, table: Array, row: int) -> tuple[int, int]:
    """Fill the table from `row` on. Return the row at which that stopped, and its line's start."""
    while row < len(table):
        while at < len(data) and data[at] <= _SPACE:
            at += 1
        if at == len(data):
            break
        line, column, items, index = at, 0, 0, 0
        while items or index < len(is_list):
            value, at = _decimal(data, at)
            if value != value:
                return row, line
            at = _past_blanks(data, at)
            if items:
                items -= 1
                continue
            if not is_list[index]:
                table[row, column] = value
                column += 1
            elif 0 <= value < len(data) and value == int(value):
                items = int(value)
            else:
                return row, line
            index += 1
        if data[at] > _SPACE:
            return row, line
        row += 1
    return row, at
