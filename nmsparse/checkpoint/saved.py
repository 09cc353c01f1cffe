"""Arrays that a job keeps in its work folder, so as not to compute them again after a kill."""

import zipfile

import numpy as np

from .._calibration.store import Arrays, Store
from .read.files import atomic_file, write_json
from .write.destination import Destination


class SavedArrays(Store):
    def __init__(self, target: Destination) -> None:
        self._target = target

    def load(self, key: str) -> Arrays | None:
        """Nothing if the file is missing, or fails its own checksums."""
        try:
            with self._target.staged(0, f"{key}.npz").open("rb") as file, np.load(file) as arrays:
                return dict(arrays)
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
            return None

    def save(self, key: str, arrays: Arrays) -> None:
        with atomic_file(self._target.staged(0, f"{key}.npz")) as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
        write_json(self._target.receipt(0, f"{key}.npz"), {})  # the destination now holds work
