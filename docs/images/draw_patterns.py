"""Draw patterns.png, the picture in kronecker.md: ``python docs/images/draw_patterns.py``."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import nmsparse as nm


def blocks_by_colour(pattern: tuple[int, int, int, int]) -> np.ndarray:
    a, _, _, d = pattern
    return nm.reference.ks_dense(np.broadcast_to(np.arange(1, a * d + 1).reshape(a, 1, 1, d), pattern))


left, right = nm.monarch_patterns(16, 16)
panels = {
    "pattern (2, 3, 2, 3)": blocks_by_colour((2, 3, 2, 3)),
    f"Monarch: left {left}": blocks_by_colour(left),
    f"× right {right}": blocks_by_colour(right),
    "= every entry is nonzero": 8 * np.sign(blocks_by_colour(left) @ blocks_by_colour(right)),
}
figure, axes = plt.subplots(1, 4, figsize=(10, 2.9), layout="constrained")
for axis, (title, matrix) in zip(axes, panels.items(), strict=True):
    cells = np.ma.masked_equal(matrix[::-1], 0)
    axis.pcolormesh(cells, cmap="tab10", vmin=0.5, vmax=10.5, edgecolors="#dddddd", linewidth=0.3)
    axis.set(aspect="equal", xticks=[], yticks=[])
    axis.set_title(title, fontsize=11)
figure.savefig(Path(__file__).with_name("patterns.png"), dpi=90)
