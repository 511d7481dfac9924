"""Write `min`, `max`, `int`, `np.empty`, `np.zeros` and `.view` straight into a kernel's code.

numba would compile each as a function of its own, for every mix of types, only to inline it. That
is a fifth of its work. The results are numba's.
"""

from collections.abc import Callable
from functools import partial
from operator import gt, lt
from typing import Any

from numba import types
from numba.core import cgutils, ir, ir_utils
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.imputils import impl_ret_borrowed
from numba.core.typing.npydecl import parse_dtype, parse_shape
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.cpython.builtins import do_minmax
from numba.extending import lower_builtin
from numba.np import arrayobj

_SCALAR = types.Integer | types.Float | types.Boolean


@register_pass(mutates_CFG=False, analysis_only=False)
class DirectCalls(FunctionPass):  # type: ignore[misc]
    _name = "splatflow_direct_calls"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        function = state.func_ir
        for block in function.blocks.values():
            statements, block.body = block.body, []
            for statement in statements:
                call = getattr(statement, "value", None)
                if isinstance(call, ir.Expr) and call.op == "call":
                    block.body += _redirected(function, block.scope, call)
                block.body.append(statement)
        function._definitions = ir_utils.build_definitions(function.blocks)
        return True


def _redirected(function: Any, scope: Any, call: Any) -> list[Any]:
    """Point a call at its direct version, if it has one. Return what must come before it."""
    called = ir_utils.guard(ir_utils.get_definition, function, call.func)
    name, arguments = ir_utils.guard(ir_utils.find_callname, function, call), call.args
    if isinstance(called, ir.Expr) and called.op == "getattr" and called.attr == "view":
        name, arguments = "view", [called.value, *arguments]
    counts, direct = _DIRECT.get(name, ((), None))
    if call.kws or call.vararg or len(arguments) not in counts:
        return []
    call.func, call.args = scope.redefine("$direct", call.loc), arguments
    return [ir.Assign(ir.Global(direct.__name__, direct, call.loc), call.func, call.loc)]


def _declared(name: str, result_of: Callable[..., Any], code: Callable[..., Any]) -> Any:
    def declared() -> None: ...

    declared.__name__ = declared.__qualname__ = name

    class Typing(AbstractTemplate):  # type: ignore[misc]
        key = declared

        def generic(self, arguments: Any, _: Any) -> Any:
            result = result_of(self.context, *arguments)
            return None if result is None else result(*arguments)

    infer_global(declared, types.Function(Typing))
    lower_builtin(declared, types.VarArg(types.Any))(code)
    return declared


def _common_type(context: Any, *kinds: Any) -> Any:
    return context.unify_types(*kinds) if all(isinstance(at, _SCALAR) for at in kinds) else None


def _extreme(beats: Any, context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return do_minmax(context, builder, signature.args, values, beats)


def _whole_type(_: Any, kind: Any) -> Any:
    return kind if isinstance(kind, types.Integer) else types.intp


def _cast(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return context.cast(builder, values[0], signature.args[0], signature.return_type)


def _new_array_type(_: Any, shape: Any, dtype: Any = None) -> Any:
    item, dimensions = types.float64 if dtype is None else parse_dtype(dtype), parse_shape(shape)
    return None if None in (item, dimensions) else types.Array(item, dimensions, "C")


def _new_array(clears: bool, context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind, shape = arrayobj._parse_empty_args(context, builder, signature, values)
    array = arrayobj._empty_nd_impl(context, builder, kind, shape)
    if clears:
        cgutils.memset(builder, array.data, builder.mul(array.itemsize, array.nitems), 0)
    return array._getvalue()


def _view_type(_: Any, kind: Any, dtype: Any) -> Any:
    item = parse_dtype(dtype)
    if isinstance(kind, types.Array):
        return kind.copy(dtype=item)
    return item if item.bitwidth == kind.bitwidth else None


def _view(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind, result = signature.args[0], signature.return_type
    if not isinstance(kind, types.Array):
        return builder.bitcast(values[0], context.get_value_type(result))
    if arrayobj.get_itemsize(context, kind) != arrayobj.get_itemsize(context, result):
        return arrayobj.array_view(context, builder, signature, values)
    array = context.make_array(kind)(context, builder, values[0])
    view = context.make_array(result)(context, builder)
    for field in ("meminfo", "parent", "nitems", "itemsize", "shape", "strides"):
        setattr(view, field, getattr(array, field))
    view.data = builder.bitcast(array.data, view.data.type)
    return impl_ret_borrowed(context, builder, result, view._getvalue())


# For each name and module: the numbers of arguments that its direct version takes, and that.
_DIRECT: dict[Any, tuple[Any, Any]] = {
    ("min", "builtins"): (range(2, 99), _declared("min", _common_type, partial(_extreme, lt))),
    ("max", "builtins"): (range(2, 99), _declared("max", _common_type, partial(_extreme, gt))),
    ("int", "builtins"): ([1], _declared("int", _whole_type, _cast)),
    ("empty", "numpy"): ([1, 2], _declared("empty", _new_array_type, partial(_new_array, False))),
    ("zeros", "numpy"): ([1, 2], _declared("zeros", _new_array_type, partial(_new_array, True))),
    "view": ([2], _declared("view", _view_type, _view)),
}
