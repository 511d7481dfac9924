"""Sixteen float32 as one value inside kernels, with the usual operators.

numba vectorizes only long and simple loops. Each lane here has IEEE arithmetic of its own, so
results are the same whatever the width of the processor's registers. Nothing checks bounds.

Cached kernels do not notice an edit to this file: delete `__pycache__` after one.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from splatflow.formats.splat_values import Array

LANES = 16
Lanes = Any
"""Or a number, which stands for itself in every lane."""


def aligned(*shape: int) -> Array:
    """Return float32 zeros that start on a cache line, so that no load straddles two."""
    room = np.zeros(math.prod(shape) + LANES, np.float32)
    start = -room.ctypes.data % (4 * LANES) // 4
    return room[start : start + math.prod(shape)].reshape(shape)


def load(array: Array, at: Any) -> Lanes:
    """Return the `at`th sixteen of a contiguous array of float32 or bytes, taken as flat."""


def store(array: Array, at: Any, value: Lanes) -> None:
    """The reverse. For bytes, values must be from 0 to under 256, and are rounded down."""


def spread(number: Any) -> Lanes:
    """Return the number in every lane."""


def root(value: Lanes) -> Lanes:
    """Return the square root."""


def least(first: Lanes, second: Lanes) -> Lanes:
    """Return the minimum, or `second` if either is NaN."""


def least_positive(first: Lanes, second: Lanes) -> Lanes:
    """The same, where none is negative.

    To store `least` where it came from compiles to a masked store, which stalls the next load.
    """


def most(first: Lanes, second: Lanes) -> Lanes:
    """Return the maximum, or `second` if either is NaN."""


def where(mask: Any, chosen: Lanes, otherwise: Lanes) -> Lanes:
    """Choose lane by lane. A mask comes from `<` or `>`, and masks combine by `&` and `|`."""


def bits(mask: Any) -> Any:
    """Return a uint64 with a bit for each lane of a mask."""


def ones(word: Any) -> Any:
    """Return how many bits of a uint64 are set."""


def evens(first: Lanes, second: Lanes) -> Lanes:
    """Return the even lanes of `first`, and then those of `second`."""


def odds(first: Lanes, second: Lanes) -> Lanes:
    """The same for the odd lanes."""


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, bitwidth: int) -> None:
        self.bitwidth = bitwidth
        super().__init__(f"splatflow_lanes{bitwidth}")


_FLOATS, _MASK = _Vector(32), _Vector(1)
_KIND, _INDICES = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)


@register_model(_Vector)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: _Vector) -> None:
        kind = _KIND if vector == _FLOATS else ir.VectorType(ir.IntType(1), LANES)
        super().__init__(manager, vector, kind)


def _widened(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if isinstance(kind, _Vector):
        return value
    number = context.cast(builder, value, kind, types.float32)
    one = builder.insert_element(_KIND(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(one, one, _INDICES(None))


def _declare(function: Any, result: Any, is_operator: bool = False) -> None:
    @infer_global(function)
    class Typing(AbstractTemplate):  # type: ignore[misc]
        def generic(self, arguments: Any, _: Any) -> Any:
            is_ours = not is_operator or any(isinstance(kind, _Vector) for kind in arguments)
            return result(*arguments) if is_ours else None


def _define(function: Any, result: Any, code: Callable[..., Any], *forms: tuple[Any, ...]) -> None:
    """Have `code(builder, *vectors)` stand for a function. An operator names its `forms`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return code(builder, *map(partial(_widened, context, builder), values, signature.args))

    _declare(function, result, bool(forms))
    for form in forms or [(types.VarArg(types.Any),)]:
        lower_builtin(function, *form)(lower)


def _call(name: str, builder: Any, value: Any) -> Any:
    kind, name = ir.FunctionType(_KIND, [_KIND]), f"llvm.{name}.v{LANES}f32"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [value])


def _compare(sign: str, builder: Any, first: Any, second: Any) -> Any:
    return builder.fcmp_ordered(sign, first, second)


def _extreme(sign: str, builder: Any, first: Any, second: Any) -> Any:
    return builder.select(_compare(sign, builder, first, second), first, second)


def _least_bits(builder: Any, *values: Any) -> Any:
    kind, name = ir.FunctionType(_INDICES, [_INDICES] * 2), f"llvm.smin.v{LANES}i32"
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    words = [builder.bitcast(value, _INDICES) for value in values]
    return builder.bitcast(builder.call(function, words), _KIND)


def _alternate(start: int, builder: Any, first: Any, second: Any) -> Any:
    return builder.shuffle_vector(first, second, _INDICES(list(range(start, 2 * LANES, 2))))


def _bits(builder: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(64))


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array, at = signature.args[:2]
    kind = ir.VectorType(context.get_data_type(array.dtype), LANES)
    first = builder.bitcast(
        context.make_array(array)(context, builder, values[0]).data, kind.as_pointer()
    )
    return builder.gep(first, [context.cast(builder, values[1], at, types.intp)])


@lower_builtin(load, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    value = builder.load(_address(context, builder, signature, values), align=1)
    return builder.uitofp(value, _KIND) if signature.args[0].dtype == types.uint8 else value


@lower_builtin(store, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
def _store(context: Any, builder: Any, signature: Any, values: Any) -> None:
    value = _widened(context, builder, values[2], signature.args[2])
    if signature.args[0].dtype == types.uint8:
        value = builder.trunc(builder.fptosi(value, _INDICES), ir.VectorType(ir.IntType(8), LANES))
    builder.store(value, _address(context, builder, signature, values), align=1)


_PAIRS = (_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)
_declare(load, _FLOATS)
_declare(store, types.void)
_declare(ones, types.int64)
lower_builtin(ones, types.uint64)(lambda _, builder, __, values: builder.ctpop(*values))
for _name, _code in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _operator in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        _define(_operator, _FLOATS, getattr(ir.IRBuilder, _code), *_PAIRS)
_define(operator.lt, _MASK, partial(_compare, "<"), *_PAIRS)
_define(operator.gt, _MASK, partial(_compare, ">"), *_PAIRS)
_define(operator.and_, _MASK, ir.IRBuilder.and_, _PAIRS[0])
_define(operator.or_, _MASK, ir.IRBuilder.or_, _PAIRS[0])
_define(abs, _FLOATS, partial(_call, "fabs"), (_Vector,))
_define(spread, _FLOATS, lambda _, value: value)
_define(root, _FLOATS, partial(_call, "sqrt"))
_define(least, _FLOATS, partial(_extreme, "<"))
_define(least_positive, _FLOATS, _least_bits)
_define(most, _FLOATS, partial(_extreme, ">"))
_define(where, _FLOATS, ir.IRBuilder.select)
_define(bits, types.uint64, _bits)
_define(evens, _FLOATS, partial(_alternate, 0))
_define(odds, _FLOATS, partial(_alternate, 1))
