"""Numba's compiler without the work that it would repeat, or that kernels have no use for.

Numba optimises every function together with all that it calls, and makes machine code of it, so a step four
calls deep is compiled five times. Here a step stays LLVM IR, and is optimised once, with its kernel.
"""

import contextlib
import functools
import gc
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from llvmlite import binding
from numba.core import compiler, typed_passes, types, untyped_passes
from numba.core.codegen import JITCodeLibrary

# Kernels define no inner functions and count no references, so nothing has to trace their variables' lives.
_NEEDLESS_PASSES = (
    untyped_passes.WithLifting,
    untyped_passes.InlineClosureLikes,
    typed_passes.InlineOverloads,
    typed_passes.IRLegalization,
    typed_passes.AnnotateTypes,
)


class _Library(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        """Only shrink the code, which each caller copies."""
        module.data_layout = self._codegen._data_layout
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, self._codegen._pass_builder())


class _StepLibrary(_Library):
    """Code that is only ever linked into a kernel."""

    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _ApartLibrary(_StepLibrary):
    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if not function.is_declaration and not function.linkage:
                function.attributes.add("noinline")
        super().add_ir_module(module)


class _KernelLibrary(_Library):
    def _optimize_final_module(self) -> None:
        # Hidden from other kernels, a step needs no machine code of its own once it has been inlined.
        for function in self._final_module.functions:
            if function.linkage.name == "linkonce_odr":
                function.linkage = "internal"
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _Compiler(compiler.Compiler):
    def define_pipelines(self) -> list[Any]:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [entry for entry in pipeline.passes if entry[0] not in _NEEDLESS_PASSES]
        pipeline.finalize()
        return [pipeline]


class StepCompiler(_Compiler):
    """The pipeline for a function that only kernels call."""

    library = _StepLibrary

    def compile_extra(self, function: Any) -> Any:
        self.state.library = self.library(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


class ApartCompiler(StepCompiler):
    """The same for one that is never inlined."""

    library = _ApartLibrary


class KernelCompiler(_Compiler):
    """The pipeline for an entry point."""

    def compile_extra(self, function: Any) -> Any:
        self.state.library = _KernelLibrary(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        with _operators_typed_once(), _garbage_left():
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


@contextlib.contextmanager
def _garbage_left() -> Iterator[None]:
    """Pause the collector, which would search the compiler's many small objects again and again."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
