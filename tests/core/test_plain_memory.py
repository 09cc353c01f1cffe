"""An array whose values are not in plain memory is refused by every function, and is never read."""

import gc
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor
from torch.testing._internal.two_tensor import TwoTensor

import nmsparse as nm
from nmsparse._core import arrays
from tests.core.test_arrays import Bare

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Several of these kinds are prototypes.

W, FACTOR = np.ones((8, 8), "f4"), np.ones((1, 8, 8, 1), "f4")
USES = [
    lambda t: nm.transposable_mask(t, 2, 4),
    lambda t: nm.tsenor(t, 2, 4),
    lambda t: nm.tsenor_plan(t, 2, 4),
    lambda t: nm.nm_mask(t, 2, 4),
    lambda t: nm.is_transposable(t, 2, 4),
    lambda t: nm.apply_mask(t, W > 0),
    lambda t: nm.apply_mask(W, t),
    lambda t: nm.ks_matmul(t, FACTOR),
    lambda t: nm.ks_matmul(W, t),
    lambda t: nm.ks_matmul(W, FACTOR, out=t),
    lambda t: nm.ks_matmul_grad(W, FACTOR, t),
    lambda t: nm.KSChain([t]),
    lambda t: nm.factorize(t, [FACTOR.shape]),
    lambda t: nm.prune_layer(t, 2, 4),
    lambda t: nm.prune_layer(W, 2, 4, gram=t),
    lambda t: nm.pack(t, 4, 4),
    lambda t: nm.nm_matmul(t, nm.pack(W, 4, 4)),
]


def assert_refused(tensor, message="not in plain memory"):
    for use in USES:
        with pytest.raises(TypeError, match=message):
            use(tensor)
    return tensor


def resized(nbytes):
    tensor = torch.ones(9, 8)[1:]
    tensor.untyped_storage().resize_(nbytes)
    return tensor


KINDS = {
    "wrapper subclass": lambda t: TwoTensor(t, t),
    "masked": lambda t: torch.masked.masked_tensor(t, t > 0),
    "fake": lambda t: FakeTensorMode().from_tensor(t),
    "functional": torch._to_functional_tensor,
    "coo": lambda t: t.to_sparse(),
    "csr": lambda t: t.to_sparse_csr(),
    "mkldnn": lambda t: t.to_mkldnn(),
    "nested": lambda t: torch.nested.nested_tensor(list(t)),
    "jagged": lambda t: torch.nested.nested_tensor(list(t), layout=torch.jagged),
    "meta": lambda t: t.to("meta"),
    "implicit zeros": lambda t: torch._efficientzerotensor(t.shape),
    "uninitialised": lambda t: torch.nn.UninitializedParameter(requires_grad=False),
    "freed": lambda t: resized(0),
    "shrunk": lambda t: resized(9 * 8 * 4 - 1),
}


@pytest.mark.parametrize("kind", KINDS)
def test_tensors_of_other_kinds(kind):
    assert_refused(KINDS[kind](torch.ones(8, 8)))


def test_a_meta_tensor_is_a_value_error_too():
    with pytest.raises(ValueError, match="on the device meta"):
        nm.transposable_mask(torch.ones(8, 8, device="meta"), 2, 4)


def test_a_quantised_tensor():
    assert_refused(torch.quantize_per_tensor(torch.ones(8, 8), 0.1, 0, torch.qint8), "dtype torch.qint8")


def test_a_distributed_tensor():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert_refused(
            distribute_tensor(torch.ones(8, 8), DeviceMesh("cpu", [0]), [Shard(0)]), "is a DTensor"
        )
    finally:
        torch.distributed.destroy_process_group()


def test_tensors_inside_transforms():
    torch.vmap(assert_refused)(torch.ones(2, 8, 8))
    torch.func.functionalize(assert_refused)(torch.ones(8, 8))
    torch.func.grad(lambda t: assert_refused(t.detach()).sum())(torch.ones(8, 8))


def test_a_product_of_plain_tensors_inside_a_transform():
    x, factor = torch.tensor(W).bfloat16(), torch.tensor(FACTOR).bfloat16()
    gradient = torch.func.grad(lambda scale: scale * nm.ks_matmul(x, factor).sum())(torch.ones(()))
    assert gradient == 8**3
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert nm.ks_matmul(x, factor).shape == (8, 8)


def test_a_producer_that_exports_a_null_pointer():
    assert_refused(Bare(TwoTensor(torch.ones(8, 8), torch.ones(8, 8))), "cannot be read over DLPack")


def test_a_deleted_jax_array():
    array = jax.numpy.asarray(W, copy=True)
    array.delete()
    assert_refused(array, "was deleted or donated")


def test_a_jax_array_on_several_devices():
    code = """
import jax, numpy as np, nmsparse as nm
for spec in jax.P("x"), jax.P():
    w = jax.device_put(np.ones((8, 8)), jax.NamedSharding(jax.make_mesh((2,), ("x",)), spec))
    try:
        nm.transposable_mask(w, 2, 4)
    except TypeError as error:
        print(error)
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.count("w cannot be read over DLPack") == 2


def test_a_subclass_on_plain_memory_is_read():
    class Tagged(torch.Tensor):
        pass

    with arrays.borrow(w=torch.arange(4.0).as_subclass(Tagged)) as call:
        assert call.arrays[0].tolist() == [0, 1, 2, 3]


def test_a_view_keeps_its_storage_alive_and_resizable():
    tensor = torch.ones(8, 8)
    alive = torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
    with arrays.borrow(w=tensor) as call:
        view = call.arrays[0][1:]
    assert tensor.untyped_storage().resizable()
    del tensor, call
    gc.collect()
    assert not alive.expired()
    del view
    assert alive.expired()
