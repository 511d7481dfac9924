"""The argument types of every kernel, as `signatures.txt` lists them.

The tests keep that list true, and `pytest --update-signatures` rewrites it. A line reads
`splats.sort.tight:_regroup(float32[1, readonly], int64, uint32[1])`, where a number in brackets
counts an array's dimensions.
"""

import ast
import os
import pkgutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

LIST = Path(__file__).with_name("signatures.txt")
# Names a file to which a process adds the line of each kernel that it uses.
LOG_VARIABLE = "SPLATFLOW_KERNEL_LOG"
_LAYOUTS = {"F": "fortran", "A": "strided"}
# NPY_ARRAY_C_CONTIGUOUS, _F_CONTIGUOUS and _WRITEABLE.
_LAYOUT_AND_WRITEABLE = 0x1 | 0x2 | 0x400


def listed() -> list[str]:
    return LIST.read_text().splitlines()


def name_of(function: Any) -> str:
    return f"{function.__module__.removeprefix('splatflow.')}:{function.__qualname__}"


def name_in(line: str) -> str:
    return line.partition("(")[0]


def kernel_of(line: str) -> Any:
    return pkgutil.resolve_name(f"splatflow.{name_in(line)}")


def kinds_of(values: tuple[Any, ...]) -> Any:
    """Return what decides the signature of these arguments, quickly enough for every call."""
    return tuple(
        [
            (at.dtype, at.ndim, at.flags.num & _LAYOUT_AND_WRITEABLE)
            if isinstance(at, np.ndarray)
            else (type(at), kinds_of(at))
            if isinstance(at, tuple)
            else type(at)
            for at in values
        ]
    )


def line_of(function: Any, values: tuple[Any, ...]) -> str:
    return name_of(function) + _tuple_text(values)


def log(line: str) -> None:
    if path := os.environ.get(LOG_VARIABLE):
        with suppress(OSError), open(path, "a") as file:
            file.write(line + "\n")


def types_in(line: str) -> tuple[Any, ...]:
    call: Any = ast.parse(line.partition(":")[2], mode="eval").body
    return tuple(map(_parsed, call.args))


def _tuple_text(values: tuple[Any, ...]) -> str:
    return f"({', '.join(map(_text, values))})"


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        flags = value.flags
        layout = None if flags.c_contiguous else _LAYOUTS["F" if flags.f_contiguous else "A"]
        traits = filter(None, [str(value.ndim), layout, None if flags.writeable else "readonly"])
        return f"{value.dtype}[{', '.join(traits)}]"
    if isinstance(value, tuple):
        kind = "tuple" if type(value) is tuple else name_of(type(value)).replace(":", ".")
        return kind + _tuple_text(value)
    return "none" if value is None else str(np.dtype(type(value)))


def _parsed(node: Any) -> Any:
    from numba import types

    if isinstance(node, ast.Subscript):
        dimensions, *traits = ast.unparse(node.slice).strip("()").split(", ")
        layout = next((key for key, word in _LAYOUTS.items() if word in traits), "C")
        return types.Array(_parsed(node.value), int(dimensions), layout, "readonly" in traits)
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func)
        kind = None if name == "tuple" else pkgutil.resolve_name(f"splatflow.{name}")
        return types.BaseTuple.from_types([_parsed(item) for item in node.args], kind)
    return getattr(types, "boolean" if node.id == "bool" else node.id)
