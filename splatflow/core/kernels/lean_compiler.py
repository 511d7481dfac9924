"""numba's compiler, less the work that a kernel gains nothing by. This rests on its private names.

A kernel and its helpers are optimized as ever.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from inspect import iscode
from typing import Any

from llvmlite.binding import ModuleRef
from numba.core import codegen, compiler, typed_passes, types, untyped_passes

_PYTHON_WRAPPER, _C_WRAPPER = "wrapper", "cfunc.wrapper"
_PLAIN = types.Integer | types.Float | types.Boolean | types.Array
_call_types: dict[Any, Any] = {}


class LeanCompiler(compiler.Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        # Its tables are imported here, so that loading a cached kernel does without them.
        from splatflow.core.kernels.direct_calls import DirectCalls

        self.state.targetctx.refresh()
        (passes,) = super().define_pipelines()
        # One only speeds up array expressions, which kernels do without.
        needless: list[Any] = [typed_passes.NopythonRewrites]
        if not any(map(iscode, self.state.func_id.code.co_consts)):
            needless.append(untyped_passes.InlineClosureLikes)
        passes.passes = [each for each in passes.passes if each[0] not in needless]
        passes.add_pass_after(DirectCalls, untyped_passes.InlineInlinables)
        passes.finalize()
        return [passes]

    def compile_extra(self, function: Any) -> Any:
        context = self.state.targetctx
        if context.codegen()._library_class is _Library:
            return super().compile_extra(function)
        with _lean(context):
            return super().compile_extra(function)


@contextmanager
def _lean(context: Any) -> Iterator[None]:
    """It reaches numba's own functions too, such as `np.empty`. The compiler's lock is held."""
    generator, environments = context.codegen(), dict[str, Any]()
    generator._library_class, generator.set_env = _Library, environments.__setitem__
    types.Function.get_call_type = _remembered_call_type  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        del generator._library_class, generator.set_env, types.Function.get_call_type
    for name, environment in environments.items():
        if generator._engine.is_symbol_defined(name):
            generator.set_env(name, environment)


def _remembered_call_type(function: Any, context: Any, arguments: Any, named: Any) -> Any:
    """numba tries every overload of an operator at each use, in each round of its inference."""
    find = partial(types.BaseFunction.get_call_type, function, context, arguments, named)
    is_operator = getattr(function.typing_key, "__module__", None) == "_operator"
    if named or not is_operator or not all(isinstance(kind, _PLAIN) for kind in arguments):
        return find()
    if (key := (function, *arguments)) not in _call_types:
        _call_types[key] = find()
    return _call_types[key]


class _Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    """The code of one function. Only what Python calls needs machine code of its own."""

    _is_called_by_python = False

    def add_ir_module(self, module: Any) -> None:
        if module.name == _PYTHON_WRAPPER:  # It only unpacks the arguments.
            self._is_called_by_python = True
            for function in module.functions:
                if function.name.startswith("_ZN7cpython"):
                    function.attributes.add("noinline")
                    function.attributes.add("optnone")
        if module.name != _C_WRAPPER:
            super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        module.__class__ = _WorthOptimizing
        super()._optimize_functions(module)
        module.__class__ = ModuleRef

    def _finalize_final_module(self) -> None:
        if self._is_called_by_python:
            super()._finalize_final_module()
        else:
            self._finalize_dynamic_globals()
            self._finalized = True


class _WorthOptimizing(ModuleRef):  # type: ignore[misc]
    """numba builds its passes anew for each of a module's functions, even one with no body."""

    @property
    def functions(self) -> list[Any]:
        wanted = () if self.name == _PYTHON_WRAPPER else super().functions
        return [function for function in wanted if not function.is_declaration]
