"""What ``compiler`` exports, by Numba's extension API alone."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numba
from llvmlite import ir

KERNEL = STEP = NOINLINE = {"nogil": True, "error_model": "numpy"}
CALLS_FROM_C = False
before_compiling: ContextVar[Callable[[], None]] = ContextVar("never called")

_routines: list[Any] = []  # Their code lives as long as they do.


def compile_routine(function: Callable[..., None], arguments: Any, cached: Callable[[Any], Any]) -> int:
    _routines.append(numba.cfunc(numba.void(*arguments), error_model="numpy")(function))
    return _routines[-1].address


def emit_routine_call(context: Any, builder: Any, address: Any, arguments: Any, values: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    builder.call(builder.inttoptr(address, signature.as_pointer()), values)


def step_emitter(step: Any, arguments: Any) -> Callable[[Any, Any, Any], Any]:
    def emit(context: Any, builder: Any, values: Any) -> None:
        signature = context.typing_context.resolve_function_type(step, arguments, {})
        context.get_function(step, signature)(builder, values)

    return emit
