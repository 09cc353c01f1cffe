"""The direction of imports, as docs/architecture.md gives it."""

import ast
import importlib.util
import os
import re
import sys
from collections import defaultdict, namedtuple
from pathlib import Path

import pytest
import torch

PACKAGE = Path(__file__).parent.parent / "nmsparse"

# Each part may import those in later rows, and those in its own row that BESIDE allows.
ROWS = [
    "__main__",
    "cli",
    "checkpoint",
    "transformers",
    "_calibration",
    "_hf",
    "torch jax",
    "pruning _files",
    "masks kronecker packed",
    "_dispatch",
    "_cpu _cuda",
    "_core",
    "kernels_cu reference",
]
ROW_OF = {part: number for number, row in enumerate(ROWS) for part in row.split()}
BESIDE = {("kronecker", "masks")}
# The same for the folders of a part.
INNER_ROWS = {
    "checkpoint": "write read",
    "_calibration": "fit data trace",
    "_cpu": "masks packed ks runtime",
    "_cuda": "masks packed ks runtime",
}
ONE_JOB = [
    {"_cpu/masks", "_cuda/masks", "reference"},
    {"_cpu/packed", "_cuda/packed", "_cpu/ks", "_cuda/ks"},
    {"kronecker", "packed"},
    {"cli", "checkpoint"},
    {"torch/_ops", "reference"},
]
# The only parts that may import each library.
USERS = {
    "torch": {"_core", "torch", "_hf", "_calibration", "transformers"},
    "transformers": {"_hf", "transformers"},
    "peft": {"_hf", "transformers"},
    "jax": {"_core", "jax"},
    "numba": {"_cpu"},
    "safetensors": {"checkpoint", "_hf"},
    "nmsparse.reference": {"cli"},
    "nmsparse._cpu": {"_dispatch"},
    "nmsparse._cuda": {"_dispatch"},
}

# The only places that may use each library's private names. The arrays' ones have public fallbacks.
PRIVATE_USERS = {
    "torch": ("torch/_compat.py", "_core/arrays/pytorch.py"),
    "transformers": ("_hf/",),
    "peft": ("_hf/",),
}
# Our layers inherit these from nn.Module, and override the methods.
INHERITED = {"_parameters", "_buffers", "_load_from_state_dict", "_save_to_state_dict"}
MODULE_INTERNALS = {*dir(torch.nn.Module())}
HF_INTERNALS = re.compile(r"peft\.\w+\.|transformers\.(?!pytorch_utils\.Conv1D)\w+\.")

FILES = [
    Path(parent, name)
    for parent, _, names in os.walk(PACKAGE, followlinks=True)
    for name in names
    if name.endswith(".py")
]


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports_in(path):
    """Each dotted name that the file imports, and the name that it binds. Lazy re-exports are left out."""
    package = ".".join(path.parent.relative_to(PACKAGE.parent).parts)
    tree = ast.parse(path.read_text(encoding="utf-8"))
    if path.name == "__init__.py":
        tree.body = [
            n for n in tree.body if not (isinstance(n, ast.If) and ast.unparse(n.test) == "TYPE_CHECKING")
        ]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, alias.asname or alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((f"{module}.{alias.name}", alias.asname or alias.name) for alias in node.names)


def is_module(dotted):
    path = PACKAGE.parent.joinpath(*dotted.split("."))
    return path.is_dir() or path.with_suffix(".py").exists()


def is_private(name):
    """A named tuple's public methods have an underscore too."""
    return name.startswith("_") and not name.startswith("__") and not hasattr(namedtuple("Any", ""), name)


def test_every_part_has_a_row():
    assert {part_of(path) for path in FILES} - {"__init__"} == ROW_OF.keys()


@pytest.mark.parametrize("part", ROW_OF)
def test_imports_run_down(part):
    faults = []
    for path in (path for path in FILES if part_of(path) == part):
        for dotted, _ in imports_in(path):
            library, other, *_ = [*dotted.split("."), ""]
            other = other or "pruning"  # the highest part whose names the package itself exports
            if library == "nmsparse" and other in (part, "__version__"):
                continue
            if library == "nmsparse" and ROW_OF.get(other, 0) <= ROW_OF[part] and (part, other) not in BESIDE:
                faults.append((path.name, dotted))
            if part not in USERS.get(f"nmsparse.{other}" if library == "nmsparse" else library, {part}):
                faults.append((path.name, dotted))
    assert not faults


@pytest.mark.parametrize(("part", "order"), INNER_ROWS.items())
def test_imports_run_down_within_a_part(part, order):
    folders, faults = order.split(), []
    for path in (path for path in FILES if part_of(path) == part and path.parent.name in folders):
        above = tuple(f"nmsparse.{part}.{folder}." for folder in folders[: folders.index(path.parent.name)])
        faults += [(path.name, dotted) for dotted, _ in imports_in(path) if dotted.startswith(above)]
    assert not faults
    assert {path.parent.name for path in (PACKAGE / part).glob("*/*.py")} == set(folders)


def test_no_private_module_lies_loose_at_the_top_or_in_a_back_end():
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py", "jax.py"}
    assert {path.name for path in PACKAGE.glob("_c[pu]*/*.py")} == {"__init__.py"}


def test_modules_share_a_name_only_if_they_do_one_job():
    """In each back end and the references, for each kind of matrix, or as a command and as its function."""
    homes = defaultdict(set)
    for path in (path for path in FILES if path.stem != "__init__"):
        homes[path.stem.lstrip("_")].add(path.parent.relative_to(PACKAGE).as_posix())
    shared = {name: folders for name, folders in homes.items() if len(folders) > 1}
    assert not {name: folders for name, folders in shared.items() if not any(map(folders.issubset, ONE_JOB))}


def test_the_references_need_only_numpy_and_scipy():
    files = [path for path in FILES if part_of(path) == "reference"]
    libraries = {dotted.split(".")[0] for path in files for dotted, _ in imports_in(path)}
    assert libraries - sys.stdlib_module_names == {"nmsparse", "numpy", "scipy"}


def test_no_module_uses_a_private_name_of_another():
    faults = []
    for path in FILES:
        ours = {bound: dotted for dotted, bound in imports_in(path) if dotted.startswith("nmsparse.")}
        faults += [(path.name, d) for d in ours.values() if is_private(d.split(".")[-1]) and not is_module(d)]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and is_private(node.attr) and isinstance(node.value, ast.Name):
                faults += [(path.name, ast.unparse(node))] * (node.value.id in ours)
    assert not faults


def private_names_in(tree):
    """Private attributes that are read from another object, or named in a string."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            is_own = ast.unparse(node.value) in ("self", "cls", "super()")
            if not is_own or node.attr in MODULE_INTERNALS - INHERITED:
                yield from filter(is_private, [node.attr])
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            yield from filter(is_private, [str(getattr(node.args[1], "value", ""))])


def names_defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (ast.unparse(node.value) == "self")
        elif isinstance(node, ast.keyword):
            yield node.arg


def test_private_names_of_pytorch_transformers_and_peft_stay_in_their_modules():
    faults = []
    for path in FILES:
        place = path.relative_to(PACKAGE).as_posix()
        for dotted, _ in imports_in(path):
            is_internal = any(map(is_private, dotted.split("."))) or HF_INTERNALS.match(dotted)
            if is_internal and not place.startswith(PRIVATE_USERS.get(dotted.split(".")[0], "")):
                faults.append((place, dotted))
        if part_of(path) not in {*USERS["torch"], "checkpoint", "cli"} or place == "_core/arrays/cuda.py":
            continue  # It meets no object of those libraries.
        tree = ast.parse(path.read_text(encoding="utf-8"))
        foreign = set(private_names_in(tree)) - set(names_defined_in(tree))
        if place.startswith("_hf/"):
            foreign &= {*MODULE_INTERNALS, *dir(torch), *dir(torch.Tensor)}
        if not place.startswith(PRIVATE_USERS["torch"]):
            faults += [(place, name) for name in foreign]
    assert not faults
