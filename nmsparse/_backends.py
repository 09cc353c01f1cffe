"""Choice of back end. Each is imported on first use, so that ``import nmsparse`` stays light."""

import importlib
from types import ModuleType


def select(on_gpu: bool) -> ModuleType:
    """Return the kernels for device memory or for host memory; both have the same functions."""
    return importlib.import_module("nmsparse._cuda" if on_gpu else "nmsparse._cpu")
