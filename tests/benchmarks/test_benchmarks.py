"""The benchmarks' own logic, on tiny inputs. Nothing here asserts a speed."""

import json
import os
import sys

import pytest

import nmsparse as nm
from tests.benchmarks import gpu, kronecker
from tests.benchmarks.__main__ import main


def test_the_paper_grid_has_627_patterns():
    assert len(set(kronecker.paper_grid())) == 627


@pytest.mark.parametrize("suite", ["masks", "kronecker", "gpu-masks", "gpu-kronecker", "gpu-sample"])
def test_a_suite_saves_times_floors_and_targets(suite, tmp_path):
    main([suite, "--tiny", f"--json={tmp_path / 'rows.json'}"])
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert any(row.get("floor_ms", 0) > 0 for row in rows)
    assert any("met" in row for row in rows)


def test_the_table_of_calls_has_ratios_and_targets(tmp_path):
    main(["calls", "--tiny", f"--json={tmp_path / 'rows.json'}"])
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert any(row.get("ratio", 0) > 0 for row in rows)
    assert any("met" in row for row in rows)


@pytest.mark.parametrize(
    ("suite", "name", "wrong"),
    [
        ("masks", "transposable_mask", lambda w, n, m, solver: nm.nm_mask(w, n, m)),
        ("kronecker", "ks_matmul", lambda x, w: x),
    ],
)
def test_a_wrong_result_is_never_timed(suite, name, wrong, tmp_path, monkeypatch):
    monkeypatch.setattr(nm, name, wrong)
    with pytest.raises(AssertionError):
        main([suite, "--tiny", f"--json={tmp_path / 'rows.json'}"])
    assert not (tmp_path / "rows.json").exists()


@pytest.mark.emulated
def test_the_tile_sweep(emulated, tmp_path):
    main(["gpu-tiles", "--tiny", f"--json={tmp_path / 'rows.json'}"])
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert len({row["name"] for row in rows if row["ours_ms"] > 0}) == 3


def test_the_gpu_script_goes_on_after_a_failure_and_keeps_its_deadline(tmp_path):
    steps = [
        gpu.Step("fails", 100, [sys.executable, "-c", "raise SystemExit(3)"]),
        gpu.Step("missing", 100, ["no-such-program"]),
        gpu.Step("hangs", 1, [sys.executable, "-c", "import time; time.sleep(600)"]),
        gpu.Step("works", 200, [sys.executable, "-c", "print('figures')"]),
    ]
    assert not gpu.run_steps(steps, tmp_path, 100, os.environ)
    outcomes = [result["outcome"] for result in json.loads((tmp_path / "summary.json").read_text()).values()]
    assert [outcome.split()[0] for outcome in outcomes] == ["failed", "could", "stopped", "ok"]
    assert (tmp_path / "works.log").read_text() == "figures\n"


def test_the_gpu_script_rehearses_on_the_cpu(tmp_path):
    assert gpu.main(["validate", "--rehearse", f"--out={tmp_path}"]) == 0
    assert "agree with the reference" in (tmp_path / "validate.log").read_text()
