"""``ks_matmul`` and ``transposable_mask`` for traced JAX code. The kernels work on XLA's own buffers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from . import _arrays, kronecker, masks
from ._arrays import Array
from ._checks import check_divisible
from ._extras import needs_extra
from .kronecker.patterns import Pattern, matrix_shape
from .kronecker.product import result_shape

with needs_extra("jax", "nmsparse.jax"):
    import jax
    import jax.numpy as jnp
    from jax.experimental.buffer_callback import buffer_callback
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir

__all__ = ["ks_matmul", "transposable_mask"]


def ks_matmul(x: Array, w: Array, *, batch_last: bool = False) -> Array:
    """:func:`nmsparse.ks_matmul` under ``jit``, ``vmap``, ``grad`` and ``jvp``, nested in any order.

    Examples
    --------
    >>> jax.grad(lambda w: ks_matmul(jnp.arange(2.0), w).sum())(jnp.ones((1, 1, 2, 1))).ravel()
    Array([0., 1.], dtype=float32)
    """
    x, w = jnp.asarray(x), jnp.asarray(w)
    shape = result_shape(x, {"w": w}, batch_last)
    if jax.sharding.get_abstract_mesh().manual_axes:
        # In shard_map, make each vary over the other's axes too; JAX then sums its gradient across them.
        x, w = x * jnp.ones_like(w, shape=()), w * jnp.ones_like(x, shape=())
    flat = (len(x), math.prod(x.shape[1:])) if batch_last else (math.prod(x.shape[:-1]), x.shape[-1])
    return _product_p.bind(x.reshape(flat), w, batch_last=bool(batch_last)).reshape(shape)


def transposable_mask(
    w: Array, n: int, m: int, *, solver: str = "exact", pad: bool = False, check_finite: bool = True
) -> Array:
    """:func:`nmsparse.transposable_mask` under ``jit`` and ``vmap``; under ``grad`` it is a constant.

    All arguments but ``w`` are static. A traced call cannot raise, so it counts NaN and infinity as zero.
    """
    w = jnp.asarray(w)
    if not isinstance(w, jax.core.Tracer):
        return masks.transposable_mask(w, n, m, solver=solver, pad=pad, check_finite=check_finite)

    # An empty stand-in gets the arguments checked now, while an error can still reach the caller.
    masks.transposable_mask(np.empty((0, 0) if w.ndim >= 2 else w.shape, w.dtype), n, m, solver=solver)
    check_divisible(w.shape, [-2, -1], m, pad)

    def solve(out: Array, w: Array) -> None:
        out[...] = masks.transposable_mask(w, n, m, solver=solver, pad=pad, check_finite=False)

    return _call(solve, w.shape, bool, jax.lax.stop_gradient(w), vmap_method="expand_dims")


def _call(
    kernel: Callable[..., Any], shape: tuple[int, ...], dtype: Any, *inputs: Array, **options: Any
) -> Array:
    """Have XLA run ``kernel(out, *inputs)`` on NumPy or CuPy views of its buffers."""
    if any(array.size == 0 for array in inputs):
        return jnp.zeros(shape, dtype)

    def callback(context: Any, *buffers: Any) -> None:
        device = _arrays.device_of("a JAX buffer", buffers[0])
        if device == _arrays.HOST:
            kernel(*map(np.asarray, buffers))
            return
        cupy = _arrays.import_cupy("a JAX array")
        with _arrays.OnStream(cupy, device, context.stream):
            kernel(*map(cupy.from_dlpack, buffers))

    return buffer_callback(callback, jax.ShapeDtypeStruct(shape, dtype), **options)(*inputs)


@functools.partial(jax.jit, static_argnames="batch_last")
def _product(x: Array, w: Array, *, batch_last: bool) -> Array:
    def multiply(out: Array, x: Array, w: Array) -> None:
        kronecker.ks_matmul(x, w, batch_last=batch_last, out=out)

    return _call(multiply, _product_shape(x, w, batch_last), x.dtype, x, w)


@functools.partial(jax.jit, static_argnames=("pattern", "batch_last"))
def _weight_gradient(x: Array, dy: Array, *, pattern: Pattern, batch_last: bool) -> Array:
    def differentiate(out: Array, x: Array, dy: Array) -> None:
        # dw does not depend on w's values, so `out` stands in for it.
        _, out[...] = kronecker.ks_matmul_grad(x, out, dy, batch_last=batch_last, need_dx=False)

    return _call(differentiate, pattern, x.dtype, x, dy)


def _product_shape(x: Any, w: Any, batch_last: bool) -> tuple[int, int]:
    rows, _ = matrix_shape([w.shape])
    return (rows, x.shape[1]) if batch_last else (x.shape[0], rows)


def _product_type(x: Any, w: Any, *, batch_last: bool) -> Any:
    return _type_like(x, _product_shape(x, w, batch_last))


def _weight_gradient_type(x: Any, dy: Any, *, pattern: Pattern, batch_last: bool) -> Any:
    return _type_like(x, pattern)


def _type_like(x: Any, shape: tuple[int, ...]) -> Any:
    """Not split among devices, but varying over the same axes of a shard_map as x."""
    return x.update(
        shape=shape, weak_type=False, sharding=x.sharding.update(spec=jax.sharding.PartitionSpec())
    )


def _fold(array: Array, mapped: int | None, size: int, axis: int) -> Array:
    """Make the mapped axis, of this size, the major part of ``axis``."""
    if mapped is None:
        array, mapped = jnp.broadcast_to(array, (size, *array.shape)), 0
    return jax.lax.collapse(jnp.moveaxis(array, mapped, axis), axis, axis + 2)


def _mapped_size(arrays: tuple[Array, ...], axes: tuple[int | None, ...]) -> int:
    return next(array.shape[axis] for array, axis in zip(arrays, axes, strict=True) if axis is not None)


def _map_product(
    arrays: tuple[Array, ...], axes: tuple[int | None, ...], *, batch_last: bool
) -> tuple[Array, int]:
    """Many inputs are one longer batch, and many weights are one pattern with a larger a."""
    (x, w), (x_axis, w_axis), size = arrays, axes, _mapped_size(arrays, axes)
    each = _product_shape(_one_of(x, x_axis), _one_of(w, w_axis), batch_last)
    if w_axis is None:
        axis = 1 if batch_last else 0
    else:
        axis, w = 0 if batch_last else 1, _fold(w, w_axis, size, 0)
    y = _product_p.bind(_fold(x, x_axis, size, axis), w, batch_last=batch_last)
    return y.reshape(*each[:axis], size, *each[axis:]), axis


def _one_of(array: Array, mapped: int | None) -> Any:
    return jax.ShapeDtypeStruct(
        [size for axis, size in enumerate(array.shape) if axis != mapped], array.dtype
    )


def _map_weight_gradient(
    arrays: tuple[Array, ...], axes: tuple[int | None, ...], *, pattern: Pattern, batch_last: bool
) -> tuple[Array, int]:
    size, features = _mapped_size(arrays, axes), 0 if batch_last else 1
    x, dy = (_fold(array, axis, size, features) for array, axis in zip(arrays, axes, strict=True))
    dw = _weight_gradient_p.bind(x, dy, pattern=(size * pattern[0], *pattern[1:]), batch_last=batch_last)
    return dw.reshape(size, *pattern), 0


def _bilinear(name: str, run: Callable[..., Array], result_type: Any, map_rule: Any, *transposes: Any) -> Any:
    primitive = Primitive(name)
    primitive.def_impl(run)
    primitive.def_abstract_eval(result_type)
    mlir.register_lowering(primitive, mlir.lower_fun(run, multiple_results=False))
    batching.primitive_batchers[primitive] = map_rule
    ad.defbilinear(primitive, *transposes)
    return primitive


# y, dx and dw are the three derivatives of one trilinear form, so each one's transposes are the other two.
_product_p: Primitive = _bilinear(
    "nmsparse_ks_matmul",
    _product,
    _product_type,
    _map_product,
    lambda dy, x, w, **layout: _product_p.bind(dy, w.swapaxes(1, 2), **layout),
    lambda dy, x, w, **layout: _weight_gradient_p.bind(x, dy, pattern=w.aval.shape, **layout),
)
_weight_gradient_p: Primitive = _bilinear(
    "nmsparse_ks_weight_gradient",
    _weight_gradient,
    _weight_gradient_type,
    _map_weight_gradient,
    lambda w, x, dy, pattern, **layout: _product_p.bind(dy, w.swapaxes(1, 2), **layout),
    lambda w, x, dy, pattern, **layout: _product_p.bind(x, w, **layout),
)
