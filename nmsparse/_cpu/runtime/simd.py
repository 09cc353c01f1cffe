"""Short vectors and raw pointers for Numba, as LLVM vector types that compile for any processor.

A vector takes the arithmetic, bitwise and comparison operators; a scalar operand is converted to the
vector's element type. Integer arithmetic wraps. Loads and stores need no alignment.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_constant
from numba.extending import (
    NativeValue,
    intrinsic,
    lower_builtin,
    models,
    register_model,
    type_callable,
    unbox,
)

from .numba_internals import compiler

I32 = ir.IntType(32)
I64 = ir.IntType(64)


class Vector(types.Type):
    """The Numba type of ``lanes`` values of ``dtype`` in registers."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager[vector.dtype].get_value_type(), vector.lanes))


class StaticType(types.Dummy):
    """The Numba type of a :class:`Static`."""

    def __init__(self, value: int) -> None:
        self.literal_value = value
        super().__init__(f"Static({value})")


register_model(StaticType)(models.OpaqueModel)
unbox(StaticType)(lambda typ, obj, c: NativeValue(c.context.get_dummy_value()))
lower_constant(StaticType)(lambda context, builder, typ, value: context.get_dummy_value())


@functools.cache
class Static:
    """An integer argument that is part of a kernel's signature, like a C++ template parameter."""

    def __init__(self, value: int) -> None:
        self._numba_type_ = StaticType(value)


def primitive(define: Callable[..., tuple[Any, Callable[..., Any]]]) -> Any:
    """Make a Numba intrinsic from ``define(*argument_types) -> (result_type, emit)``.

    ``emit(context, builder, *argument_values)`` writes the LLVM instructions.
    """

    def typer(typing_context: Any, *arguments: Any) -> Any:
        result, emit = define(*arguments)

        def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
            value = emit(context, builder, *values)
            return context.get_dummy_value() if result == types.none else value

        return result(*arguments), generate

    typer.__name__, typer.__doc__ = define.__name__, define.__doc__
    signature = inspect.signature(define)
    first = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    typer.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])  # type: ignore[attr-defined]
    return intrinsic(prefer_literal=True)(typer)


# Building blocks for the primitives.


def shuffle(builder: Any, first: Any, second: Any, order: Sequence[int]) -> Any:
    """Emit a choice of lanes from two LLVM vectors laid end to end."""
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(order)), list(order)))


def emit_load(builder: Any, address: Any, lanes: int) -> Any:
    """Emit an unaligned load of ``lanes`` values."""
    vector = ir.VectorType(address.type.pointee, lanes)
    return builder.load(builder.bitcast(address, vector.as_pointer()), align=1)


def emit_store(builder: Any, address: Any, value: Any) -> Any:
    """Emit an unaligned store."""
    return builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def emit_prefetch(builder: Any, address: Any, locality: int = 2) -> None:
    """Emit a prefetch into the second-level cache, or with a ``locality`` of 3 into the first."""
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), I32(0), I32(locality), I32(1)])


def emit_call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Emit a call of the LLVM intrinsic ``name``, in its variant for the first value's vector type."""
    vector = values[0].type
    element = {"float": "f32", "double": "f64"}.get(str(vector.element), str(vector.element))
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(
        builder.module, signature, f"llvm.{name}.v{vector.count}{element}"
    )
    return builder.call(function, values)


def emit_halves_added(builder: Any, value: Any, lanes: int) -> Any:
    """Emit the sum of a float vector's halves, again and again until ``lanes`` are left."""
    while (half := value.type.count // 2) >= lanes:
        value = builder.fadd(*(shuffle(builder, value, value, range(at, at + half)) for at in (0, half)))
    return value


def as_vector(context: Any, builder: Any, value: Any, source: Any, target: Vector) -> Any:
    """Emit ``value``, of the Numba type ``source``, in every lane; a vector stays as it is."""
    if isinstance(source, Vector):
        return value
    empty = ir.Constant(context.get_value_type(target), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, source, target.dtype), I32(0))
    return shuffle(builder, first, empty, [0] * target.lanes)


def _common(*operands: Any) -> Vector | None:
    vectors = {operand for operand in operands if isinstance(operand, Vector)}
    return vectors.pop() if len(vectors) == 1 else None


def _by_kind(dtype: Any, floating: Any, signed: Any, unsigned: Any) -> Any:
    if isinstance(dtype, types.Float):
        return floating
    return signed if getattr(dtype, "signed", False) else unsigned


def _compare(builder: Any, dtype: Any, symbol: str, left: Any, right: Any) -> Any:
    return _by_kind(dtype, builder.fcmp_ordered, builder.icmp_signed, builder.icmp_unsigned)(
        symbol, left, right
    )


# Operators.


def _define_operator(functions: Sequence[Any], emit: Callable[..., Any], compares: bool = False) -> None:
    def typer(left: Any, right: Any) -> Any:
        vector = _common(left, right)
        return Vector(types.boolean, vector.lanes) if vector and compares else vector

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        vector = _common(*signature.args)
        assert vector is not None
        operands = (
            as_vector(context, builder, *pair, vector) for pair in zip(values, signature.args, strict=True)
        )
        return emit(builder, vector.dtype, *operands)

    for function in functions:
        type_callable(function)(lambda context: typer)
        for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(function, *operands)(generate)


def _emit_instruction(names: Sequence[str], builder: Any, dtype: Any, left: Any, right: Any) -> Any:
    return getattr(builder, _by_kind(dtype, *names))(left, right)


def _emit_comparison(symbol: str, builder: Any, dtype: Any, left: Any, right: Any) -> Any:
    return _compare(builder, dtype, symbol, left, right)


for _name, _instructions in {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "truediv": ("fdiv", "", ""),
    "and": ("", "and_", "and_"),
    "or": ("", "or_", "or_"),
    "xor": ("", "xor", "xor"),
    "lshift": ("", "shl", "shl"),
    "rshift": ("", "ashr", "lshr"),
}.items():
    _functions = (getattr(operator, f"__{_name}__"), getattr(operator, f"__i{_name}__"))
    _define_operator(_functions, functools.partial(_emit_instruction, _instructions))

for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define_operator([getattr(operator, _name)], functools.partial(_emit_comparison, _symbol), compares=True)


@type_callable(operator.add)
def _type_pointer_offset(context: Any) -> Any:
    def typer(address: Any, offset: Any) -> Any:
        return address if isinstance(address, types.CPointer) and isinstance(offset, types.Integer) else None

    return typer


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _pointer_offset(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


# Memory.


@primitive
def size(static: Any) -> Any:
    """The value of a :class:`Static`."""
    return types.int64, lambda context, builder, _: I64(static.literal_value)


@primitive
def itemsize(address: Any) -> Any:
    """The bytes of one value at ``address``."""
    return types.int64, lambda context, builder, _: I64(address.dtype.bitwidth // 8)


@primitive
def pointer(source: Any, dtype: Any) -> Any:
    """An integer address, an array's data or another pointer, as a pointer to ``dtype``."""
    result = types.CPointer(dtype.dtype)

    def emit(context: Any, builder: Any, value: Any, _: Any) -> Any:
        if isinstance(source, types.Array):
            value = context.make_array(source)(context, builder, value).data
        cast = builder.inttoptr if isinstance(source, types.Integer) else builder.bitcast
        return cast(value, context.get_value_type(result))

    return result, emit


@primitive
def local(dtype: Any, rows: Any, columns: Any) -> Any:
    """Room on the stack for rows × columns values, both known at compile time."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        with builder.goto_entry_block():
            slot = builder.alloca(
                context.get_data_type(dtype.dtype), rows.literal_value * columns.literal_value
            )
        slot.align = 32
        return slot

    return types.CPointer(dtype.dtype), emit


@primitive
def load(address: Any, lanes: Any) -> Any:
    """The ``lanes`` values at ``address``."""
    count = lanes.literal_value
    return Vector(address.dtype, count), lambda context, builder, at, _: emit_load(builder, at, count)


@primitive
def store(address: Any, vector: Any) -> Any:
    """Write a vector at ``address``."""
    assert address.dtype == vector.dtype
    return types.none, lambda context, builder, at, value: emit_store(builder, at, value)


@primitive
def copy_bytes(target: Any, source: Any, count: Any) -> Any:
    """C's ``memcpy``."""
    return types.none, lambda context, builder, to, at, length: cgutils.raw_memcpy(builder, to, at, length, 1)


@primitive
def clear(address: Any, count: Any) -> Any:
    """Set ``count`` values to zero."""

    def emit(context: Any, builder: Any, at: Any, length: Any) -> None:
        cgutils.memset(builder, at, builder.mul(length, I64(address.dtype.bitwidth // 8)), 0)

    return types.none, emit


def _prefetch(locality: int) -> Any:
    return types.none, lambda context, builder, at: emit_prefetch(builder, at, locality)


@primitive
def prefetch(address: Any) -> Any:
    """Start moving the line at ``address``, which need not be valid, into the second-level cache."""
    return _prefetch(2)


@primitive
def prefetch_near(address: Any) -> Any:
    """The same, into the first-level cache."""
    return _prefetch(3)


@primitive
def unroll(count: Any, step: Any, operands: Any) -> Any:
    """Call ``step(k, *operands)`` for each k below a constant ``count``, however long that makes the code."""
    emit_step = compiler.step_emitter(step, (types.int64, *operands))

    def emit(context: Any, builder: Any, _count: Any, _step: Any, values: Any) -> None:
        for k in range(count.literal_value):
            emit_step(context, builder, [I64(k), *cgutils.unpack_tuple(builder, values)])

    return types.none, emit


# Making and converting vectors.


@primitive
def splat(value: Any, dtype: Any, lanes: Any) -> Any:
    """A vector with ``value`` in every lane."""
    result = Vector(dtype.dtype, lanes.literal_value)
    return result, lambda context, builder, scalar, *_: as_vector(context, builder, scalar, value, result)


@primitive
def iota(dtype: Any, lanes: Any) -> Any:
    """The vector 0, 1, 2, ..."""
    result = Vector(dtype.dtype, lanes.literal_value)
    return result, lambda context, builder, *_: context.get_value_type(result)(list(range(result.lanes)))


@primitive
def convert(vector: Any, dtype: Any) -> Any:
    """The same numbers in another type; floats become integers by truncation."""
    source, target = vector.dtype, dtype.dtype
    result = Vector(target, vector.lanes)
    widens = getattr(source, "bitwidth", 1) < target.bitwidth
    if isinstance(target, types.Float):
        name = _by_kind(source, "fpext" if widens else "fptrunc", "sitofp", "uitofp")
    else:
        name = _by_kind(source, "fptosi", "sext" if widens else "trunc", "zext" if widens else "trunc")
    return result, lambda context, builder, value, _: getattr(builder, name)(
        value, context.get_value_type(result)
    )


@primitive
def view(vector: Any, dtype: Any) -> Any:
    """The same bits as another type."""
    result = Vector(dtype.dtype, vector.lanes * vector.dtype.bitwidth // dtype.dtype.bitwidth)
    return result, lambda context, builder, value, _: builder.bitcast(value, context.get_value_type(result))


@primitive
def lane_of(vector: Any, index: Any) -> Any:
    """One lane's value."""
    return vector.dtype, lambda context, builder, value, at: builder.extract_element(value, at)


# Lane by lane.


@primitive
def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """``chosen`` in the lanes where ``condition`` holds; one of the two choices may be a scalar."""
    result = _common(chosen, otherwise)
    assert result is not None

    def emit(context: Any, builder: Any, test: Any, first: Any, second: Any) -> Any:
        first = as_vector(context, builder, first, chosen, result)
        return builder.select(test, first, as_vector(context, builder, second, otherwise, result))

    return result, emit


def _extreme(symbol: str, vector: Any, other: Any) -> Any:
    def emit(context: Any, builder: Any, left: Any, right: Any) -> Any:
        right = as_vector(context, builder, right, other, vector)
        return builder.select(_compare(builder, vector.dtype, symbol, left, right), left, right)

    return vector, emit


@primitive
def minimum(vector: Any, other: Any) -> Any:
    """The smaller value in each lane; ``other`` where ``vector`` is NaN."""
    return _extreme("<", vector, other)


@primitive
def maximum(vector: Any, other: Any) -> Any:
    """The larger value in each lane; ``other`` where ``vector`` is NaN."""
    return _extreme(">", vector, other)


@primitive
def multiply_add(left: Any, right: Any, addend: Any) -> Any:
    """left·right + addend, fused where the processor can."""

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        operands = [
            as_vector(context, builder, v, t, left)
            for v, t in zip(values, (left, right, addend), strict=True)
        ]
        return emit_call(builder, "fmuladd", operands[0].type, *operands)

    return left, emit


# Across lanes.


def _reduction(vector: Any, signed: str, unsigned: str) -> Any:
    name = "vector.reduce." + _by_kind(vector.dtype, None, signed, unsigned)
    return vector.dtype, lambda context, builder, value: emit_call(builder, name, value.type.element, value)


@primitive
def smallest(vector: Any) -> Any:
    """The smallest lane of an integer vector."""
    return _reduction(vector, "smin", "umin")


@primitive
def largest(vector: Any) -> Any:
    """The largest lane of an integer vector."""
    return _reduction(vector, "smax", "umax")


@primitive
def lane_sum(vector: Any) -> Any:
    """The sum of a float vector's lanes, added half to half."""

    def emit(context: Any, builder: Any, value: Any) -> Any:
        return builder.extract_element(emit_halves_added(builder, value, 1), I32(0))

    return vector.dtype, emit


@primitive
def bits(condition: Any) -> Any:
    """A comparison's lanes as the bits of an integer, lane 0 lowest."""

    def emit(context: Any, builder: Any, value: Any) -> Any:
        return builder.zext(builder.bitcast(value, ir.IntType(condition.lanes)), I64)

    return types.int64, emit


@primitive
def lanes_of_bits(number: Any) -> Any:
    """The inverse of :func:`bits`, with 64 lanes."""
    result = Vector(types.boolean, 64)
    return result, lambda context, builder, value: builder.bitcast(value, context.get_value_type(result))


@primitive
def lowest_bit(number: Any) -> Any:
    """The position of the lowest set bit."""
    return types.int64, lambda context, builder, value: builder.cttz(value, ir.IntType(1)(0))


@primitive
def count_bits(number: Any) -> Any:
    """The number of set bits."""
    return types.int64, lambda context, builder, value: builder.ctpop(value)
