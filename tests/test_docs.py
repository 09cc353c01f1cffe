"""The examples in the docstrings and the manual run, and the API reference has every exported name."""

import doctest
import importlib
import re
import shlex
from pathlib import Path

import pytest

from docs import build_reference
from nmsparse.cli import main
from tests.tiny_models import make_model, make_text, save_model

ROOT = Path(__file__).parent.parent
PAGES = {
    path.name: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
EXPORTS = [
    (module, name) for module in build_reference.MODULES for name in importlib.import_module(module).__all__
]
# A folder of that name comes before the hub, for transformers as for the command.
STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "HuggingFaceTB/SmolLM2-135M": "llama",
    "distilbert/distilgpt2": "gpt2",
}


def examples_in(page):
    """Each block of Python, and the arguments of each `nmsparse` command on a checkpoint, in order."""
    for language, block in re.findall(r"^```(python|sh)\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE):
        if language == "python":
            yield block
        else:
            lines = re.findall(r"(?:^|&& )nmsparse ((?!validate).*)", block.replace("\\\n", ""), re.MULTILINE)
            yield from (shlex.split(line, comments=True) for line in lines)


@pytest.mark.parametrize("page", sorted(page for page in PAGES if any(examples_in(page))))
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name in (name for name in STAND_INS if name in PAGES[page]):
        save_model(Path(name), make_model(STAND_INS[name]), chat="Instruct" in name)
    for name in "valid.txt", "test.txt":
        Path(name).write_text(make_text())
    namespace = {}
    for example in examples_in(page):
        if isinstance(example, str):
            exec(example, namespace)
        else:
            assert main(example) == 0, example


@pytest.mark.parametrize(("module", "name"), EXPORTS)
def test_an_exported_name_has_a_docstring_whose_examples_run(module, name):
    exported = getattr(importlib.import_module(module), name)
    assert exported.__doc__
    for example in doctest.DocTestFinder().find(exported, name):
        assert doctest.DocTestRunner().run(example).failed == 0


def test_the_api_reference_has_every_exported_name(tmp_path):
    build_reference.build(tmp_path)
    for module, name in EXPORTS:
        page = (tmp_path / f"{module.replace('.', '/')}.html").read_text(encoding="utf-8")
        assert re.search(rf'<section id="{name}">\s*<div class="attr (function|class)">', page), name


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_to_a_file_and_a_heading(page):
    folder = ROOT if page == "README.md" else ROOT / "docs"
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        assert (folder / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[Path(target or page).name], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_readme_links_to_every_page():
    assert set(re.findall(r"\]\(docs/(\w+\.md)\)", PAGES["README.md"])) == set(PAGES) - {"README.md"}
