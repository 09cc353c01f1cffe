import subprocess
import sys
from functools import partial
from itertools import product

import ml_dtypes
import numpy as np
import pytest
import torch

import nmsparse as nm
from nmsparse.reference import pruning as twins
from tests.tiny_models import kept_per_group, weights

CALIBRATED = ["wanda", "sparsegpt", "alps"]
METHODS = ["magnitude", *CALIBRATED]
UPDATING = ["sparsegpt", "alps"]


def layer(outputs=32, inputs=48, dtype=np.float32):
    """Weights, and the Gram matrix of correlated inputs of very different sizes."""
    mixing = np.eye(inputs) + 0.2 * weights(inputs, inputs, dtype=np.float64)
    x = weights(4 * inputs, inputs, dtype=np.float64) @ mixing * np.exp(weights(inputs))
    return weights(outputs, inputs, dtype=dtype), x.T @ x


def error(w, pruned, gram):
    w, pruned = w.astype(np.float64), pruned.astype(np.float64)
    return np.trace((w - pruned) @ gram @ (w - pruned).T) / np.trace(w @ gram @ w.T)


def twin(method, w, gram, m, mask_of):
    if method == "magnitude":
        return twins.prune_magnitude(w, mask_of)
    if method == "sparsegpt":
        return twins.prune_sparsegpt(w, gram, m, mask_of)
    return {"wanda": twins.prune_wanda, "alps": twins.prune_alps}[method](w, gram, mask_of)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("n", "m", "inputs"), [(4, 8, 24), (2, 6, 12)])
def test_matches_the_twin(device, method, n, m, inputs):
    w, gram = layer(m, inputs, np.float64)
    pruned = device.get(nm.prune_layer(device.put(w), n, m, method=method, gram=device.put(gram)))
    expected = twin(method, w, gram, m, partial(nm.reference.optimal_mask, n=n, m=m))
    np.testing.assert_allclose(pruned, expected, atol=1e-7)


@pytest.mark.parametrize("method", METHODS)
def test_ordinary_masks_match_the_twin_over_several_batches(method):
    w, gram = layer(7, 264, np.float64)
    pruned = nm.prune_layer(w, 3, 12, method=method, gram=gram, transposable=False)
    expected = twin(method, w, gram, 12, partial(nm.reference.nm_mask, n=3, m=12))
    np.testing.assert_allclose(pruned, expected, atol=1e-7)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("solver", ["exact", "tsenor", "greedy"])
def test_keeps_exactly_n_both_ways_with_positive_zeros(method, solver):
    w, gram = layer()
    pruned = nm.prune_layer(w, 8, 16, method=method, gram=gram, solver=solver)
    assert kept_per_group(pruned, 16) == ({8}, {8})
    assert not np.signbit(pruned[pruned == 0]).any()


def test_the_solver_is_the_one_asked_for():
    w, gram = layer()
    exact, greedy = (nm.prune_layer(w, 8, 16, gram=gram, solver=solver) for solver in ("exact", "greedy"))
    assert ((exact == 0) != (greedy == 0)).any()


def test_each_method_improves_on_the_one_before():
    w, gram = layer(64, 128)
    errors = [error(w, nm.prune_layer(w, 8, 16, method=method, gram=gram), gram) for method in METHODS]
    assert (np.diff(errors) < 0).all()


def test_sparsegpt_refits_on_its_support():
    w, gram = layer()
    published = twins.prune_sparsegpt(w, gram, 16, partial(nm.transposable_mask, n=8, m=16), refit_steps=0)
    assert error(w, nm.prune_layer(w, 8, 16, gram=gram), gram) < 0.9 * error(w, published, gram)


def test_the_default_method_follows_the_gram():
    w, gram = layer()
    np.testing.assert_array_equal(
        nm.prune_layer(w, 2, 4), nm.prune_layer(w, 2, 4, method="magnitude", gram=gram)
    )
    np.testing.assert_array_equal(
        nm.prune_layer(w, 2, 4, gram=gram), nm.prune_layer(w, 2, 4, method="sparsegpt", gram=gram)
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types_are_computed_in_float32(method, dtype):
    w, gram = layer(dtype=dtype)
    pruned = nm.prune_layer(w, 4, 8, method=method, gram=gram)
    assert pruned.dtype == dtype
    wide = nm.prune_layer(w.astype(np.float32), 4, 8, method=method, gram=gram)
    assert error(w, pruned, gram) == pytest.approx(error(w, wide, gram), rel=0.01)


@pytest.mark.parametrize("method", CALIBRATED)
@pytest.mark.parametrize(("w_scale", "gram_scale"), [(1e-30, 1e-60), (1e30, 1e60)])
def test_scale_does_not_matter(method, w_scale, gram_scale):
    w, gram = layer()
    plain = nm.prune_layer(w, 4, 8, method=method, gram=gram)
    scaled = nm.prune_layer(w * np.float32(w_scale), 4, 8, method=method, gram=gram * gram_scale)
    np.testing.assert_allclose(scaled / np.float32(w_scale), plain, atol=1e-3)


@pytest.mark.parametrize("method", UPDATING)
def test_float16_near_its_limit_stays_finite(method):
    w = (60_000 + 100 * weights(16, 16)).astype(np.float16)
    pruned = nm.prune_layer(w, 2, 4, method=method, gram=np.ones((16, 16)))
    assert pruned.max() == np.finfo(np.float16).max


@pytest.mark.parametrize("method", CALIBRATED)
@pytest.mark.parametrize("kind", ["rank one", "dead inputs", "all dead"])
def test_singular_grams_give_finite_weights(method, kind):
    w, gram = layer()
    alive = np.arange(48) % 3 > 0
    gram = {
        "rank one": np.outer(gram[0], gram[0]),
        "dead inputs": gram * np.outer(alive, alive),
        "all dead": 0 * gram,
    }[kind]
    pruned = nm.prune_layer(w, 8, 16, method=method, gram=gram)
    assert np.isfinite(pruned).all()
    assert kept_per_group(pruned, 16) == ({8}, {8})


@pytest.mark.parametrize("method", CALIBRATED)
def test_zero_weights_stay_zero_and_keeping_all_changes_nothing(method):
    w, gram = layer()
    assert not nm.prune_layer(0 * w, 2, 4, method=method, gram=gram).any()
    np.testing.assert_allclose(nm.prune_layer(w, 4, 4, method=method, gram=gram), w, atol=1e-4)


@pytest.mark.parametrize("method", UPDATING)
def test_a_failed_cholesky_retries_and_says_so(method):
    w = weights(16, 16)
    with pytest.warns(RuntimeWarning, match="Cholesky.* damped by 10%"):
        pruned = nm.prune_layer(w, 2, 4, method=method, gram=np.ones((16, 16)) - 0.05 * np.eye(16))
    assert np.isfinite(pruned).all()


def test_a_hopeless_gram_is_refused():
    with pytest.raises(ValueError, match="far from positive semidefinite"):
        nm.prune_layer(weights(16, 16), 2, 4, gram=np.ones((16, 16)) - 0.999 * np.eye(16))


@pytest.mark.parametrize(("method", "culprit"), [("magnitude", "w"), *product(CALIBRATED, ["w", "gram"])])
def test_a_nan_is_named_as_the_cause(method, culprit):
    arrays = dict(zip(("w", "gram"), layer(), strict=True))
    arrays[culprit][3, 5] = np.nan
    with pytest.raises(ValueError, match=rf"{culprit}\[3, 5\] is nan"):
        nm.prune_layer(n=2, m=4, method=method, **arrays)


@pytest.mark.parametrize("method", METHODS)
def test_an_uneven_shape_needs_pad(method):
    w, gram = layer(40, 44)
    with pytest.raises(ValueError, match=r"\(40, 44\).*pad=True"):
        nm.prune_layer(w, 8, 16, method=method, gram=gram)
    pruned = nm.prune_layer(w, 8, 16, method=method, gram=gram, pad=True)
    assert pruned.shape == w.shape
    assert nm.is_transposable(pruned, 8, 16)
    assert error(w, pruned, gram) < 0.15


@pytest.mark.parametrize("method", METHODS)
def test_views_are_read_and_never_written(method):
    w, gram = layer()
    view = np.asfortranarray(w)
    view.flags.writeable = gram.flags.writeable = False
    prune = partial(nm.prune_layer, n=4, m=8, method=method, gram=gram)
    np.testing.assert_array_equal(prune(view), prune(w))
    assert prune(w[:0]).shape == (0, 48)


def test_a_bfloat16_parameter_comes_back_as_a_tensor():
    w, gram = layer(dtype=ml_dtypes.bfloat16)
    parameter = torch.nn.Parameter(torch.from_numpy(w.astype(np.float32)).bfloat16())
    pruned = nm.prune_layer(parameter, 4, 8, gram=torch.from_numpy(gram))
    assert pruned.dtype == torch.bfloat16
    np.testing.assert_array_equal(pruned.float(), nm.prune_layer(w, 4, 8, gram=gram).astype(np.float32))


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"method": "alps", "gram": None}, ValueError, "'alps' needs gram"),
        ({"method": "obs"}, ValueError, "method must be one of"),
        ({"solver": "best", "transposable": False}, ValueError, "solver must be one of"),
        ({"gram": np.eye(32)}, ValueError, r"needs \(in, in\)"),
        ({"gram": weights(48, 48)}, ValueError, "not symmetric"),
        ({"w": weights(2, 32, 48)}, ValueError, r"shape \(out, in\)"),
        ({"w": np.ones((32, 48), int)}, TypeError, "w has dtype int64"),
    ],
)
def test_bad_arguments(changes, kind, message):
    w, gram = layer()
    with pytest.raises(kind, match=message):
        nm.prune_layer(**{"w": w, "n": 2, "m": 4, "gram": gram} | changes)


def test_needs_no_pytorch():
    code = (
        "import sys, numpy as np, nmsparse as nm; nm.prune_layer(np.ones((4, 4)), 2, 4, gram=np.eye(4));"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize("method", ["sparsegpt", "alps"])
def test_the_refit_in_strips_is_the_whole_one_and_the_arguments_are_not_written(method, monkeypatch):
    w, x = np.random.default_rng(0).standard_normal((2, 32, 32))
    gram, before = x.T @ x, w.copy()
    whole = nm.prune_layer(w, 4, 8, gram=gram, method=method)
    monkeypatch.setattr("nmsparse.pruning.problem._REFIT_VALUES", 5 * 32)
    np.testing.assert_allclose(nm.prune_layer(w, 4, 8, gram=gram, method=method), whole, atol=1e-6)
    np.testing.assert_array_equal((w, gram), (before, x.T @ x))
