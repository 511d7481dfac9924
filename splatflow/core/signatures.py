"""The argument types of every kernel, as `signatures.txt` lists them.

The tests keep that list true, and `pytest --update-signatures` rewrites it. A line reads
`splats.sort.tight:_regroup(float32[1, readonly], int64, uint32[1])`, where a number in brackets
counts an array's dimensions.
"""

import ast
import pkgutil
from pathlib import Path
from typing import Any

LIST = Path(__file__).with_name("signatures.txt")
# Names a file to which a process adds the line of each kernel that it uses.
LOG_VARIABLE = "SPLATFLOW_KERNEL_LOG"
_LAYOUTS = {"F": "fortran", "A": "strided"}


def listed() -> list[str]:
    return LIST.read_text().splitlines()


def name_of(function: Any) -> str:
    return f"{function.__module__.removeprefix('splatflow.')}:{function.__qualname__}"


def name_in(line: str) -> str:
    return line.partition("(")[0]


def kernel_of(line: str) -> Any:
    return pkgutil.resolve_name(f"splatflow.{name_in(line)}")


def line_of(function: Any, kinds: Any) -> str:
    return name_of(function) + _tuple_text(kinds)


def types_in(line: str) -> tuple[Any, ...]:
    call: Any = ast.parse(line.partition(":")[2], mode="eval").body
    return tuple(map(_parsed, call.args))


def _tuple_text(kinds: Any) -> str:
    return f"({', '.join(map(_text, kinds))})"


def _text(kind: Any) -> str:
    from numba import types

    if isinstance(kind, types.Array):
        traits = [str(kind.ndim), *([_LAYOUTS[kind.layout]] if kind.layout != "C" else [])]
        traits += ["readonly"] * (not kind.mutable) + ["unaligned"] * (not kind.aligned)
        return f"{kind.dtype}[{', '.join(traits)}]"
    if isinstance(kind, types.BaseNamedTuple):
        return name_of(kind.instance_class).replace(":", ".") + _tuple_text(kind)
    return f"tuple{_tuple_text(kind)}" if isinstance(kind, types.BaseTuple) else str(kind)


def _parsed(node: Any) -> Any:
    from numba import types

    if isinstance(node, ast.Subscript):
        dimensions, *traits = ast.unparse(node.slice).strip("()").split(", ")
        layout = next((key for key, word in _LAYOUTS.items() if word in traits), "C")
        flags = {"readonly": "readonly" in traits, "aligned": "unaligned" not in traits}
        return types.Array(_parsed(node.value), int(dimensions), layout, **flags)
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func)
        kind = None if name == "tuple" else pkgutil.resolve_name(f"splatflow.{name}")
        return types.BaseTuple.from_types([_parsed(item) for item in node.args], kind)
    return getattr(types, "boolean" if node.id == "bool" else node.id)
