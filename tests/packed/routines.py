"""A back end's planned products on arrays, with none of the public functions' checks."""

from nmsparse._core.arrays import Layout, take_apart


def _taken_apart(*arrays):
    fields, addresses, _ = zip(*map(take_apart, arrays), strict=True)
    return [Layout(*each) for each in fields], addresses


def nm_matmul(backend, x, packed, y, transposed):
    (of_x, values, bitmap, of_y), addresses = _taken_apart(x, packed.values, packed.bitmap, y)
    backend.plan_nm_matmul(of_x, packed._replace(values=values, bitmap=bitmap), of_y, transposed)(*addresses)


def nm_weight_grad(backend, x, dy, packed):
    (of_x, of_dy, bitmap, values), addresses = _taken_apart(x, dy, packed.bitmap, packed.values)
    backend.plan_nm_weight_grad(of_x, of_dy, packed._replace(values=values, bitmap=bitmap))(*addresses)
