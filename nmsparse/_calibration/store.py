"""Where long work leaves what a killed job would otherwise do again."""

import numpy as np

Arrays = dict[str, np.ndarray]


class Store:
    """Keeps nothing. A job on files has one that does."""

    def load(self, key: str) -> Arrays | None:
        return None

    def save(self, key: str, arrays: Arrays) -> None:
        pass
