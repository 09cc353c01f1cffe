"""Products from a packed matrix's raw arrays, for :class:`NMMatrix` and the adapters.

Nothing here scans the bitmap: a damaged one gives wrong numbers, but keeps the kernels in bounds.
With ``transposed``, the matrix is Wᵀ in place of the stored W.
"""

import numpy as np

from .. import _arrays, _backends
from .._arrays import Array
from .._products import check_like_result, product_shape
from .layout import PackedLayout


def multiply(
    x: Array,
    values: Array,
    bitmap: Array,
    layout: PackedLayout,
    transposed: bool = False,
    batch_last: bool = False,
    out: Array = None,
) -> Array:
    """As :func:`nm_matmul`."""
    with _arrays.borrow(x=x, values=values, bitmap=bitmap, out=out) as call:
        x, values, bitmap, target = call.arrays
        packed = layout.operand(values, bitmap)
        shape = result_shape(x, values, layout, transposed, batch_last)
        if out is None:
            target = call.empty(shape, x.dtype)
        else:
            check_like_result("out", target, shape, x.dtype)
            _arrays.check_writable(target, {"x": x, "values": values, "bitmap": bitmap})
        if not x.size:
            target[...] = 0
        elif target.size:
            y = _vectors(target, batch_last)
            _backends.select(call.on_gpu).nm_matmul(_vectors(x, batch_last), packed, y, bool(transposed))
            if out is not None and not call.xp.may_share_memory(y, target):
                target[...] = y.reshape(shape)  # Its leading axes have no single stride.
        return call.give(target) if out is None else out


def differentiate(
    x: Array,
    values: Array,
    bitmap: Array,
    layout: PackedLayout,
    dy: Array,
    transposed: bool = False,
    batch_last: bool = False,
    need_dx: bool = True,
    need_dw: bool = True,
) -> tuple[Array, Array]:
    """As :func:`nm_matmul_grad`."""
    with _arrays.borrow(x=x, values=values, bitmap=bitmap, dy=dy) as call:
        x, values, bitmap, dy = call.arrays
        packed = layout.operand(values, bitmap)
        check_like_result("dy", dy, result_shape(x, values, layout, transposed, batch_last), x.dtype)
        has_terms = x.size and dy.size
        allocate = call.empty if has_terms else call.xp.zeros
        dx = allocate(x.shape, x.dtype) if need_dx else None
        dw = allocate(values.shape, values.dtype) if need_dw else None
        if has_terms:
            backend, dy = _backends.select(call.on_gpu), _vectors(dy, batch_last)
            if need_dx:
                backend.nm_matmul(dy, packed, _vectors(dx, batch_last), not transposed)
            if need_dw:
                x = _vectors(x, batch_last)
                along_columns, along_rows = (dy, x) if transposed else (x, dy)
                backend.nm_weight_grad(along_columns, along_rows, packed._replace(values=dw))
        return call.give(dx), call.give(dw)


def expand(values: Array, bitmap: Array, layout: PackedLayout, transposed: bool = False) -> Array:
    """As :meth:`NMMatrix.to_dense`."""
    with _arrays.borrow(values=values, bitmap=bitmap) as call:
        packed = layout.operand(*call.arrays)
        w = call.empty(layout.shape, packed.values.dtype)
        if w.size:
            _backends.select(call.on_gpu).nm_unpack(packed, w)
        return call.give(w.T if transposed else w)


def result_shape(
    x: Array, values: Array, layout: PackedLayout, transposed: bool, batch_last: bool
) -> tuple[int, ...]:
    """Check ``x``, which needs only a dtype and a shape, and give the shape of the product."""
    _arrays.check_dtype("x", x, _arrays.FLOATS)
    if x.dtype != values.dtype and not (x.dtype == np.float32 and values.dtype.itemsize == 2):
        choices = f"{values.dtype} or float32" if values.dtype.itemsize == 2 else values.dtype
        raise TypeError(f"x has dtype {x.dtype} but the matrix has {values.dtype}; convert x to {choices}")
    rows, columns = layout.shape
    if transposed:
        return product_shape(x, (columns, rows), batch_last, "the transposed matrix")
    return product_shape(x, (rows, columns), batch_last, layout)


def _vectors(array: Array, batch_last: bool) -> Array:
    """One vector in each row."""
    if array.ndim == 2:
        return array.T if batch_last else array
    return array.reshape(len(array), -1).T if batch_last else array.reshape(-1, array.shape[-1])
