"""The LLVM code of `intrinsics`.

Cached kernels do not notice an edit to this file: delete `__pycache__` after one.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from splatflow.core import intrinsics


def _code_of(declared: Any, result: Any) -> Callable[[Any], Any]:
    @wraps(declared)
    def typer(*arguments: Any) -> Any:
        return result

    type_callable(declared)(lambda context: typer)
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


@_code_of(intrinsics.prefetch, types.void)
def _prefetch(context: Any, builder: Any, signature: Any, values: Any) -> None:
    pointer, word = cgutils.voidptr_t, ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    address = builder.bitcast(_address(context, builder, signature, values, 0), pointer)
    builder.call(function, [address, word(0), word(3), word(1)])


@_code_of(intrinsics.least_lanes, types.uint64)
def _least_lanes(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    a, b = (builder.bitcast(value, ir.VectorType(ir.IntType(16), 4)) for value in values)
    least = builder.select(builder.icmp_unsigned("<", a, b), a, b)
    return builder.bitcast(least, ir.IntType(64))
