"""Numba's compiler without the work that it would repeat, or that kernels have no use for.

Numba optimises every function together with all that it calls, and makes machine code of it, so a step four
calls deep is compiled five times. Here a step stays LLVM IR, and is optimised once, with its kernel.
"""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numba
from llvmlite import binding
from numba.core import compiler, typed_passes, types, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.funcdesc import FunctionDescriptor
from numba.core.registry import cpu_target

# Each of these raises now if it is missing, and not in the middle of a compilation.
for _owner, _names in (
    (numba.njit(lambda: None), "overloads"),
    (cpu_target.options, "_nrt no_rewrites no_cfunc_wrapper no_cpython_wrapper"),
    (cpu_target.target_context, "call_internal_no_propagate add_linking_libs"),
    (cpu_target.target_context.call_conv, "get_function_type call_function"),
    (cpu_target.target_context.codegen(), "_data_layout _pass_builder _module_pass_manager set_env"),
    (cpu_target.target_context.codegen().create_library(""), "_codegen _final_module _finalized"),
    (JITCodeLibrary, "_optimize_functions _optimize_final_module _finalize_final_module"),
    (JITCodeLibrary, "add_ir_module enable_object_caching get_pointer_to_function"),
    (compiler, "Compiler.compile_extra CompileResult.library CompileResult.fndesc CompileResult.signature"),
    (FunctionDescriptor, "llvm_func_name"),
    (types.Function, "get_call_type"),
):
    attrgetter(*_names.split())(_owner)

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


class _NoinlineLibrary(_StepLibrary):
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


class _StepCompiler(_Compiler):
    """The pipeline for a function that only kernels call."""

    library = _StepLibrary

    def compile_extra(self, function: Any) -> Any:
        self.state.library = self.library(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


class _NoinlineCompiler(_StepCompiler):
    """The same for one that is never inlined."""

    library = _NoinlineLibrary


class _KernelCompiler(_Compiler):
    """The pipeline for an entry point."""

    def compile_extra(self, function: Any) -> Any:
        before_compiling.get()()
        self.state.library = _KernelLibrary(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        with _operators_typed_once(), _garbage_left():
            return super().compile_extra(function)


# Kernels work on raw pointers: no reference counts, no bounds checks and no exceptions.
_RAW = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "no_rewrites": True, "_nrt": False}
KERNEL = _RAW | {"pipeline_class": _KernelCompiler}
STEP = _RAW | {"pipeline_class": _StepCompiler, "no_cpython_wrapper": True}
NOINLINE = STEP | {"pipeline_class": _NoinlineCompiler}
CALLS_FROM_C = True
"""Whether a :func:`step_emitter` also serves in a C function, as OpenMP needs."""
before_compiling: ContextVar[Callable[[], None]] = ContextVar("before compiling", default=lambda: None)
"""Called for each kernel that the cache lacks."""


def compile_routine(function: Callable[..., None], arguments: Any, cached: Callable[[Any], Any]) -> int:
    """The address of a function's code, for :func:`emit_routine_call`."""
    routine = cached(numba.njit(**KERNEL, no_cpython_wrapper=True)(function))
    routine.compile(arguments)
    compiled = routine.overloads[arguments]
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


def emit_routine_call(context: Any, builder: Any, address: Any, arguments: Any, values: Any) -> None:
    signature = context.call_conv.get_function_type(types.none, arguments)
    function = builder.inttoptr(address, signature.as_pointer())
    context.call_conv.call_function(builder, function, types.none, arguments, values)


def step_emitter(step: Any, arguments: Any) -> Callable[[Any, Any, Any], Any]:
    """Compile the function whose Numba type is ``step``. The result emits a call of it on some values."""
    step.dispatcher.compile(arguments)
    compiled = step.dispatcher.overloads[arguments]

    def emit(context: Any, builder: Any, values: Any) -> None:
        context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)
        context.add_linking_libs([compiled.library])

    return emit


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
