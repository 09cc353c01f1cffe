"""All use of Numba's private names. They passed with Numba 0.62 and 0.68, and they only save time.

``cache`` and ``compiler`` each raise where a name is missing. Kernels are then compiled in every process, or
by the ``public`` route. Numba's own cache is no substitute: it misses a change in an imported step.
"""

from typing import Any

try:
    from .cache import cache_on_disk
except (ImportError, AttributeError):

    def cache_on_disk(dispatcher: Any) -> Any:
        return dispatcher


try:
    from . import compiler
except (ImportError, AttributeError):
    from . import public as compiler  # type: ignore[no-redef]

__all__ = ["cache_on_disk", "compiler"]
