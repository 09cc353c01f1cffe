"""The supported interface as plain data: exported names with their signatures, and the command's flags."""

import argparse
import importlib
import inspect

MODULES = ["", ".checkpoint", ".cli", ".jax", ".kronecker", ".pruning", ".reference", ".torch"]
COMMANDS = ["prune", "check", "validate"]
OPERATORS = ["__init__", "__matmul__", "__rmatmul__"]


def parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def members(cls):
    """What nmsparse itself defines on a class: the parameters of each method, and None for a property."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("nmsparse")]
    names = {name for base in own for name in vars(base) if name in OPERATORS or not name.startswith("_")}
    return {
        name: parameters(getattr(cls, name)) if callable(getattr(cls, name)) else None
        for name in sorted(names)
    }


def exported():
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"nmsparse{suffix}")
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                found[path] = None
                found |= {f"{path}.{member}": each for member, each in members(value).items()}
            else:
                found[path] = parameters(value)
    return found


def flags():
    found = {}
    for command in COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"nmsparse.cli.{command}").add_arguments(parser)
        for action in parser._actions:
            for name in action.option_strings or [action.dest]:
                found[f"{command} {name}"] = {
                    "action": type(action).__name__,
                    "default": action.default,
                    "required": action.required,
                    "choices": list(action.choices or []),
                }
    return found
