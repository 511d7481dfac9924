"""What the codecs share: the error for a damaged file, checked slicing, and gzip.

A `DamagedError` concerns one file, so an audit reports it and goes on. Any other `SplatflowError`
(a limit passed, a package missing) stops the audit.
"""

import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from splatflow.core.errors import SplatflowError
from splatflow.formats.sniff import GZIP_MAGIC, ZIP_MAGIC, describe_impostor

MAX_DECOMPRESSED_BYTES = 500_000_000
_INFLATE_STEP = 4_000_000

Bytes = bytes | memoryview

MALFORMED = (
    ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError,
    struct.error,
)  # fmt: skip
"""What Python raises on walking JSON or a header of the wrong shape."""


class DamagedError(SplatflowError):
    """One file cannot be read. The message is a clause to follow its name: "is cut short"."""


class ReadContext(Protocol):
    """What a codec may ask for while it reads one file."""

    def follow(self, uri: str) -> tuple[bytes, "ReadContext"]:
        """Read a file that this one refers to."""

    def claim(self, size: int, *, kept: bool = False) -> None:
        """Raise unless `size` more bytes fit in memory. Kept bytes count against later claims."""


def explained(error: Exception) -> SplatflowError:
    """Turn one of `MALFORMED` into a `DamagedError`, and leave our own errors as they are."""
    if isinstance(error, SplatflowError):
        return error
    if isinstance(error, KeyError):
        return DamagedError(f"is malformed: {error!s:.80} is missing or unknown")
    if isinstance(error, struct.error):
        return DamagedError("is cut short inside a header")
    return DamagedError(f"is malformed: a field has the wrong type or size ({error!s:.120})")


def cut_short(name: str, cause: str) -> SplatflowError:
    return SplatflowError(f"{name} is cut short or damaged: {cause}. Export or copy it again.")


def require_bytes(promised: int, size: int, header: str = "header") -> None:
    if promised > size:
        raise DamagedError(
            f"is cut short: its {header} promises {promised:,} bytes but it holds {size:,}"
        )


@contextmanager
def as_damage(clause: Callable[[str], str]) -> Iterator[None]:
    """Have a splat codec's refusal concern one file alone. `clause` rewords its message."""
    try:
        yield
    except SplatflowError as error:
        raise DamagedError(clause(str(error)).rstrip(".")) from None


def natural(value: Any, what: str) -> int:
    """Return a count, offset or index. Python would take a negative one from the far end."""
    if type(value) is int and value >= 0:
        return value
    if type(value) is float and value.is_integer() and value >= 0:
        return int(value)
    raise DamagedError(f"has {value!r:.40} as {what}, which must be a whole number, 0 or more")


def entry(owner: dict[str, Any], key: str, index: Any) -> Any:
    """Return an item of one of the top-level lists that glTF and subtrees index into."""
    items = owner.get(key, ())
    if type(index) is int and 0 <= index < len(items):
        return items[index]
    if natural(index, f"an index into {key}") >= len(items):
        raise DamagedError(f"refers to {key}[{index}], but has {len(items):,}")
    return items[int(index)]


def span(data: Bytes, offset: Any, length: Any, what: str) -> memoryview:
    if type(offset) is int is type(length) and 0 <= offset <= offset + length <= len(data):
        return memoryview(data)[offset : offset + length]
    start = natural(offset, "an offset")
    end = start + natural(length, "a length")
    if end > len(data):
        raise DamagedError(
            f"is cut short or has an offset out of range: {what} needs bytes {start:,} to "
            f"{end:,} of {len(data):,}"
        )
    return memoryview(data)[start:end]


def json_chunk(data: Bytes, offset: int, length: int, what: str = "the JSON chunk") -> bytes:
    """Return the JSON in a binary file, which some exporters pad with zeros in place of spaces."""
    return bytes(span(data, offset, length, what)).rstrip(b"\0 ")


def check_decompressed_size(size: int, codec: str) -> None:
    if size > MAX_DECOMPRESSED_BYTES:
        raise SplatflowError(
            f"its {codec} data expands past the limit of {MAX_DECOMPRESSED_BYTES:,} bytes. "
            "Split it into smaller tiles."
        )


def inflated(data: bytes, claim: Callable[[int], None]) -> bytes:
    """Undo gzip, which tilesets use under any file name. Other data is returned as it is."""
    if data[:2] != GZIP_MAGIC:
        return data
    size, first = 0, b""
    for piece in _inflate_in_steps(data):
        size, first = size + len(piece), first or piece
        check_decompressed_size(size, "gzip")
    claim(size)
    # The trailer's size can lie, so a large file is measured before it is held.
    return first if size == len(first) else zlib.decompress(data, wbits=31, bufsize=size)


def _inflate_in_steps(data: bytes) -> Iterator[bytes]:
    inflater = zlib.decompressobj(wbits=31)
    try:
        for start in range(0, len(data), _INFLATE_STEP):
            piece = inflater.decompress(data[start : start + _INFLATE_STEP], _INFLATE_STEP)
            while piece:
                yield piece
                if inflater.eof:
                    break
                piece = inflater.decompress(inflater.unconsumed_tail, _INFLATE_STEP)
            if inflater.eof:
                return
    except zlib.error as error:
        raise DamagedError(f"has damaged gzip data ({error})") from None
    raise DamagedError(f"is cut short: its gzip data breaks off after {len(data):,} bytes")


def describe_unknown(data: Bytes, verdict: str = "is in no format that can be measured") -> str:
    """Say what a file is when it is not what was expected."""
    start = bytes(data[:1024])
    if impostor := describe_impostor(start):
        return impostor
    if start.startswith((ZIP_MAGIC, b"SQLite format")):
        return "is an archive (unpack it first)"
    return f"{verdict} (it starts with {bytes(data[:8])!r})"
