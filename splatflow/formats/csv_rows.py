"""Rows of numbers as CSV text and back, in bulk."""

import io
from collections.abc import Sequence
from itertools import chain, groupby

import numpy as np

from splatflow.formats.damage import DamagedError
from splatflow.formats.splat_values import Array
from splatflow.formats.spreadsheet import number_of


def format_rows(tables: Sequence[Array]) -> bytes:
    """Return a line for each row of 2D arrays, in the fewest digits that read back exactly."""
    joined = (np.hstack(list(run)) for _, run in groupby(tables, lambda table: table.dtype))
    first, *others = (_as_json(table)[2:-2] for table in joined)
    if not others:
        return first.replace(b"],[", b"\n") + b"\n"
    rows = zip(*(text.split(b"],[") for text in (first, *others)), strict=True)
    return b"\n".join(map(b",".join, rows)) + b"\n"


def _as_json(table: Array) -> bytes:
    """orjson prints an array's numbers over ten times as fast as pandas or numpy do."""
    import orjson

    kind = {"b1": "u1", "f2": "f4"}.get(table.dtype.str[1:], table.dtype.str[1:])
    text = orjson.dumps(np.ascontiguousarray(table, kind), option=orjson.OPT_SERIALIZE_NUMPY)
    if not len(odd := table[~np.isfinite(table)]):
        return text
    # JSON has null for each. These are the spellings that splat-transform reads.
    words = np.where(np.isnan(odd), b"NaN", np.where(odd > 0, b"Infinity", b"-Infinity")).tolist()
    return b"".join(chain(*zip(text.split(b"null"), [*words, b""], strict=True)))


def parse_rows(
    text: bytes, names: Sequence[str], columns: Sequence[int], delimiter: str, decimal: str
) -> Array:
    """Return these columns of UTF-8 lines as float64, with NaN for an empty cell."""
    import pandas as pd

    form = {"sep": r"\s+" if delimiter == " " else delimiter, "decimal": decimal}
    form |= {"encoding_errors": "replace"}
    # The header makes a longer first line an error, where it would be taken to hold an index.
    data = (delimiter.join(["0"] * len(names)) + "\n").encode() + text
    try:
        table = pd.read_csv(
            io.BytesIO(data), header=None, skipinitialspace=True, low_memory=False, **form
        )
    except pd.errors.ParserError as error:
        fault = "a line with more values than" if "Expected" in str(error) else "an open quote in"
        raise DamagedError(f"has {fault} its {len(names):,} columns") from None
    if table[len(names) - 1].isna().any() and names[-1]:
        _refuse_short_lines(text, len(names), delimiter)
    values = np.empty((len(table) - 1, len(columns)))
    for at, column in enumerate(columns):
        cells = table[column].iloc[1:]
        values[:, at] = (
            cells if cells.dtype.kind in "iufb" else _slowly(names[column], cells, decimal)
        )
    return values[~np.isnan(values).all(axis=1)]


def _refuse_short_lines(text: bytes, width: int, delimiter: str) -> None:
    """pandas takes what a line lacks for empty cells, so a file that is cut short would pass."""
    for line in filter(bytes.strip, text.splitlines()):
        if (count := len(line.split(delimiter.strip(" ").encode() or None))) < width:
            shown = line[:40].decode(errors="replace")
            raise DamagedError(f"has {count:,} of {width:,} values in the line {shown!r}")


def _slowly(name: str, cells: Sequence[object], decimal: str) -> list[float]:
    """Read a column that has rarer spellings, or say which cell is no number."""
    found = []
    for cell in map(str, cells):
        if (value := number_of(cell, decimal)) is None:
            raise DamagedError(f"has {cell!r:.40} as {name:.40}, which is no number")
        found.append(value)
    return found
