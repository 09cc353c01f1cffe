"""Saying which extra to install when an optional dependency is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wrap the imports that `purpose` takes from the packages of `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = (
            f"{purpose} needs {error.name}; install nmsparse with its `{extra}` extra: nmsparse[{extra}]"
        )
        raise ModuleNotFoundError(message, name=error.name) from error
