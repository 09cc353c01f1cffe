"""Packed N:M matrices, a band of rows at a time."""

from collections.abc import Iterator

import numpy as np

from ..._backends import Packed

_GROUPS_PER_BAND = 8


def _bands(packed: Packed) -> Iterator[slice]:
    height = _GROUPS_PER_BAND * packed.m
    return (slice(top, top + height) for top in range(0, len(packed.values), height))


def _places(packed: Packed, band: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    mask = np.unpackbits(packed.bitmap[band], axis=1, count=packed.columns, bitorder="little").astype(int)
    row, column = np.nonzero(mask)
    before, group = np.cumsum(mask, axis=1) - mask, column // packed.m
    rank = before[row, column] - before[row, group * packed.m]
    return row, column, group * packed.n + np.minimum(rank, packed.n - 1)


def _expand(packed: Packed, band: slice) -> np.ndarray:
    row, column, slot = _places(packed, band)
    w = np.zeros((len(packed.values[band]), packed.columns), packed.values.dtype)
    w[row, column] = packed.values[band][row, slot]
    return w


def _compress(packed: Packed, band: slice, w: np.ndarray) -> None:
    row, column, slot = _places(packed, band)
    packed.values[band] = 0
    packed.values[band][row, slot] = w[row, column]


def _real(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.itemsize == 2 else array


def nm_pack(w: np.ndarray, mask: np.ndarray | None, packed: Packed) -> bool:
    for band in _bands(packed):
        kept = w[band] != 0 if mask is None else mask[band]
        if ((w[band] != 0) & ~kept).any():
            return False
        packed.bitmap[band] = np.packbits(kept, axis=1, bitorder="little")
        _compress(packed, band, w[band])
    return True


def nm_unpack(packed: Packed, w: np.ndarray) -> None:
    for band in _bands(packed):
        w[band] = _expand(packed, band)


def nm_check(packed: Packed) -> bool:
    for band in _bands(packed):
        mask = np.unpackbits(packed.bitmap[band], axis=1, bitorder="little")
        if mask[:, packed.columns :].any():
            return False
        for lines in (mask, mask.T) if packed.transposable else (mask,):
            if np.add.reduceat(lines, np.arange(0, lines.shape[1], packed.m), axis=1).max() > packed.n:
                return False
    return True


def nm_matmul(x: np.ndarray, packed: Packed, y: np.ndarray, transposed: bool) -> None:
    x = _real(x)
    if transposed:
        y[...] = sum(x[:, band] @ _real(_expand(packed, band)) for band in _bands(packed))
        return
    for band in _bands(packed):
        y[:, band] = x @ _real(_expand(packed, band)).T


def nm_weight_grad(x: np.ndarray, dy: np.ndarray, packed: Packed) -> None:
    x = _real(x)
    for band in _bands(packed):
        _compress(packed, band, _real(dy[:, band]).T @ x)
