"""Numba's compiler without the work that it would repeat.

Numba optimises every function together with all that it calls, and makes machine code of it, so a step four
calls deep is compiled five times. Here a step is only simplified, and stays LLVM IR for its kernel.
"""

import contextlib
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from numba.core import compiler, types
from numba.core.codegen import JITCodeLibrary


class _StepLibrary(JITCodeLibrary):
    """Code that is only ever linked into a kernel."""

    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _KernelLibrary(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        # Hidden from other kernels, a step needs no machine code of its own once it has been inlined.
        for function in self._final_module.functions:
            if function.linkage.name == "linkonce_odr":
                function.linkage = "internal"
        super()._optimize_final_module()


class StepCompiler(compiler.Compiler):
    """The pipeline for a function that only kernels call."""

    def compile_extra(self, function: Any) -> Any:
        self.state.library = _StepLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


class KernelCompiler(compiler.Compiler):
    """The pipeline for an entry point."""

    def compile_extra(self, function: Any) -> Any:
        self.state.library = _KernelLibrary(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        with _operators_typed_once():
            return super().compile_extra(function)


@contextlib.contextmanager
def _operators_typed_once() -> Iterator[None]:
    """Remember each operator's result type. Numba searches its templates again at every use, in every pass.

    Numba's compiler lock is held meanwhile, so no other code is compiled this way.
    """
    search = types.Function.get_call_type

    @functools.cache
    def remembered(function: Any, identity: int, context: Any, arguments: tuple[Any, ...]) -> Any:
        return search(function, context, arguments, {})

    def get_call_type(function: Any, context: Any, arguments: Any, keywords: Any) -> Any:
        if keywords:
            return search(function, context, arguments, keywords)
        return remembered(function, id(function), context, tuple(arguments))

    types.Function.get_call_type = get_call_type
    try:
        yield
    finally:
        types.Function.get_call_type = search
