"""The time of one call of ``MonarchLinear`` and of the ``nn.Linear`` that it replaces, on the CPU.

python -m docs.examples.time_layer
"""

import functools
import statistics
import timeit

import torch
from torch import nn

from nmsparse.torch import MonarchLinear


def main(width: int = 2048, batches: tuple[int, ...] = (1, 10, 1000), repeats: int = 50) -> None:
    for batch in batches:
        x = torch.randn(batch, width)
        for layer in nn.Linear(width, width), MonarchLinear(width, width):
            with torch.no_grad():
                seconds = statistics.median(
                    timeit.repeat(functools.partial(layer, x), number=1, repeat=repeats)
                )
            print(f"batch {batch}, {type(layer).__name__}: {seconds * 1e6:.0f} µs")


if __name__ == "__main__":
    main()
