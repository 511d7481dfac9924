"""JSON as editors save it: any usual encoding, comments, trailing commas and Windows paths."""

import json
import re
from contextlib import suppress
from typing import Any

import orjson

from splatflow.core.errors import SplatflowError
from splatflow.core.text import decode_text
from splatflow.formats.damage import Bytes, DamagedError, describe_unknown
from splatflow.formats.sniff import looks_like_object

# From the first backslash of a string to its end.
_ESCAPED = re.compile(r'\\.(?:[^"\\\n]++|\\.)*+')
_VALID_ESCAPE = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})')
_PARSE_ERROR = re.compile(r"Parse error at offset (\d+): (.*?)\.?")
# orjson sets aside twelve times the text, which no budget counts.
_MOST_QUICK_BYTES = 100_000


def parse_object(data: Bytes) -> dict[str, Any]:
    if not isinstance(value := parse_value(data), dict):
        raise DamagedError("is JSON, but not a JSON object")
    return value


def parse_object_quickly(data: Bytes) -> dict[str, Any]:
    """Not for JSON that is written back, since a whole number past 64 bits may come as a float."""
    with suppress(orjson.JSONDecodeError):
        if len(data) <= _MOST_QUICK_BYTES and isinstance(value := orjson.loads(data), dict):
            return value
    return parse_object(data)


def parse_value(data: Bytes) -> Any:
    try:
        try:
            # Unlike rapidjson, it takes 1e999 and lone surrogates, which are valid JSON.
            return json.loads(bytes(data))
        except ValueError:
            if not looks_like_object(data, in_list=True):
                raise DamagedError(describe_unknown(data, "is not JSON")) from None
            return _parse_edited(decode_text(bytes(data)))
    except RecursionError:
        raise SplatflowError(
            "its JSON is nested deeper than the parser's limit. Check that it is the right file."
        ) from None


def _parse_edited(text: str) -> Any:
    import rapidjson

    # rapidjson ends a comment only at LF. Fixed buffers leave zeros at the end, and DOS a Ctrl-Z.
    text = re.sub(r"\r\n?", "\n", text).rstrip("\0\x1a")
    source = _ESCAPED.sub(_keep_backslashes, text).encode()
    try:
        mode = rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS
        return rapidjson.loads(source, parse_mode=mode)
    except ValueError as error:
        cause = f"{error!s:.80}"
        # Its position is only in the message, and counts bytes.
        if found := _PARSE_ERROR.fullmatch(str(error)):
            lines = source[: int(found[1])].decode(errors="ignore").split("\n")
            cause = f"{found[2]} at line {len(lines)}, column {len(lines[-1]) + 1}"
        raise DamagedError(f"is not valid JSON: {cause}") from None


def _keep_backslashes(match: re.Match[str]) -> str:
    """One escape that JSON lacks shows that all the backslashes of a string separate folders."""
    is_path = "\\" in _VALID_ESCAPE.sub("", match[0])
    return match[0].replace("\\", "\\\\") if is_path else match[0]
