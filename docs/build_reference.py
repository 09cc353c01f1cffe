"""Build the API reference from the docstrings, with pdoc: `python docs/build_reference.py [FOLDER]`."""

import importlib
import sys
from pathlib import Path

import pdoc
import pdoc.render

MODULES = [f"nmsparse{name}" for name in ("", ".checkpoint", ".torch", ".transformers", ".jax", ".reference")]


def build(folder: Path) -> None:
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:  # pdoc does not find a name that is imported on first use
            getattr(module, name)
    pdoc.render.configure(docformat="numpy", show_source=False)
    pdoc.pdoc(*MODULES, output_directory=folder)


if __name__ == "__main__":
    target = Path(sys.argv[1] if sys.argv[1:] else "build/reference")
    build(target)
    print(target / "index.html")
