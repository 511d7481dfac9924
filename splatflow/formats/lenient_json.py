"""JSON as editors save it: any usual encoding, comments, trailing commas and Windows paths."""

import codecs
import json
import re
from typing import Any

from splatflow.core.errors import SplatflowError
from splatflow.formats.damage import Bytes, DamagedError, describe_unknown
from splatflow.formats.sniff import looks_like_object

# A string or block comment that never ends matches to the end, so the scan stays linear.
_STRING = r'"(?:[^"\\\r\n]++|\\.)*+"?'
_STRING_OR_COMMENT = re.compile(_STRING + r"|//[^\r\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_STRING_OR_LAST_COMMA = re.compile(_STRING + r"|,(?=\s*+[\]}])")
_VALID_ESCAPE = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})')
_SEPARATORS = str.maketrans({"\\": "/", "\b": "/b", "\f": "/f", "\n": "/n", "\r": "/r", "\t": "/t"})


def parse_object(data: Bytes) -> dict[str, Any]:
    text = decode_text(bytes(data))
    try:
        try:
            value = json.loads(text)
        except json.JSONDecodeError:
            if not looks_like_object(data):
                raise DamagedError(describe_unknown(data, "is not JSON")) from None
            text = _STRING_OR_COMMENT.sub(_repair, text)
            value = json.loads(_STRING_OR_LAST_COMMA.sub(_repair, text))
    except json.JSONDecodeError as error:
        raise DamagedError(
            f"is not valid JSON: {error.msg.removesuffix(' at')} at line {error.lineno}, "
            f"column {error.colno}"
        ) from None
    except RecursionError:
        raise SplatflowError(
            "its JSON is nested deeper than the parser's limit. Check that it is the right file."
        ) from None
    except DamagedError:
        raise
    except ValueError as error:
        raise DamagedError(f"is not valid JSON: {error!s:.80}") from None
    if not isinstance(value, dict):
        raise DamagedError("is JSON, but not a JSON object")
    return value


def with_slashes(path: str) -> str:
    r"""Return a path with forward slashes, also where JSON took the `\t` of `a\tiles` for a tab."""
    return path.translate(_SEPARATORS) if "\\" in path or not path.isprintable() else path


def decode_text(data: bytes) -> str:
    """Return the text of a file in any encoding that editors save, without its padding."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data[:2]
    try:
        text = data.decode(json.detect_encoding(data) if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return text.rstrip("\0\x1a")


def _repair(match: re.Match[str]) -> str:
    token = match.group()
    if not token.startswith('"'):
        # Blanks keep the lines and columns of later errors.
        return re.sub(r"[^\n]", " ", token)
    if "\\" in _VALID_ESCAPE.sub("", token):
        return token.replace("\\", "\\\\")
    return token
