"""A second process compiles one of a call's kernels, and nothing depends on it."""

import os
import subprocess
import sys
import time
from functools import partial

import numba
import psutil
import pytest

from nmsparse._cpu.runtime import side_by_side
from nmsparse._cpu.runtime.numba_internals import compiler
from nmsparse._cpu.runtime.side_by_side import compile_side_by_side

PROGRAM = """
import numpy as np, nmsparse as nm
from numba.core import event
with event.install_recorder("numba:compile") as recorder:
    assert nm.is_transposable(nm.transposable_mask(np.eye(8), 3, 8), 3, 8)
    assert nm.nm_matmul(np.ones((64, 8)), nm.pack(np.eye(8), 3, 8)).all()
print(*{record.data["dispatcher"].py_func.__qualname__ for _, record in recorder.buffer})
"""


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setattr(side_by_side, "thread_count", lambda: 2)


def compile_something():
    numba.njit(**compiler.KERNEL)(lambda: 1)()


def test_the_first_calls_leave_their_shorter_kernels_to_another_process(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_NUM_THREADS": "2"}
    patient = "from nmsparse._cpu.runtime import side_by_side; side_by_side._SECONDS_TO_WAIT = 120"
    command = [sys.executable, "-c", patient + PROGRAM]
    compiled = set(subprocess.check_output(command, env=environment, text=True).split())
    assert {"exact_range", "_add_panels_kernel"} <= compiled
    assert not {"load_strip", "_fill_tiles"} & compiled


@pytest.mark.parametrize("obstacle", [None, "cached", "one thread", "frozen", "embedded", "missing"])
def test_it_starts_only_where_it_can_help(tmp_path, monkeypatch, obstacle):
    monkeypatch.setattr(side_by_side, "_SECONDS_TO_WAIT", 120)
    if obstacle == "one thread":
        monkeypatch.setattr(side_by_side, "thread_count", lambda: 1)
    elif obstacle == "frozen":
        monkeypatch.setattr(sys, "frozen", True, raising=False)
    elif obstacle == "embedded":
        (tmp_path / "server").symlink_to(sys.executable)
        monkeypatch.setattr(sys, "executable", str(tmp_path / "server"))
    elif obstacle == "missing":
        monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    compile_side_by_side(dict if obstacle == "cached" else compile_something, (tmp_path / "ran").touch)
    assert (tmp_path / "ran").exists() == (obstacle is None)


def test_it_never_outlives_the_call(monkeypatch):
    def interrupted():
        compile_something()
        raise KeyboardInterrupt

    before = psutil.Process().children()
    monkeypatch.setattr(side_by_side, "_SECONDS_TO_WAIT", 0)
    compile_side_by_side(compile_something, partial(time.sleep, 600))
    with pytest.raises(KeyboardInterrupt):
        compile_side_by_side(interrupted, partial(time.sleep, 600))
    assert set(psutil.Process().children()) <= set(before)
