import json
import re
import subprocess
import sys

import matplotlib
import pytest
import torch
import transformers

from nmsparse.cli import main
from tests.tiny_models import (
    make_model,
    make_text,
    make_tokenizer,
    save_model,
    save_sharded,
    save_tensors,
    weights,
)

AWKWARD_NAME = "[bold]$x^$[/red]\x1b[2J.weight"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command line in a folder that holds the checkpoint `in`; returns its status and output."""
    monkeypatch.chdir(tmp_path)
    save_sharded(tmp_path / "in")

    def call(line, *arguments):
        capsys.readouterr()
        try:
            status = main([*line.split(), *arguments])
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return call


RUN_WITHOUT = """
import runpy, sys

class Uninstalled:
    def find_spec(name, *_):
        if name in {}:
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, Uninstalled)
runpy.run_module("nmsparse", run_name="__main__")
"""


def run_without(modules, *arguments):
    command = [sys.executable, "-c", RUN_WITHOUT.format(modules), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_prune_then_check(run):
    status, output = run("check in --pattern 8:16")
    assert status == 1
    assert "not 8:16  layers.2.up.weight" in output
    status, output = run("prune in out --pattern 8:16 --solver tsenor")
    assert status == 0
    assert "Pruned 6 tensors to transposable 8:16 by magnitude, tsenor solver" in output
    assert "49.8% of all 24,672 stored values" in output
    assert run("check out --pattern 8:16") == (0, "OK: all 6 tensors are transposable 8:16\n")
    assert run("check out --pattern 2:4")[0] == 1


def test_pack_check_and_unpack_tell_the_sizes_and_what_stays_dense(run):
    assert "after (1.00x); --packed stores only" in run("prune in dense --pattern 8:16")[1]
    for line in "prune in packed --pattern 8:16 --packed", "pack dense repacked":
        status, output = run(line)
        assert status == 0
        assert re.search(r"size +50\.\d kB before, 30\.\d kB after \(0\.6\dx\)\n", output)
        assert "import nmsparse.transformers" in output
    assert run("check packed --pattern 8:16") == (0, "OK: all 6 tensors are transposable 8:16\n")
    assert "before, 50." in run("unpack packed unpacked")[1]
    output = run("prune in full --pattern 4:4 --packed --include layers.0")[1]
    assert re.search(r"stored dense +2: its packed shape is its dense one.*layers\.0\.up\.weight", output)
    assert "matrix, packed" in run("prune in other --pattern 2:4 --packed --dry-run")[1]


def test_ordinary_masks_are_called_so(run):
    assert (
        "to ordinary 2:4 by magnitude"
        in run("prune in out --pattern 2:4 --ordinary --packed --plot p.png")[1]
    )
    assert run("check out --pattern 2:4") == (0, "OK: all 6 tensors are ordinary 2:4\n")
    assert "FAILED: 6 of 6 tensors are not ordinary 2:4" in run("check in --pattern 2:4 --ordinary")[1]


def test_a_second_run_is_summarised_apart_from_the_first(run):
    run("prune in first --pattern 2:4 --include up")
    output = run("prune first out --pattern 2:4 --include layers.0.down --plot p.png")[1]
    assert re.search(r"Pruned 1 tensors(.|\n)*pruned before +3 more tensors", output)


INTERRUPTED_IMPORT = """
import runpy, signal, sys

class Interrupt:
    def find_spec(name, *_):
        if name == "numpy":
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise {}

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupt)
runpy.run_module("nmsparse", run_name="__main__")
"""


@pytest.mark.parametrize("error", ["", "ImportError('as a compiled module does')"])
def test_ctrl_c_during_the_first_imports(error):
    command = [sys.executable, "-c", INTERRUPTED_IMPORT.format(error), "check", "x", "--pattern=2:4"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (130, "interrupted: stopped by Ctrl-C\n")


@pytest.mark.parametrize("pattern", ["2/4", " 2 : 4", "2 of 4", "２：４"])
def test_plain_patterns_are_understood(run, pattern):
    assert "transposable 2:4" in run("prune in out --pattern", pattern)[1]


@pytest.mark.parametrize("pattern", ["4:2", "0:4", "2:128", "50%", "2:4:8", "2.5:4", ""])
def test_other_patterns_show_the_form(run, pattern):
    status, output = run("prune in out --pattern", pattern)
    assert status == 2
    assert "such as 2:4" in output
    assert ("did you mean 2:4" in output) == (pattern == "4:2")


def test_a_dry_run_lists_each_tensor_and_writes_nothing(run, tmp_path):
    status, output = run("prune in out --pattern 2:4 --dry-run --exclude down --plot p.png")
    assert status == 0
    assert re.search(r"^prune +layers\.1\.up\.weight +BF16 +128x32 +matrix$", output, re.MULTILINE)
    assert re.search(r"^skip +layers\.1\.down\.weight .* excluded$", output, re.MULTILINE)
    assert "Would prune 3 of 9 tensors" in output
    assert run("prune in out --pattern 2:5 --dry-run")[0] == 1
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("./missing out", "./missing does not exist"),
        ("in out.safetensors", "must be one too"),
        ("in/model-0.safetensors in/config.json", "is a file"),
        ("in out --method alps", "needs calibration text"),
        ("in out --distill 3", "distillation needs calibration text or self-calibration"),
        ("in out --windows 3", "need calibration text"),
        ("in out --method magnitude --calibration t.txt", "uses no calibration text"),
        ("in out --revision main", "a revision is for a hub name"),
        ("in out --include mpl", "'mpl' matches no tensor"),
        ("in out --eval t.txt", "has the model type None, which transformers does not know"),
        ("in out --plot p.doc", "must end in"),
        ("in out --plot in/p.png", "inside the source"),
    ],
)
def test_mistakes_get_one_line_and_no_output(run, tmp_path, line, message):
    status, output = run(f"prune {line} --pattern 2:4")
    assert status == 1
    assert re.fullmatch(f"error: .*{re.escape(message)}.*\n", output)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_names_stay_text_in_the_terminal_and_the_plot(run, tmp_path):
    save_tensors(tmp_path / "$_$.safetensors", {AWKWARD_NAME: weights(8, 8)})
    shown = AWKWARD_NAME.replace("\x1b", r"\x1b")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        for line in ("check {}", "prune {} out --dry-run", "prune {} out --plot plots/p.svg"):
            assert shown in run(line.format("$_$.safetensors") + " --pattern 2:4")[1]
    drawing = (tmp_path / "plots/p.svg").read_text()
    assert all(text in drawing for text in (shown, "retained magnitude", "<image"))
    assert "$_$" not in drawing
    assert json.loads((tmp_path / "out/nmsparse.json").read_text())["pruned"][0]["name"] == AWKWARD_NAME


def test_eval_prints_the_perplexity_of_the_saved_models(run, tmp_path):
    save_model(tmp_path / "lm", make_model("llama"))
    (tmp_path / "t.txt").write_text(make_text())
    status, output = run(
        "prune lm out --pattern 4:8 --calibration t.txt --method alps --eval t.txt --plot p.png"
    )
    assert status == 0
    assert "by alps" in output
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    tokens = torch.tensor(make_tokenizer()(make_text())["input_ids"][: 24 * 32]).reshape(24, 32)
    result = json.loads((tmp_path / "out/nmsparse.json").read_text())["perplexity"]
    for when, folder in (("before", "lm"), ("after", "out")):
        loss = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)(
            tokens, labels=tokens
        ).loss
        assert result[when] == pytest.approx(loss.exp().item(), rel=1e-4)
        assert f"{result[when]:.2f} {when}" in output


@pytest.mark.parametrize(
    ("modules", "flags", "extra"),
    [
        (["torch", "transformers", "matplotlib", "distributed", "scipy.optimize"], ["--packed"], None),
        (["safetensors"], [], "cli"),
        (["rich"], [], "cli"),
        (["rich", "safetensors"], [], "cli"),
        (["torch"], ["--calibration", "t.txt"], "llm"),
        (["matplotlib"], ["--plot", "p.png"], "plot"),
        (["distributed"], ["--scheduler", "unused"], "dask"),
    ],
)
def test_a_missing_extra_is_named_and_magnitude_needs_only_cli(tmp_path, modules, flags, extra):
    result = run_without(
        modules, "prune", save_sharded(tmp_path / "in"), tmp_path / "out", "--pattern=2:4", *flags
    )
    assert result.returncode == (1 if extra else 0), result.stderr
    assert re.fullmatch(rf"error: .*nmsparse\[{extra}\].*\n" if extra else "", result.stderr)


def test_the_summary_says_what_a_language_model_has_lost(run, tmp_path):
    save_model(tmp_path / "lm", make_model("llama"), chat=True)
    _, output = run("prune lm own --pattern 4:8 --self-calibration --windows 8 --distill 2")
    report = json.loads((tmp_path / "own/nmsparse.json").read_text())
    assert "distilled for 2 steps" in output
    assert re.search(
        rf"KL divergence +{report['divergence']['kl']:.3f} from the dense model, on 128 held-out", output
    )
    assert report["continuation"]["prompt"] == "What is the capital of France?"
    assert all(
        re.search(rf"{label} +{re.escape(repr(text))}", output)
        for label, text in report["continuation"].items()
    )
    assert "warning" not in output


def test_without_the_llm_extra_a_model_is_not_pruned_by_magnitude_unasked(tmp_path):
    source = save_model(tmp_path / "lm", make_model("llama"))
    result = run_without(["torch", "transformers"], "prune", source, tmp_path / "out", "--pattern=2:4")
    assert result.returncode == 1
    assert re.fullmatch(r"error: .*nmsparse\[llm\].*--method magnitude.*\n", result.stderr)
