"""Numba's private names stay in one package, and a Numba that lacks one still runs the kernels."""

import ast

import pytest

from nmsparse._cpu.runtime import numba_internals
from tests.cpu.test_runtime import run_python
from tests.test_layout import FILES, imports_in, part_of

EXTENSION_API = "numba.extending.", "numba.core.cgutils", "numba.core.imputils.lower_constant"
PRIVATE_ATTRIBUTES = {"_cache", "overloads", "dispatcher", "targetctx", "fndesc", "call_conv", "codegen"}

# Every way in which kernels call each other: a step, an unrolled one, a routine, and a parallel loop.
TOY = """
import numpy as np
from numba import int64
from nmsparse._cpu.runtime import jit, parallel, records, simd

@jit.inline
def add(k, target):
    simd.store(target, simd.load(target, 2) + k)

def routine(fields):
    simd.unroll(4, add, (simd.pointer(fields[0], int64),))

@parallel.parallel_kernel
def kernel(item, memory, code, at):
    records.call_routine(code, ((at + 16 * item,),))

def run():
    sums, code = np.arange(8), jit.address_of_routine(routine, "routine")
    parallel.parallel_for(kernel, (code, sums.ctypes.data), 4, 1e6, 0, lambda: True)
    return (sums == np.arange(8) + 6).all()
"""


def test_this_numba_has_them_all():
    assert numba_internals.compiler.CALLS_FROM_C
    assert numba_internals.cache_on_disk is numba_internals.cache.cache_on_disk


def test_no_other_module_uses_them():
    for path in FILES:
        if part_of(path) == "_cpu" and path.parent.name != "numba_internals":
            deep = [name for name, _ in imports_in(path) if name.startswith("numba.") and name.count(".") > 1]
            assert all(name.startswith(EXTENSION_API) for name in deep), path
            tree = ast.parse(path.read_text(encoding="utf-8"))
            assert not PRIVATE_ATTRIBUTES & {getattr(node, "attr", None) for node in ast.walk(tree)}, path


@pytest.mark.parametrize(
    ("removal", "fast", "cached"),
    [
        ("del numba.core.codegen.JITCodeLibrary", False, True),
        ("del numba.core.caching.FunctionCache", True, False),
        ("del numba.core.codegen.CPUCodegen.magic_tuple", True, False),
    ],
)
def test_a_numba_that_lacks_one(tmp_path, removal, fast, cached):
    (tmp_path / "toy.py").write_text(TOY)
    code = f"""
import sys, numba.experimental.function_type  # Numba's own use of a name comes first.
{removal}
sys.path.insert(0, {str(tmp_path)!r})
import toy
print(toy.run(), toy.jit.compiler.CALLS_FROM_C)
"""
    assert run_python(code, NUMBA_CACHE_DIR=str(tmp_path)) == f"True {fast}"
    assert any(tmp_path.rglob("*.nbc")) == cached
