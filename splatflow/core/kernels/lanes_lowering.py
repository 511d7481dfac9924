"""The LLVM code of `lanes`."""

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

from splatflow.core import lanes
from splatflow.core.lanes import LANES


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, bitwidth: int) -> None:
        self.bitwidth = bitwidth
        super().__init__(f"splatflow_lanes{bitwidth}")


_FLOATS, _MASK = _Vector(32), _Vector(1)
_KIND, _INDICES = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
# In two parts, of which the first is so short that its whole multiples are exact.
_LOG_2 = 355 / 512, math.log(2) - 355 / 512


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


@lower_builtin(lanes.load, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    value = builder.load(_address(context, builder, signature, values), align=1)
    return builder.uitofp(value, _KIND) if signature.args[0].dtype == types.uint8 else value


@lower_builtin(lanes.store, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
def _store(context: Any, builder: Any, signature: Any, values: Any) -> None:
    value = _widened(context, builder, values[2], signature.args[2])
    if signature.args[0].dtype == types.uint8:
        value = builder.trunc(builder.fptosi(value, _INDICES), ir.VectorType(ir.IntType(8), LANES))
    builder.store(value, _address(context, builder, signature, values), align=1)


@lower_builtin(lanes.load_tile, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
def _load_tile(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, values[0])
    item, stride = (context.cast(builder, values[n], signature.args[n], types.intp) for n in (2, 3))
    start, columns = builder.gep(array.data, [item]), []
    for _ in signature.return_type:
        columns.append(builder.load(builder.bitcast(start, _KIND.as_pointer()), align=1))
        start = builder.gep(start, [stride])
    return context.make_tuple(builder, signature.return_type, columns)


def _rows(context: Any, builder: Any, kinds: Any, values: Any, width: int) -> list[Any]:
    """Return the addresses of the rows that `load_columns` and `store_columns` name."""
    table = context.make_array(kinds[0])(context, builder, values[0])
    stride, kind = builder.extract_value(table.shape, 1), ir.VectorType(ir.FloatType(), width)
    first, last = (context.cast(builder, values[n], kinds[n], types.intp) for n in (3, 4))
    is_listed, found = kinds[2] != types.none, []
    listed = context.make_array(kinds[2])(context, builder, values[2]).data if is_listed else None
    for lane in range(LANES):
        row = builder.add(first, first.type(lane))
        row = builder.select(builder.icmp_signed("<", row, last), row, last)
        if is_listed:
            row = builder.load(builder.gep(listed, [row]))
            row = context.cast(builder, row, kinds[2].dtype, types.intp)
        start = builder.gep(table.data, [builder.mul(row, stride)])
        found.append(builder.bitcast(start, kind.as_pointer()))
    return found


def _resized(builder: Any, value: Any, width: int) -> Any:
    places = [lane if lane < value.type.count else 0 for lane in range(width)]
    return builder.shuffle_vector(value, value, ir.VectorType(_INDICES.element, width)(places))


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """Swap one bit of a row's number with that of a lane's, for each bit in turn."""
    for bit in (1, 2, 4, 8):
        low = _INDICES([LANES + lane - bit if lane & bit else lane for lane in range(LANES)])
        high = _INDICES([LANES + lane if lane & bit else lane + bit for lane in range(LANES)])
        rows = [
            builder.shuffle_vector(rows[at & ~bit], rows[at | bit], high if at & bit else low)
            for at in range(LANES)
        ]
    return rows


class _TupleTyping(AbstractTemplate):  # type: ignore[misc]
    prefer_literal = True

    def generic(self, arguments: Any, _: Any) -> Any:
        width = getattr(arguments[1], "literal_value", None)
        return None if width is None else types.UniTuple(_FLOATS, width)(*arguments)


@lower_builtin(lanes.load_columns, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
def _load_columns(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    width = len(signature.return_type)
    places = _rows(context, builder, signature.args, values, width)
    rows = [_resized(builder, builder.load(at, align=4), LANES) for at in places]
    return context.make_tuple(builder, signature.return_type, _transposed(builder, rows)[:width])


@lower_builtin(lanes.store_columns, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
def _store_columns(context: Any, builder: Any, signature: Any, values: Any) -> None:
    columns = cgutils.unpack_tuple(builder, values[1])
    rows = _transposed(builder, columns + [_KIND(None)] * (LANES - len(columns)))
    places = _rows(context, builder, signature.args, values, len(columns))
    for row, at in zip(rows, places, strict=True):
        builder.store(_resized(builder, row, len(columns)), at, align=4)


@lower_builtin(lanes.picked, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
def _picked(_: Any, builder: Any, __: Any, values: Any) -> Any:
    places = ir.VectorType(_INDICES.element, 2 * LANES)(list(range(2 * LANES)))
    result, padded = _KIND(None), builder.shuffle_vector(values[0], _KIND(None), places)
    for lane, place in enumerate(cgutils.unpack_tuple(builder, values[1])):
        item = builder.extract_element(padded, place)
        result = builder.insert_element(result, item, place.type(lane))
    return result


def _every(number: float) -> Any:
    return _KIND([float(np.float32(number))] * LANES)


def _series(builder: Any, value: Any, terms: list[float]) -> Any:
    """The terms go from the highest power down."""
    total = _every(terms[0])
    for term in terms[1:]:
        total = builder.fadd(builder.fmul(total, value), _every(term))
    return total


def _exp(builder: Any, power: Any) -> Any:
    twos = _call("floor", builder, _series(builder, power, [1 / math.log(2), 0.5]))
    for part in _LOG_2:
        power = builder.fsub(power, builder.fmul(twos, _every(part)))
    near = _series(builder, power, [1 / math.factorial(n) for n in range(7, -1, -1)])
    exponent = builder.shl(builder.fptosi(twos, _INDICES), _INDICES([23] * LANES))
    return builder.bitcast(builder.add(builder.bitcast(near, _INDICES), exponent), _KIND)


def _log(builder: Any, value: Any) -> Any:
    word, shift = builder.bitcast(value, _INDICES), _INDICES([23] * LANES)
    twos = builder.ashr(builder.sub(word, builder.bitcast(_every(0.5**0.5), _INDICES)), shift)
    near = builder.bitcast(builder.sub(word, builder.shl(twos, shift)), _KIND)
    ratio = builder.fdiv(builder.fsub(near, _every(1)), builder.fadd(near, _every(1)))
    terms = _series(builder, builder.fmul(ratio, ratio), [2 / n for n in (9, 7, 5, 3, 1)])
    whole = builder.fmul(builder.sitofp(twos, _KIND), _every(math.log(2)))
    return builder.fadd(whole, builder.fmul(ratio, terms))


_PAIRS = (_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)
_declare(lanes.load, _FLOATS)
_declare(lanes.store, types.void)
for _function in (lanes.load_tile, lanes.load_columns):
    infer_global(_function)(type("Typing", (_TupleTyping,), {}))
_declare(lanes.store_columns, types.void)
_declare(lanes.picked, _FLOATS)
_declare(lanes.ones, types.int64)
lower_builtin(lanes.ones, types.uint64)(lambda _, builder, __, values: builder.ctpop(*values))
for _name, _code in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _operator in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        _define(_operator, _FLOATS, getattr(ir.IRBuilder, _code), *_PAIRS)
_define(operator.lt, _MASK, partial(_compare, "<"), *_PAIRS)
_define(operator.gt, _MASK, partial(_compare, ">"), *_PAIRS)
_define(operator.and_, _MASK, ir.IRBuilder.and_, _PAIRS[0])
_define(operator.or_, _MASK, ir.IRBuilder.or_, _PAIRS[0])
_define(abs, _FLOATS, partial(_call, "fabs"), (_Vector,))
_define(lanes.spread, _FLOATS, lambda _, value: value)
_define(lanes.root, _FLOATS, partial(_call, "sqrt"))
_define(lanes.least, _FLOATS, partial(_extreme, "<"))
_define(lanes.least_positive, _FLOATS, _least_bits)
_define(lanes.most, _FLOATS, partial(_extreme, ">"))
_define(lanes.where, _FLOATS, ir.IRBuilder.select)
_define(lanes.bits, types.uint64, _bits)
_define(lanes.evens, _FLOATS, partial(_alternate, 0))
_define(lanes.odds, _FLOATS, partial(_alternate, 1))
_define(lanes.floor, _FLOATS, partial(_call, "floor"))
_define(lanes.exp, _FLOATS, _exp)
_define(lanes.log, _FLOATS, _log)
