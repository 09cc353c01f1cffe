"""Everything that needs a GPU, in under ten minutes: ``python tests/benchmarks/gpu.py``.

It runs from a bare checkout with no network, given CuPy, PyTorch, JAX and the test tools. Wheels in
``.wheels/`` supply any package that the machine lacks. Correctness comes first, a failed step does not
stop the next, and logs and figures are saved as they come.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
TOTAL_SECONDS = 570


class Step(NamedTuple):
    name: str
    share: int  # of the time that is left, against the later steps' shares
    command: list[str]


def plan(out, rehearse):
    python, device = [sys.executable], "--device=cpu" if rehearse else "--device=cuda"
    validate = [*python, "-m", "nmsparse", "validate", device, *["--only=nm_mask"] * rehearse]
    workers = ["-n", "8"] if importlib.util.find_spec("xdist") and not rehearse else []
    # Modules with no GPU test may import packages that the machine lacks.
    modules = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if uses_gpu(path)]
    steps = [
        Step("validate", 3, validate),
        Step(
            "tests",
            6,
            [
                *python,
                "-m",
                "pytest",
                "-q",
                "-m",
                "gpu",
                *workers,
                *map(str, modules[: 1 if rehearse else None]),
            ],
        ),
    ]
    for tool in "memcheck", "racecheck":
        sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
        steps.append(Step(tool, 2, validate if rehearse else sanitizer + validate))
    for suite, share in ("gpu-masks", 2), ("gpu-kronecker", 3), ("gpu-sample", 4), ("gpu-tiles", 2):
        benchmark = [*python, "-m", "tests.benchmarks", suite, device, f"--json={out / suite}.json"]
        steps.append(Step(suite, share, benchmark + ["--tiny"] * rehearse))
    # The sweep launches CUDA kernels itself; a test rehearses it in the emulator.
    return [step for step in steps if not (rehearse and step.name == "gpu-tiles")]


def uses_gpu(path):
    text = path.read_text(encoding="utf-8")
    return "mark.gpu" in text or "(device" in text or "(cuda_device" in text


def run_step(step, seconds, log, environment):
    with log.open("w") as output:
        try:
            process = subprocess.Popen(
                step.command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            return f"could not start: {error}"
        try:
            return "ok" if process.wait(seconds) == 0 else f"failed with status {process.returncode}"
        except subprocess.TimeoutExpired:
            return f"stopped after {seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run_steps(steps, out, seconds, environment):
    """Return whether all went well. A step may run over its share, into half of what the later ones have."""
    end, results = time.monotonic() + seconds, {}
    for index, step in enumerate(steps):
        start, later = time.monotonic(), sum(other.share for other in steps[index + 1 :])
        allowed = (end - start) * step.share / (step.share + later / 2)
        outcome = run_step(step, allowed, out / f"{step.name}.log", environment)
        results[step.name] = {"outcome": outcome, "seconds": round(time.monotonic() - start, 1)}
        (out / "summary.json").write_text(json.dumps(results, indent=1))
        print(
            f"== {step.name}: {outcome}",
            *(out / f"{step.name}.log").read_text(errors="replace").splitlines()[-12:],
            sep="\n",
            flush=True,
        )
    return all(result["outcome"] == "ok" for result in results.values())


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help="only these steps")
    parser.add_argument("--out", type=Path, default=ROOT / ".results/gpu", help="folder for logs and figures")
    parser.add_argument("--rehearse", action="store_true", help="run the steps on the CPU, on tiny inputs")
    args = parser.parse_args(argv)
    out = args.out.resolve()
    steps = plan(out, args.rehearse)
    if unknown := set(args.steps) - {step.name for step in steps}:
        parser.error(f"no step {unknown.pop()!r}; choose from {', '.join(step.name for step in steps)}")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as site:
        if wheels := sorted(ROOT.glob(".wheels/*.whl")):
            install = [
                sys.executable,
                "-m",
                "pip",
                "install",
                "-q",
                "--no-index",
                "--no-deps",
                "--target",
                site,
            ]
            subprocess.run([*install, *wheels], check=True)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # JAX would take most of the card in every worker.
        }
        chosen = [step for step in steps if not args.steps or step.name in args.steps]
        return 0 if run_steps(chosen, out, TOTAL_SECONDS, environment) else 1


if __name__ == "__main__":
    sys.exit(main())
