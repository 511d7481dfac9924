"""Machine operations that numba lacks, for use inside kernels. None checks bounds.

Cached kernels do not notice an edit to this file: delete `__pycache__` after one.
"""

from typing import TYPE_CHECKING, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

if TYPE_CHECKING:

    def copy_items(target: Any, target_at: Any, source: Any, source_at: Any, count: Any) -> None:
        """`memcpy` between flat arrays of one type. A loop is slow for short rows."""

    def prefetch(array: Any, at: Any) -> None:
        """Start loading `array[at]` into cache. `at` may lie outside the array."""

    def least_lanes(first: Any, second: Any) -> Any:
        """Return the minimum of two uint64 in each of their four unsigned 16-bit lanes."""

else:

    def _address(context, builder, signature, values, index):
        array = context.make_array(signature.args[index])(context, builder, values[index])
        at = context.cast(builder, values[index + 1], signature.args[index + 1], types.intp)
        return builder.gep(array.data, [at])

    @intrinsic
    def copy_items(_, target, target_at, source, source_at, count):
        def generate(context, builder, signature, values):
            ends = [_address(context, builder, signature, values, index) for index in (0, 2)]
            items = context.cast(builder, values[4], count, types.intp)
            cgutils.raw_memcpy(builder, *ends, items, target.dtype.bitwidth // 8)

        return types.void(target, target_at, source, source_at, count), generate

    @intrinsic
    def prefetch(_, array, at):
        def generate(context, builder, signature, values):
            pointer, word = cgutils.voidptr_t, ir.IntType(32)
            kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
            function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
            address = builder.bitcast(_address(context, builder, signature, values, 0), pointer)
            builder.call(function, [address, word(0), word(3), word(1)])

        return types.void(array, at), generate

    @intrinsic
    def least_lanes(_, first, second):
        def generate(context, builder, signature, values):
            a, b = (builder.bitcast(value, ir.VectorType(ir.IntType(16), 4)) for value in values)
            least = builder.select(builder.icmp_unsigned("<", a, b), a, b)
            return builder.bitcast(least, ir.IntType(64))

        return types.uint64(types.uint64, types.uint64), generate
