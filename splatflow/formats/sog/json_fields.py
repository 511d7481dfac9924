"""Checked access to the JSON that describes SOG files."""

import json
import sys
from typing import Any

from splatflow.core.errors import SplatflowError
from splatflow.formats.damage import DamagedError
from splatflow.formats.lenient_json import parse_object

MAX_JSON_BYTES = 64_000_000


class Fields:
    """A JSON object whose getters raise an error that names the file and the field."""

    def __init__(self, value: Any, name: str, path: str = "") -> None:
        self.name, self.path = name, path
        if not isinstance(value, dict):
            raise self.damaged(f"{path.rstrip('.')} must be a JSON object")
        self.raw: dict[str, Any] = value

    @classmethod
    def parse(cls, data: bytes, name: str) -> "Fields":
        check_json_size(len(data), name)
        try:
            return cls(parse_object(data), name)
        except DamagedError as error:
            raise SplatflowError(f"{name} {error}. Export or copy it again.") from None
        except SplatflowError as error:
            raise SplatflowError(f"Cannot read {name}: {error}") from None

    def damaged(self, cause: str) -> SplatflowError:
        return SplatflowError(f"{self.name} is damaged: {cause}. Export or copy it again.")

    def wrong(self, key: str, expected: str) -> SplatflowError:
        found = f"is {self.raw[key]!r:.60}" if key in self.raw else "is missing"
        return self.damaged(f"{self.path}{key} {found}, and must be {expected}")

    def has(self, key: str) -> bool:
        return self.raw.get(key) is not None

    def child(self, key: str) -> "Fields":
        if not isinstance(self.raw.get(key), dict):
            raise self.wrong(key, "a JSON object")
        return Fields(self.raw[key], self.name, f"{self.path}{key}.")

    def integer(self, key: str, low: int, high: int) -> int:
        value = self.raw.get(key)
        if not (is_number(value) and value == int(self.raw[key]) and low <= self.raw[key] <= high):
            raise self.wrong(key, f"a whole number from {low:,} to {high:,}")
        return int(self.raw[key])

    def vector(self, key: str) -> tuple[float, float, float]:
        value = self.raw.get(key)
        if not (isinstance(value, list) and len(value) == 3 and all(map(is_number, value))):
            raise self.wrong(key, "three finite numbers")
        return float(value[0]), float(value[1]), float(value[2])

    def file_names(self, key: str, count: int | None = None) -> tuple[str, ...]:
        value = self.raw.get(key)
        if not isinstance(value, list) or count not in (None, len(value)):
            raise self.wrong(key, f"a list of {count or 'the'} file name{'s' * (count != 1)}")
        return tuple(self.file_name(key, entry) for entry in value)

    def file_name(self, key: str, value: Any) -> str:
        """Return a path that stays inside the folder, so that a download names no other file."""
        if isinstance(value, str) and value.isprintable() and ":" not in value:
            parts = [part for part in value.replace("\\", "/").split("/") if part != "."]
            if parts and all(parts) and ".." not in parts:
                return "/".join(parts)
        raise self.damaged(f"{self.path}{key} names {value!r:.60}, which is no file in its folder")

    def model(self) -> str | None:
        """Return how the scene was trained, if that is a way that viewers know."""
        value = self.raw.get("model")
        return value if value in ("antialiased", "2dgs") else None

    def comments(self) -> tuple[str, ...]:
        value = self.raw.get("comments")
        lines = value if isinstance(value, list) else []
        return tuple(line for line in lines if isinstance(line, str))


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def check_json_size(size: int, name: str) -> None:
    if size > MAX_JSON_BYTES:
        raise SplatflowError(
            f"{name} holds {size:,} bytes, past the limit of {MAX_JSON_BYTES:,} for the JSON that "
            "describes a SOG scene. Check that it is the right file."
        )


def dump_json(value: dict[str, Any]) -> bytes:
    """Return compact JSON, leaving out the top-level fields that are None."""
    present = {key: field for key, field in value.items() if field is not None}
    return json.dumps(present, separators=(",", ":"), allow_nan=False).encode()
