"""Names that a package imports only when they are asked for."""

import importlib
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any


def on_request(
    package: str, homes: Mapping[str, Collection[str]], submodules: Collection[str] = ()
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A ``__getattr__`` and a ``__dir__`` for ``package``. ``homes`` maps each module to its names."""
    home_of = {name: home for home, names in homes.items() for name in names}
    namespace = vars(sys.modules[package])

    def find(name: str) -> Any:
        if name in submodules:
            return importlib.import_module(f".{name}", package)
        if name not in home_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = getattr(importlib.import_module(home_of[name], package), name)
        return namespace[name]

    return find, lambda: sorted({*namespace, *home_of})
