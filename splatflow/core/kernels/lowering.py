"""The LLVM code of `intrinsics`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from splatflow.core import intrinsics
from splatflow.core.kernels import lanes_lowering  # noqa: F401

_ROWS_AHEAD = 64


def _code_of(declared: Any, result: Any) -> Callable[[Any], Any]:
    @infer_global(declared)
    class Typing(AbstractTemplate):  # type: ignore[misc]
        prefer_literal = True

        def generic(self, arguments: Any, _: Any) -> Any:
            return result(*arguments)

    return lower_builtin(declared, types.VarArg(types.Any))  # type: ignore[no-any-return]


def _address(context: Any, builder: Any, signature: Any, values: Any, index: int) -> Any:
    array = context.make_array(signature.args[index])(context, builder, values[index])
    at = context.cast(builder, values[index + 1], signature.args[index + 1], types.intp)
    return builder.gep(array.data, [at])


@_code_of(intrinsics.copy_items, types.void)
def _copy_items(context: Any, builder: Any, signature: Any, values: Any) -> None:
    ends = [_address(context, builder, signature, values, index) for index in (0, 2)]
    items = context.cast(builder, values[4], signature.args[4], types.intp)
    cgutils.raw_memcpy(builder, *ends, items, signature.args[0].dtype.bitwidth // 8)


@_code_of(intrinsics.load_word, types.uint64)
def _load_word(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    address = _address(context, builder, signature, values, 0)
    return builder.load(builder.bitcast(address, ir.IntType(64).as_pointer()), align=1)


@_code_of(intrinsics.store_word, types.void)
def _store_word(context: Any, builder: Any, signature: Any, values: Any) -> None:
    address = _address(context, builder, signature, values, 0)
    builder.store(values[2], builder.bitcast(address, values[2].type.as_pointer()), align=1)


@_code_of(intrinsics.prefetch, types.void)
def _prefetch(context: Any, builder: Any, signature: Any, values: Any) -> None:
    _fetch(builder, _address(context, builder, signature, values, 0))


def _fetch(builder: Any, address: Any) -> None:
    pointer, word = cgutils.voidptr_t, ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(address, pointer), word(0), word(3), word(1)])


@_code_of(intrinsics.least_lanes, types.uint64)
def _least_lanes(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    a, b = (builder.bitcast(value, ir.VectorType(ir.IntType(16), 4)) for value in values)
    least = builder.select(builder.icmp_unsigned("<", a, b), a, b)
    return builder.bitcast(least, ir.IntType(64))


@_code_of(intrinsics.part_eight, types.uint64)
def _part_eight(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    word, kinds = ir.IntType(64), signature.args
    lower, upper, cells = (_address(context, builder, signature, values, n) for n in (0, 2, 4))
    at, limit = (context.cast(builder, values[n], kinds[n], types.int64) for n in (5, 6))
    first = builder.gep(context.make_array(kinds[0])(context, builder, values[0]).data, [at])
    if "+avx512f" not in context.codegen().magic_tuple()[2].split(","):
        # LLVM's own expansion of a compressing store would branch on each lane.
        kept = word(0)
        for lane in map(word, range(8)):
            item, cell = (builder.load(builder.gep(of, [lane])) for of in (first, cells))
            builder.store(item, builder.gep(lower, [kept]))
            builder.store(item, builder.gep(upper, [builder.sub(lane, kept)]))
            is_under = builder.icmp_signed("<", builder.zext(cell, word), limit)
            kept = builder.add(kept, builder.zext(is_under, word))
        return kept
    eight, narrow = ir.VectorType(word, 8), ir.VectorType(ir.IntType(16), 8)
    items = builder.load(builder.bitcast(first, eight.as_pointer()), align=8)
    keys = builder.zext(builder.load(builder.bitcast(cells, narrow.as_pointer()), align=2), eight)
    limits = builder.insert_element(eight(None), limit, word(0))
    limits = builder.shuffle_vector(limits, limits, ir.VectorType(ir.IntType(32), 8)(None))
    under = builder.icmp_signed("<", keys, limits)
    kind = ir.FunctionType(eight, [eight, eight, under.type])
    name = "llvm.x86.avx512.mask.compress.v8i64"
    compress = cgutils.get_or_insert_function(builder.module, kind, name)
    for place, mask in ((lower, under), (upper, builder.not_(under))):
        chosen = builder.call(compress, [items, items, mask])
        builder.store(chosen, builder.bitcast(place, eight.as_pointer()), align=8)
    return builder.ctpop(builder.zext(builder.bitcast(under, ir.IntType(8)), word))


def _gather_columns(fetches: bool, context: Any, builder: Any, signature: Any, values: Any) -> None:
    kinds, width = signature.args, signature.args[4].literal_value
    columns, source, rows = (
        context.make_array(kinds[n])(context, builder, values[n]) for n in (0, 1, 3)
    )
    stride, number = context.cast(builder, values[2], kinds[2], types.intp), cgutils.intp_t
    item, pitch = context.get_data_type(kinds[0].dtype), builder.extract_value(columns.shape, 1)

    # Parting evens from odds, over and over, takes a third of the shuffles that LLVM would find.
    halves = width in (2, 4, 8, 16)
    group = 16 if halves else 8

    def least(first: Any, second: Any) -> Any:
        return builder.select(builder.icmp_signed("<", first, second), first, second)

    def row(at: Any, lane: int) -> Any:
        found = builder.load(builder.gep(rows.data, [builder.add(at, number(lane))]))
        start = builder.mul(context.cast(builder, found, kinds[3].dtype, types.intp), stride)
        return builder.gep(source.data, [start])

    def place(column: int, at: Any) -> Any:
        return builder.gep(columns.data, [builder.add(builder.mul(pitch, number(column)), at)])

    def as_vector(address: Any, length: int) -> Any:
        return builder.bitcast(address, ir.VectorType(item, length).as_pointer())

    def picked(parts: list[Any], places: range) -> list[Any]:
        mask = ir.Constant(ir.VectorType(ir.IntType(32), len(places)), list(places))
        return [
            builder.shuffle_vector(a, b, mask) for a, b in zip(parts[::2], parts[1::2], strict=True)
        ]

    def transpose(at: Any) -> None:
        later = least(builder.add(at, number(_ROWS_AHEAD)), builder.sub(rows.nitems, lanes))
        parts = []
        for lane in range(group):
            if fetches:
                _fetch(builder, row(later, lane))
            parts.append(builder.load(as_vector(row(at, lane), width), align=4))
        while len(parts) > (width if halves else 2):
            parts = picked(parts, range(2 * parts[0].type.count))
        if halves:
            for _ in range(width.bit_length() - 1):
                parts = picked(parts, range(0, 2 * group, 2)) + picked(
                    parts, range(1, 2 * group, 2)
                )
        else:
            parts = [picked(parts, range(k, group * width, width))[0] for k in range(width)]
        for k, column in enumerate(parts):
            builder.store(column, as_vector(place(k, at), group), align=4)

    count, lanes = least(pitch, rows.nitems), number(group)
    with builder.if_else(builder.icmp_signed(">=", count, lanes)) as (in_groups, singly):
        with in_groups, cgutils.for_range_slice(builder, number(0), count, lanes) as (at, _):
            transpose(least(at, builder.sub(count, lanes)))  # The last overlaps the one before.
        with singly, cgutils.for_range(builder, count) as loop:
            for k in range(width):
                value = builder.load(builder.gep(row(loop.index, 0), [number(k)]))
                builder.store(value, place(k, loop.index))


_code_of(intrinsics.gather_columns, types.void)(partial(_gather_columns, True))
_code_of(intrinsics.gather_cached_columns, types.void)(partial(_gather_columns, False))


@_code_of(intrinsics.nearest_column, types.uint16)
def _nearest_column(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kinds, number = signature.args, cgutils.intp_t
    rows, width = kinds[5].literal_value, kinds[6].literal_value
    table, ranks = (_address(context, builder, signature, values, index) for index in (0, 2))
    column = context.cast(builder, values[4], kinds[4], types.intp)
    narrow, wide = ir.VectorType(ir.IntType(8), width), ir.VectorType(ir.IntType(16), width // 2)

    def call(name: str, result: Any, *given: Any) -> Any:
        kind = ir.FunctionType(result, [value.type for value in given])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), given)

    def load(kind: Any, start: Any, at: int) -> Any:
        address = builder.bitcast(builder.gep(start, [number(at)]), kind.as_pointer())
        return builder.load(address, align=1)

    total, owns = load(narrow, table, 0), builder.gep(table, [column])
    for start in range(width, (1 + rows) * width, width):
        own = builder.insert_element(narrow(None), load(narrow.element, owns, start), number(0))
        own = builder.shuffle_vector(own, own, ir.VectorType(ir.IntType(32), width)(None))
        short = call(f"llvm.usub.sat.v{width}i8", narrow, own, load(narrow, table, start))
        total = call(f"llvm.uadd.sat.v{width}i8", narrow, total, short)
    pairs, half = builder.bitcast(total, wide), wide.count
    evens = builder.or_(builder.shl(pairs, wide([8] * half)), load(wide, ranks, 0))
    odds = builder.or_(builder.and_(pairs, wide([0xFF00] * half)), load(wide, ranks, half))
    keys = call(f"llvm.umin.v{half}i16", wide, evens, odds)
    return call(f"llvm.vector.reduce.umin.v{half}i16", wide.element, keys)
