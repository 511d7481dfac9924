"""Parse a pipeline file, with the line of each key for its error messages."""

import re
import tomllib
from collections.abc import Iterator
from typing import Any

from splatflow.core.errors import SplatflowError
from splatflow.core.text import decode_text
from splatflow.pipeline.steps import Key, Pipeline
from splatflow.storage.address import redact
from splatflow.storage.location import Location

MAX_BYTES = 1_000_000
MOST_MISTAKES_SHOWN = 30

_TOKEN = re.compile(
    r'"""(?:\\.|[^\\])*?"{3,5}|'
    r"'''.*?'{3,5}|"
    r'"(?:\\.|[^"\\])*+"|'
    r"'[^']*+'|#[^\n]*+|[\[\]{}\n]",
    re.DOTALL,
)
_POSITION = re.compile(r" \(at (?:line (\d+), column (\d+)|end of document)\)")


class PipelineFile(Pipeline):
    is_file = True

    def __init__(self, file: Location, text: str) -> None:
        super().__init__()
        self.file, self.name = file, str(file)
        try:
            self.tables: dict[str, Any] = tomllib.loads(text)
            self._lines = _lines_of_keys(text)
        except tomllib.TOMLDecodeError as error:
            raise SplatflowError(_syntax_message(file, text, str(error))) from None
        except (RecursionError, ValueError):
            raise SplatflowError(
                f"{file} holds a value that is nested too deeply or too long to read."
            ) from None

    def line_of(self, key: Key) -> int:
        """Return the line of a key, or else of the nearest table above it."""
        above = (key[:length] for length in range(len(key), 0, -1))
        return next((self._lines[keys] for keys in above if keys in self._lines), 1)

    def report(self, key: Key, problem: str | SplatflowError) -> None:
        """Note a mistake, for `refuse_if_mistaken` to raise with all the others."""
        depth = 1 if key[:1] == ("resources",) else 2
        where = f"[{'.'.join(key[:depth])}] " if len(key) >= depth else ""
        where += f"{'.'.join(key[depth:])}: " if key[depth:] else ""
        self.mistakes.append((self.line_of(key), redact(f"{where:.200}{problem}")))

    def refuse_if_mistaken(self) -> None:
        found = sorted(dict.fromkeys(self.mistakes), key=lambda mistake: mistake[0])
        lines = [f"{self.file}:{line}: {message}" for line, message in found]
        if len(lines) == 1:
            raise SplatflowError(lines[0])
        if lines:
            heading = f"{self.file} has {len(lines):,} mistakes, and nothing was run."
            rest = ["..."] if len(lines) > MOST_MISTAKES_SHOWN else []
            raise SplatflowError("\n".join([heading, *lines[:MOST_MISTAKES_SHOWN], *rest]))


def read_small(file: Location, kind: str, advice: str) -> bytes:
    """Return the bytes of a pipeline or batch file. `advice` is for one that is far too large."""
    found = file.existing()
    if found.is_folder:
        raise SplatflowError(f"{file} is a folder. Name a {kind} file in it.")
    if found.size > MAX_BYTES:
        raise SplatflowError(
            f"{file} holds {found.size:,} bytes, past the limit of {MAX_BYTES:,} for a {kind} "
            f"file. {advice}"
        )
    return file.read()


def read_text(file: Location) -> str:
    text = decode_text(read_small(file, "pipeline", "To convert a scan, use `splatflow convert`."))
    if "\0" in text:
        raise SplatflowError(f"{file} is not text. A pipeline file is TOML.")
    return re.sub(r"\r{0,2}\n|\r", "\n", text)


def _syntax_message(file: Location, text: str, message: str) -> str:
    """The line itself is not quoted, since a broken one may hold a key that we cannot recognize."""
    lines = text.rstrip().split("\n")
    position = _POSITION.search(message)
    number = min(int(position[1]), len(lines)) if position and position[1] else len(lines)
    column = f" at column {position[2]}" if position and position[2] else ""
    line, advice = lines[number - 1], ""
    if "\\" in line:
        advice = " Write a path with / between folders, or put it in 'single quotes'."
    elif re.search("[“”‘’]", line):
        advice = ' Replace the curly quotes with straight ones: ".'
    elif re.search(r"=\s*(True|False|TRUE|FALSE)\b", line):
        advice = " Write true and false in lower case."
    elif re.search(r"=\s*(?!true|false|inf|nan)[\w./*-]*[A-Za-z%]", line[:200]):
        advice = ' Text goes in quotes, as in memory = "2GB".'
    cause = _POSITION.sub("", message)
    return f"{file}:{number}: not valid TOML{column}: {cause:.200}.{advice}"


def _lines_of_keys(text: str) -> dict[Key, int]:
    """tomllib keeps no positions, so give it the statements of a valid file one at a time."""
    lines: dict[Key, int] = {}
    table: Key = ()
    for line, statement in _statements(text):
        is_header = statement.lstrip().startswith("[")
        for key in list(_keys(tomllib.loads(statement), () if is_header else table)):
            lines.setdefault(key, line)
            table = key if is_header else table
    return lines


def _statements(text: str) -> Iterator[tuple[int, str]]:
    line, start, depth = 1, 0, 0
    for token in _TOKEN.finditer(text + "\n"):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if token[0] == "\n" and not depth:
            statement = text[start : token.end()]
            yield line, statement
            line, start = line + statement.count("\n"), token.end()


def _keys(table: dict[str, Any], above: Key) -> Iterator[Key]:
    for name, value in table.items():
        yield (*above, name)
        if isinstance(value, dict):
            yield from _keys(value, (*above, name))
