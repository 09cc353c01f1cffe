"""The package as users get it: installed, imported, and described."""

import configparser
import importlib
import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nmsparse as nm
from nmsparse._dispatch.backends import Backend

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def test_import_loads_no_heavy_library():
    code = "import sys; from nmsparse import *; print(*sys.modules)"
    loaded = run(sys.executable, "-c", code, cwd=ROOT).split()
    assert "numpy" in loaded
    assert not {"cupy", "torch", "jax", "numba", "scipy", "ml_dtypes"} & set(loaded)


def test_subpackages_are_attributes_without_an_import_of_their_own():
    code = (
        "import nmsparse as nm; print(nm.checkpoint.check_checkpoint.__name__, nm.masks.tsenor is nm.tsenor)"
    )
    assert run(sys.executable, "-c", code, cwd=ROOT) == "check_checkpoint True"
    assert set(nm.__all__) <= set(dir(nm))


def test_bfloat16_works_before_anything_has_imported_ml_dtypes():
    code = """
import sys, torch, nmsparse as nm
w = torch.tensor([1.0, -3.0])
print(nm.apply_mask(w, w < 0).tolist(), "ml_dtypes" in sys.modules, nm.apply_mask(w.bfloat16(), w < 0).dtype)
"""
    assert run(sys.executable, "-c", code, cwd=ROOT) == "[0.0, -3.0] False torch.bfloat16"


def test_a_checkout_runs_as_a_module():
    assert run(sys.executable, "-m", "nmsparse", "--version", cwd=ROOT) == f"nmsparse {nm.__version__}"


def test_a_wheel_from_the_source_archive_is_whole_and_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "*.egg-info")
    shutil.copytree(ROOT, source, symlinks=True, ignore=ignored)
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-compile",
        "--target",
        site,
        wheel,
    )

    assert {path.name for path in site.iterdir()} == {
        "bin",
        "nmsparse",
        f"nmsparse-{nm.__version__}.dist-info",
    }
    shipped = {path.relative_to(site / "nmsparse") for path in (site / "nmsparse").rglob("*.*")}
    for folder, inside in ("nmsparse", ""), ("reference", "reference"), ("kernels_cu", "kernels_cu"):
        assert {
            inside / path.relative_to(source / folder) for path in (source / folder).rglob("*.*")
        } <= shipped
    code = "from nmsparse._cuda.runtime import driver; driver.source('exact.cu'); print(driver.__file__)"
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", code, **outside).startswith(str(site))
    assert "All 3 checks" in run(
        site / "bin/nmsparse", "validate", "--device=cpu", "--only=apply_mask", **outside
    )


@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
def test_the_cuda_extras_bring_what_cupys_linear_algebra_loads(extra):
    settings = configparser.ConfigParser()
    settings.read(ROOT / "setup.cfg")
    parts = re.search(r"cuda-toolkit\[(.*)\]", settings["options.extras_require"][extra])[1].split(",")
    assert {"nvrtc", "cublas", "cusolver", "cusparse", "nvjitlink"} <= set(parts)


@pytest.mark.parametrize("name", ["nmsparse._cpu", "nmsparse._cuda"])
def test_a_back_end_has_the_functions_of_the_interface(name):
    def interface(owner):
        functions = {
            key: each for key, each in vars(owner).items() if inspect.isfunction(each) and key[0] != "_"
        }
        return {
            key: [p for p in inspect.signature(each).parameters if p != "self"]
            for key, each in functions.items()
        }

    assert interface(importlib.import_module(name)) == interface(Backend)
