"""The text of `--where`: comparisons, joined by `and`, `or` and `not`. It is never executed."""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NoReturn

import numpy as np

from splatflow.core.arguments import Triple
from splatflow.core.errors import SplatflowError, suggest
from splatflow.formats.splat_values import Array, Block
from splatflow.splats.quantities import colour_in, opacity_in, scale_in

LONGEST_TEXT = 2000
DEEPEST_NESTING = 32

_CHANNELS, _AXES = ("red", "green", "blue"), ("x", "y", "z")
_VARIABLES = {
    "opacity": "opacity_logit",
    "scale": "log_scale",
    **dict.fromkeys(_CHANNELS, "sh_dc"),
    **dict.fromkeys(_AXES, "position"),
}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_OPERATORS = _COMPARISONS | {"and": operator.and_, "or": operator.or_}
_SPELLINGS = {"&": "and", "&&": "and", "|": "or", "||": "or", "!": "not", "~": "not", "=": "=="}
_NUMBER = re.compile(r"[-+]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf\b)")
_TOKEN = re.compile(rf"{_NUMBER.pattern}|\w+|[<>=!]=|&&|\|\||\S")


@dataclass(frozen=True)
class Condition:
    """An operator, and its operands: conditions, or for a comparison two names or numbers."""

    operator: str
    operands: tuple["Condition | str | float", ...]

    @property
    def variables(self) -> list[str]:
        """The cloud's variables that it reads."""
        return sorted({_VARIABLES.get(name, name) for name in self._names()})

    def holds(self, block: Block, origin: Triple | None) -> Array:
        with np.errstate(all="ignore"):
            return self._holds({name: _values(name, block, origin) for name in set(self._names())})

    def _holds(self, named: dict[Any, Array]) -> Array:
        operands = (
            item._holds(named) if isinstance(item, Condition) else named.get(item, item)
            for item in self.operands
        )
        if self.operator == "not":
            return ~np.asarray(next(operands))
        return np.asarray(reduce(_OPERATORS[self.operator], operands))

    def _names(self) -> Iterator[str]:
        for item in self.operands:
            if isinstance(item, Condition):
                yield from item._names()
            elif isinstance(item, str):
                yield item


def parse_condition(text: str, extras: Sequence[str] | None = ()) -> Condition:
    """Parse text such as "opacity > 0.05 and not -1 < z < 1", or say what is wrong with it.

    `extras` are the further names that it may use. With None it may use any.
    """
    if len(text) > LONGEST_TEXT:
        raise SplatflowError(
            f"The condition has {len(text):,} characters, and the most is {LONGEST_TEXT:,}."
        )
    parser = _ConditionParser(text, extras)
    condition = parser.joined("or", 0)
    if parser.tokens:
        parser.refuse("'and', 'or' or the end")
    return condition


class _ConditionParser:
    def __init__(self, text: str, extras: Sequence[str] | None) -> None:
        self.text, self.takes_any = text, extras is None
        self.names = {name.lower(): name for name in (*(extras or ()), *_VARIABLES)}
        self.tokens = [_SPELLINGS.get(token, token) for token in _TOKEN.findall(text.lower())]

    def joined(self, word: str, depth: int) -> Condition:
        items: list[Condition] = []
        while not items or self.take(word):
            items.append(self.joined("and", depth) if word == "or" else self.single(depth))
        return _all_or_any(word, items)

    def single(self, depth: int) -> Condition:
        if depth > DEEPEST_NESTING:
            self.fail(f"it nests deeper than {DEEPEST_NESTING} levels.")
        if self.take("not"):
            return Condition("not", (self.single(depth + 1),))
        if self.take("("):
            inner = self.joined("or", depth + 1)
            if not self.take(")"):
                self.refuse("')'")
            return inner
        left, chain = self.operand(), []
        while comparison := self.take(*_COMPARISONS):
            right = self.operand()
            if not (isinstance(left, str) or isinstance(right, str)):
                self.fail(f"it compares two numbers. Name one of: {', '.join(_VARIABLES)}.")
            chain.append(Condition(comparison, (left, right)))
            left = right
        if not chain:
            self.refuse(f"one of {' '.join(_COMPARISONS)}")
        return _all_or_any("and", chain)

    def operand(self) -> str | float:
        token = self.tokens[0] if self.tokens else ""
        if _NUMBER.fullmatch(token):
            return float(self.tokens.pop(0))
        if token.isidentifier() and token not in (*self.names, "and", "or", "not"):
            if self.takes_any:
                return self.tokens.pop(0)
            hint = suggest(token, self.names.values())
            if token.startswith("colo"):
                hint = "Name a channel: red, green or blue."
            self.fail(f"there is no name {token!r:.40}. {hint}")
        return self.names[self.take(*self.names) or self.refuse("a name or a number")]

    def take(self, *wanted: str) -> str | None:
        return self.tokens.pop(0) if self.tokens and self.tokens[0] in wanted else None

    def refuse(self, wanted: str) -> NoReturn:
        found = f"{self.tokens[0]!r:.40} stands" if self.tokens else "it ends"
        self.fail(
            f"{found} where {wanted} should be. An example is 'opacity > 0.05 and -2 < z < 30'."
        )

    def fail(self, cause: str) -> NoReturn:
        raise SplatflowError(f"Cannot read the condition {self.text!r:.120}: {cause}")


def _all_or_any(word: str, items: list[Condition]) -> Condition:
    return items[0] if len(items) == 1 else Condition(word, tuple(items))


def _values(name: str, block: Block, origin: Triple | None) -> Array:
    if name in _AXES:
        along = block["position"][:, _AXES.index(name)]
        return along if origin is None else along + np.float64(origin[_AXES.index(name)])
    if name in _CHANNELS:
        return colour_in(block, _CHANNELS.index(name))
    if name in _VARIABLES:
        return opacity_in(block) if name == "opacity" else scale_in(block)
    return block[name]
