"""The disk cache gives a kernel back only if it is whole and up to date."""

import importlib
import sys

import numba
import pytest

from nmsparse._cpu.ks import kernels
from nmsparse._cpu.masks import exact, nm
from nmsparse._cpu.runtime import cache

PACKAGE = {
    "__init__": "",
    "limits": "STEP = 1",
    "unrelated": "",
    "relay": "from .limits import (  # a comment\n    STEP,\n)",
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
        cache._scan.cache_clear()
        cache._file_of.cache_clear()
        add = importlib.import_module(f"{package.name}.entry").add
        after_import()
        result = add(10), bool(add.stats.cache_hits)
        for name in [name for name in sys.modules if name.startswith(package.name)]:
            del sys.modules[name]
        return result

    return run_once


def test_a_kernel_follows_the_modules_that_it_imports_and_no_others(run, package):
    assert [run(), run()] == [(11, False), (11, True)]
    (package / "unrelated.py").write_text("EDITED = True")
    assert run() == (11, True)
    (package / "limits.py").write_text("STEP = 2")
    assert [run(), run()] == [(12, False), (12, True)]


def test_an_edit_after_the_import_does_not_label_old_code_as_new(run, package):
    assert run(lambda: (package / "limits.py").write_text("STEP = 2")) == (11, False)
    assert run() == (12, False)


def test_our_kernels_depend_on_their_constants_and_not_on_each_other():
    def sources(kernel):
        return {name.removeprefix("nmsparse.") for name in cache.sources_of(kernel)}

    assert {"_core.scores", "_cpu.masks.exact", "_cpu.runtime.simd", "_cpu.runtime.jit"} <= sources(
        exact._exact_range
    )
    assert "_core.checks" in sources(nm._nm_range)
    assert not {"_cpu.masks.greedy", "_cpu.ks.kernels"} & sources(exact._exact_range)
    assert not {"_core.scores", "_cpu.masks.exact"} & sources(kernels.forward)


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
