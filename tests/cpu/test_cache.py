"""The disk cache gives a kernel back only if it is whole and up to date."""

import importlib
import pkgutil
import sys

import numba
import pytest

from nmsparse._core.arrays import BFLOAT16, FLOATS
from nmsparse._cpu.runtime.numba_internals import cache
from tests.test_layout import FILES, imports_in, part_of
from tests.test_layout import PACKAGE as PACKAGE_FOLDER

PACKAGE = {
    "__init__": "",
    "limits": "STEP = 1",
    "relay": "import importlib\nSTEP = importlib.import_module('.limits', __package__).STEP",
    "factory": "def make(step, scale):\n    return lambda value: step(value) * scale",
    "entry": """
from nmsparse._cpu.runtime import jit
from . import factory, relay
add = jit.kernel(factory.make(jit.inline(lambda value: value + relay.STEP), 1))
""",
}


@pytest.fixture
def package(tmp_path):
    folder = tmp_path / "toy_kernels"
    folder.mkdir()
    for name, source in PACKAGE.items():
        (folder / f"{name}.py").write_text(source)
    return folder


@pytest.fixture
def run(monkeypatch, package):
    """Import the package again, like a new process; give its kernel's result and whether it was cached."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(package.parent)

    def run_once(after_import=lambda: None):
        cache._digest.cache_clear()
        add = importlib.import_module(f"{package.name}.entry").add
        after_import()
        result = add(10), bool(add.stats.cache_hits)
        for name in [name for name in sys.modules if name.startswith(package.name)]:
            del sys.modules[name]
        return result

    return run_once


def test_a_kernel_follows_its_folder_however_that_is_imported(run, package):
    assert [run(), run()] == [(11, False), (11, True)]
    (package.parent / "unrelated.py").write_text("EDITED = True")
    assert run() == (11, True)
    (package / "limits.py").write_text("STEP = 2")
    assert [run(), run()] == [(12, False), (12, True)]


def test_an_edit_after_the_import_does_not_label_old_code_as_new(run, package):
    assert run(lambda: (package / "limits.py").write_text("STEP = 2")) == (11, False)
    assert run() == (12, False)


def test_a_kernel_follows_the_shared_sources(run, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SHARED_SOURCES", [shared := tmp_path / "shared.py"])
    for source, cached in ("", False), ("", True), ("EDITED = True", False):
        shared.write_text(source)
        assert run() == (11, cached)


def test_kernels_can_take_nothing_from_a_source_that_the_cache_ignores():
    """Numba compiles no plain function of Python, and our other imports are those, classes and dtypes."""
    for path in (path for path in FILES if part_of(path) == "_cpu" and path.parent.name != "_cpu"):
        for dotted in (dotted for dotted, _ in imports_in(path) if dotted.startswith("nmsparse.")):
            source = PACKAGE_FOLDER.parent.joinpath(*dotted.split("."))
            if any(source.is_relative_to(p.with_suffix("")) for p in (path.parent, *cache.SHARED_SOURCES)):
                continue
            value = pkgutil.resolve_name(dotted)
            assert dotted.startswith("nmsparse._core."), (path.name, dotted)
            assert callable(value) or value is FLOATS or value is BFLOAT16, (path.name, dotted)


@pytest.mark.parametrize(
    "damage",
    [lambda code: code[:20], lambda code: code[:1024] + bytes(4096) + code[5120:]],
    ids=["cut", "zeroed page"],
)
def test_a_damaged_file_is_replaced(run, package, damage):
    run()
    (path,) = package.rglob("*.nbc")
    path.write_bytes(damage(path.read_bytes()))
    assert [run(), run()] == [(11, False), (11, True)]


@pytest.mark.parametrize("step", ["numba.core.caching._CacheLocator.ensure_cache_path", "os.replace"])
def test_kernels_run_where_the_cache_cannot_be_written(run, package, monkeypatch, step):
    def refuse(*args):
        raise OSError("read-only file system")

    monkeypatch.setattr(step, refuse)
    assert [run(), run()] == [(11, False), (11, False)]
    assert not list(package.rglob("*.tmp"))


def test_a_terminal_is_told_once_of_a_compilation(run, package, monkeypatch, capsys):
    cache._announce_compilation.cache_clear()
    run()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    run()
    assert not capsys.readouterr().err
    for step in 2, 3:
        (package / "limits.py").write_text(f"STEP = {step}")
        run()
    assert capsys.readouterr().err.count("compiling") == 1
