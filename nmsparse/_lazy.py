"""Names that a package imports only when they are asked for."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any


def on_request(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A ``__getattr__`` for ``package``. ``homes`` maps each name to "module" or to "module:attribute"."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return pkgutil.resolve_name(homes[name] if ":" in homes[name] else f"{homes[name]}:")

    return find
