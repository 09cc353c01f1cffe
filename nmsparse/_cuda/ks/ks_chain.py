"""Products with a chain of Kronecker-sparse factors, and their gradients: which kernel runs, and on what."""

from collections.abc import Iterator, Sequence

from ..._core.arrays import Layout, Routine
from ..runtime import driver, partial_sums
from ..runtime.driver import Array
from ..runtime.launches import even_slices, layout, on_arrays, run
from . import ks_factor, ks_grad, ks_monarch, ks_small

WORKSPACE_BYTES = 128 << 20  # for intermediates; a longer batch goes through in slices
SLICE_MULTIPLE = 64  # rows; keeps every slice of a batch-last array aligned


def plan_ks_matmul(x: Layout, factors: Sequence[Layout], y: Layout) -> Routine:
    """Plan to overwrite y with the product of x and the factors, of which the last is applied first."""
    if len(factors) == 1:
        return ks_factor.plan(x, factors[0], y)
    fused = len(factors) == 2 and ks_monarch.plan(x, factors[0], factors[1], y)
    return fused or _plan_in_slices(x, factors, y)


def plan_ks_matmul_grad(
    x: Layout, dy: Layout, factors: Sequence[Layout], dx: Layout | None, dws: Sequence[Layout | None]
) -> Routine:
    """Plan to overwrite dx and each of dws, unless None, with the gradients of the product."""
    count = len(factors)

    def differentiate(x: Array, dy: Array, *others: Array) -> None:
        _differentiate(x, others[:count], dy, others[count], others[count + 1 :])

    return on_arrays(differentiate, x, dy, *factors, dx, *dws)


def _differentiate(
    x: Array, factors: Sequence[Array], dy: Array, dx: Array | None, dws: Sequence[Array | None]
) -> None:
    if all(dw is None for dw in dws):
        if dx is not None:
            backward = map(_transposed, reversed(factors))
            run(lambda dy, *others: plan_ks_matmul(dy, others[:-1], others[-1]), dy, *backward, dx)
        return
    slices = _slices(x, len(factors) * _widest_intermediate(factors))
    carries: list[Array | None] = [None] * len(factors)
    for rows in slices:
        for i, partials in _backward(x[rows], factors, dy[rows], None if dx is None else dx[rows], dws):
            carries[i] = partial_sums.add_up(partials, dws[i], carries[i], last=rows is slices[-1])


def _plan_in_slices(x: Layout, factors: Sequence[Layout], y: Layout) -> Routine:
    slices, routines = _slices(x, 2 * _widest_intermediate(factors)), {}
    for length in {rows.stop - rows.start for rows in slices}:
        x_part, y_part = (whole._replace(shape=(length, whole.shape[1])) for whole in (x, y))
        routines[length] = _plan_in_turn(x_part, factors, y_part)

    def routine(x_at: int, *others: int) -> None:
        for rows in slices:
            x_from, y_from = x_at + rows.start * x.strides[0], others[-1] + rows.start * y.strides[0]
            routines[rows.stop - rows.start](x_from, others[:-1], y_from)

    return routine


def _plan_in_turn(x: Layout, factors: Sequence[Layout], y: Layout) -> Routine:
    """The routine takes the factors' addresses as one sequence."""
    stages = [x, *(_layout_like(x, _features_out(w)) for w in reversed(factors[1:])), y]
    steps = list(map(ks_factor.plan, stages, reversed(factors), stages[1:]))

    def routine(at: int, weights: Sequence[int], y_at: int) -> None:
        rooms: list[Array] = []
        for step, w, z in zip(steps, weights[:0:-1], stages[1:], strict=False):
            rooms.append(driver.empty(z.size, z.dtype))
            source, at = at, driver.address(rooms[-1])
            step(source, w, at)
            del rooms[:-1]
        steps[-1](at, weights[0], y_at)

    return routine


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


def _layout_like(x: Layout, features: int) -> Layout:
    """The layout of an intermediate, which follows that of x."""
    if x.batch_inner:
        return Layout.contiguous((features, x.shape[0]), x.dtype).T
    return Layout.contiguous((x.shape[0], features), x.dtype)


def _empty_like(x: Array, features: int) -> Array:
    if layout(x).batch_inner:
        return driver.empty((features, x.shape[0]), x.dtype).T
    return driver.empty((x.shape[0], features), x.dtype)


def _slices(x: Array, elements_per_row: int) -> list[slice]:
    """Cut the batch into slices whose intermediates fit in the workspace."""
    batch = x.shape[0]
    most = WORKSPACE_BYTES // (elements_per_row * x.itemsize) if elements_per_row else batch + SLICE_MULTIPLE
    return even_slices(batch, most, SLICE_MULTIPLE)


def _widest_intermediate(factors: Sequence[Array]) -> int:
    return max(map(_features_out, factors[1:]), default=0)


def _features_out(w: Array) -> int:
    a, b, _, d = w.shape
    return a * b * d


def _transposed(w: Array) -> Array:
    return w.transpose(0, 2, 1, 3)
