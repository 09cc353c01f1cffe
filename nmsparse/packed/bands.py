"""Reading a matrix from any device in bands of rows, so that NumPy's temporaries stay small."""

from collections.abc import Iterator

import numpy as np

from .._core.arrays import Array

_ENTRIES_PER_BAND = 1 << 18


def band_height(columns: int) -> int:
    """The rows in a band of a matrix with so many columns."""
    return max(1, _ENTRIES_PER_BAND // max(1, columns))


def host_bands(array: Array, height: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each band's first row, and its entries in host memory. SciPy's compressed rows are expanded."""
    for top in range(0, array.shape[0], height):
        band = array[top : top + height]
        if hasattr(band, "toarray"):
            band = band.toarray()
        yield top, band if isinstance(band, np.ndarray) else band.get()
