"""Draw the training loss of each arm in a results file, and how far it is above the first arm's.

python -m docs.examples.plot_curves RESULTS.json IMAGE.png
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

POINTS = 100


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args(argv)

    curves = {
        arm: np.array(run["curve"]) for arm, run in json.loads(args.results.read_text())["best"].items()
    }
    first, baseline = next(iter(curves.items()))
    window = max(1, len(baseline) // POINTS)
    steps = np.arange(window, len(baseline) + 1, window)

    def smoothed(curve: np.ndarray) -> np.ndarray:
        return curve[: steps[-1]].reshape(-1, window).mean(axis=1)

    figure = Figure(figsize=(9, 3), dpi=80, layout="constrained")
    left, right = figure.subplots(1, 2)
    for arm, curve in curves.items():
        left.plot(steps, smoothed(curve), label=arm, linewidth=1)
        right.plot(steps, smoothed(curve - baseline), linewidth=1)
    left.set(xlabel="step", ylabel="training loss (nats)")
    right.set(xlabel="step", ylabel=f"above {first}, on the same batches")
    left.legend(frameon=False)
    figure.savefig(args.image)


if __name__ == "__main__":
    main()
