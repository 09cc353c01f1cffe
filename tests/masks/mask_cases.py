"""Weights, layouts and assertions that the mask tests share."""

import ml_dtypes
import numpy as np

from nmsparse import reference

KINDS = (
    "gaussian",
    "sparse",
    "very sparse",
    "four-bit",
    "equal",
    "zeros",
    "counting",
    "rank one",
    "heavy",
    "outlier",
)
FLOATS = (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)
DTYPES = (*FLOATS, np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64, np.bool_)


def weights(kind, shape, seed=0):
    generator = np.random.default_rng(seed)
    w, chance = generator.standard_normal(shape), generator.random(shape)
    return {
        "gaussian": w,
        "sparse": w * (chance > 0.7),
        "very sparse": w * (chance > 0.98),
        "four-bit": np.clip(np.round(2.5 * w), -8, 7),
        "equal": np.full(shape, -0.3),
        "zeros": np.zeros(shape),
        "counting": np.arange(1, w.size + 1).reshape(shape),
        "rank one": w[..., :1] * w[..., :1, :],
        "heavy": w * np.exp(12 * chance),
        "outlier": np.where(chance == chance.max(), 10 ** generator.uniform(3, 9), w),
    }[kind].astype(np.float32)


def views(w):
    """Arrays with the shape of the 3-D ``w`` and awkward layouts."""
    read_only = w.copy()
    read_only.flags.writeable = False
    return [
        read_only,
        w.swapaxes(1, 2).copy().swapaxes(1, 2),
        np.asfortranarray(w),
        np.repeat(w, 2, axis=2)[..., ::2],
        w[::-1, ::-1, ::-1],
        np.append(w.ravel()[:1], w)[1:].reshape(w.shape),
        np.pad(w, [(0, 0), (0, 0), (0, 1)])[..., :-1],
        np.broadcast_to(w[:1, :1], w.shape),
    ]


def blocks(array, m):
    return array.reshape(*array.shape[:-2], array.shape[-2] // m, m, array.shape[-1] // m, m)


def block_sums(w, mask, m):
    return blocks(np.abs(w.astype(np.float64)) * mask, m).sum(axis=(-3, -1))


def assert_exactly_n(mask, n, m):
    assert (blocks(mask, m).sum(axis=-1) == n).all()
    assert (blocks(mask, m).sum(axis=-3) == n).all()


def assert_optimal(w, mask, n, m):
    assert_exactly_n(mask, n, m)
    np.testing.assert_allclose(
        block_sums(w, mask, m), block_sums(w, reference.optimal_mask(w, n, m), m), rtol=1e-6
    )
