"""Wrapping a function of transformers or PEFT where they offer no hook."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def patch(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on, a call of ``owner.name`` is ``wrapper(original, ...)``. A second patch changes nothing."""
    is_class_method = inspect.ismethod(found := getattr(owner, name))
    original = found.__func__ if is_class_method else found
    if not hasattr(original, "knows_nmsparse"):
        patched: Any = functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
        patched.knows_nmsparse = True
        setattr(owner, name, classmethod(patched) if is_class_method else patched)
