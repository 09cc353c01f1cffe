"""A clear error for a release of another library that lacks one of the private names that we use."""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class PrivateAPI(NamedTuple):
    """A library, and the versions of it that have passed the tests."""

    library: str
    passed: str

    def advice(self, cause: object) -> str:
        return (
            f"this release of {self.library} lacks something that nmsparse uses ({cause}); "
            f"install one that has passed its tests: {self.library} {self.passed}"
        )

    @contextmanager
    def guard(self) -> Iterator[None]:
        """For a block, or a function, that imports the library's internals or reads private attributes."""
        try:
            yield
        except ImportError as error:
            if isinstance(error, ModuleNotFoundError) and "." not in (error.name or ""):
                raise  # A whole library is missing.
            raise ImportError(self.advice(error), name=error.name) from error
        except AttributeError as error:
            if not (error.name or "").startswith("_"):
                raise
            raise RuntimeError(self.advice(error)) from error

    def find(self, dotted: str) -> Any:
        """A function or a class. If it is missing, the error waits for a call, so that all else works."""
        try:
            return pkgutil.resolve_name(dotted)
        except (ImportError, AttributeError):
            message = self.advice(dotted)

        class Missing:
            def __new__(cls, *args: Any, **kwargs: Any) -> Any:
                raise RuntimeError(message)

        return Missing
