"""Products with a chain of Kronecker-sparse factors, and their gradients: which kernel runs, and on what."""

from collections.abc import Iterator, Sequence

from .. import partial_sums, runtime
from ..plans import even_slices, layout
from ..runtime import Array
from . import ks_factor, ks_grad, ks_monarch, ks_small

WORKSPACE_BYTES = 128 << 20  # for intermediates; a longer batch goes through in slices
SLICE_MULTIPLE = 64  # rows; keeps every slice of a batch-last array aligned


def ks_matmul(x: Array, factors: Sequence[Array], y: Array, batch_last: bool) -> None:
    """Overwrite y with the product of x and the factors, of which the last is applied first."""
    if batch_last:
        x, y = x.T, y.T
    if len(factors) == 1:
        ks_factor.multiply(x, factors[0], y)
    elif not (len(factors) == 2 and ks_monarch.try_multiply(x, factors[0], factors[1], y)):
        for rows in _slices(x, 2 * _widest_intermediate(factors)):
            z = x[rows]
            for w in reversed(factors[1:]):
                z = _multiplied(z, w)
            ks_factor.multiply(z, factors[0], y[rows])


def ks_matmul_grad(
    x: Array,
    factors: Sequence[Array],
    dy: Array,
    dx: Array | None,
    dws: Sequence[Array | None],
    batch_last: bool,
) -> None:
    """Overwrite dx and each of dws, unless None, with the gradients of ``ks_matmul``."""
    if batch_last:
        x, dy, dx = x.T, dy.T, None if dx is None else dx.T
    if all(dw is None for dw in dws):
        if dx is not None:
            ks_matmul(dy, [_transposed(w) for w in reversed(factors)], dx, batch_last=False)
        return
    slices = _slices(x, len(factors) * _widest_intermediate(factors))
    carries: list[Array | None] = [None] * len(factors)
    for rows in slices:
        for i, partials in _backward(x[rows], factors, dy[rows], None if dx is None else dx[rows], dws):
            carries[i] = partial_sums.add_up(partials, dws[i], carries[i], last=rows is slices[-1])


def _backward(
    x: Array, factors: Sequence[Array], dy: Array, dx: Array | None, dws: Sequence[Array | None]
) -> Iterator[tuple[int, Array]]:
    """Recompute each factor's input, pass dy back as far as it is needed, and yield partial sums of dw."""
    wanted = [i for i, dw in enumerate(dws) if dw is not None]
    last = len(factors) - 1
    inputs = {last: x}
    for i in range(last, wanted[0], -1):
        inputs[i - 1] = _multiplied(inputs[i], factors[i])

    stop = wanted[-1] if dx is None else last
    for i, w in enumerate(factors[: stop + 1]):
        dz = dx if i == stop else _empty_like(dy, _features_out(_transposed(w)))
        if i in wanted:
            yield i, (ks_small if ks_small.suits(w) else ks_grad).gradients(inputs.pop(i), w, dy, dz)
        else:
            ks_factor.multiply(dy, _transposed(w), dz)
        dy = dz


def _multiplied(x: Array, w: Array) -> Array:
    y = _empty_like(x, _features_out(w))
    ks_factor.multiply(x, w, y)
    return y


def _empty_like(x: Array, features: int) -> Array:
    """Allocate an intermediate in the layout of x."""
    if layout(x).batch_inner:
        return runtime.empty((features, x.shape[0]), x.dtype).T
    return runtime.empty((x.shape[0], features), x.dtype)


def _slices(x: Array, elements_per_row: int) -> list[slice]:
    """Cut the batch into slices whose intermediates fit in the workspace."""
    most = WORKSPACE_BYTES // (elements_per_row * x.itemsize) if elements_per_row else len(x) + SLICE_MULTIPLE
    return even_slices(len(x), most, SLICE_MULTIPLE)


def _widest_intermediate(factors: Sequence[Array]) -> int:
    return max(map(_features_out, factors[1:]), default=0)


def _features_out(w: Array) -> int:
    a, b, _, d = w.shape
    return a * b * d


def _transposed(w: Array) -> Array:
    return w.transpose(0, 2, 1, 3)
