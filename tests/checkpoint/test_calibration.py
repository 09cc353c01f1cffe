"""Calibrated pruning from folder to folder, and the text files that it reads."""

import json

import pytest
import safetensors.torch
import torch
import transformers

import nmsparse as nm
from nmsparse._models import text
from nmsparse.checkpoint import language_model, prune_checkpoint
from tests.tiny_models import contents, make_model, make_text, make_tokenizer, save_model

SAMPLE = 'Café "naïve" 東京\u2028😀\n\n{braces}\nlast\n'


def as_json_lines(lines):
    return "".join(json.dumps({"id": 1, "text": line}, ensure_ascii=False) + "\n" for line in lines)


@pytest.fixture
def prune(tmp_path):
    (tmp_path / "text.txt").write_text(make_text())

    def call(out="out", **options):
        calibration = tmp_path / "text.txt"
        return prune_checkpoint(
            tmp_path / "in", tmp_path / out, 4, 8, calibration=calibration, device="cpu", **options
        )

    return call


def edit_config(folder, **changes):
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )


@pytest.mark.parametrize(("family", "dtype"), [("gpt2", torch.float32), ("llama", torch.bfloat16)])
def test_the_folder_equals_the_python_call(tmp_path, prune, family, dtype):
    save_model(tmp_path / "in", make_model(family).to(dtype), max_shard_size="12kB")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "in")
    original = contents(tmp_path / "in")
    report = prune()
    errors = nm.prune_model(model, make_tokenizer(), make_text(), 4, 8, device="cpu")

    assert report["settings"]["method"] == "sparsegpt"
    assert {entry["name"]: entry["reconstruction_error"] for entry in report["pruned"]} == pytest.approx(
        errors
    )
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert contents(tmp_path / "in") == original


def test_gpt2_as_first_published_has_no_prefix_and_keeps_its_buffers(tmp_path, prune):
    model = make_model("gpt2")
    tensors = model.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 32, 32).tril()}
    safetensors.torch.save_file(tensors, save_model(tmp_path / "in", model) / "model.safetensors")
    edit_config(tmp_path / "in", dtype="bfloat16")  # narrower than the file, and not to be believed
    errors = nm.prune_model(model, make_tokenizer(), make_text(), 4, 8, method="wanda", device="cpu")
    assert len(prune(method="wanda")["pruned"]) == len(errors) == 8
    saved = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(saved, tensors | model.transformer.state_dict(), rtol=0, atol=0)


def test_an_interrupted_job_resumes_without_pruning_finished_blocks_again(tmp_path, prune, monkeypatch):
    def interrupt(done, total):
        if done == total - 2:
            raise KeyboardInterrupt

    save_model(tmp_path / "in", make_model("llama", num_hidden_layers=3).bfloat16(), max_shard_size="5kB")
    prune("whole")
    with pytest.raises(KeyboardInterrupt):
        prune(progress=interrupt)
    calls = []
    monkeypatch.setattr(
        language_model, "prune_layer", lambda w, **o: calls.append(w) or nm.prune_layer(w, **o)
    )
    prune()
    assert len(calls) == 4  # the distinct inputs of one block
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_fused_experts_are_listed_as_not_calibrated(tmp_path, prune):
    save_model(tmp_path / "in", make_model("mixtral", num_local_experts=2))
    report = prune()
    assert {entry["name"].split(".")[3] for entry in report["pruned"]} == {"self_attn"}
    assert sum("cannot be calibrated" in entry["reason"] for entry in report["skipped"]) == 12


def test_a_weight_that_is_rearranged_on_loading_is_not_written_back(tmp_path, prune, monkeypatch):
    model = make_model("llama")
    save_model(tmp_path / "in", model)
    layer = model.model.layers[0].self_attn.q_proj
    layer.weight.data = layer.weight.flip(0)
    monkeypatch.setattr(language_model, "_load_model", lambda _: model)
    skipped = [entry["name"] for entry in prune()["skipped"] if "rearranged" in entry["reason"]]
    assert skipped == ["model.layers.0.self_attn.q_proj.weight"]


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma"])
def test_a_missing_tokenizer_is_not_made_up(tmp_path, prune, family):
    make_model(family).save_pretrained(tmp_path / "in")
    with pytest.raises(ValueError, match="tokenizer"):
        prune()


def test_remote_code_is_never_run(tmp_path, prune):
    source = save_model(tmp_path / "in", make_model("llama"))
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    edit_config(source, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    assert prune()["pruned"]
    edit_config(source, model_type="own")
    with pytest.raises(ValueError, match="its own code, which is never run"):
        prune("other")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), r"needs a folder with config\.json"),
        (lambda folder: edit_config(folder, n_layer=3), "lacks weights"),
        (lambda folder: edit_config(folder, quantization_config={}), "is quantised"),
        (
            lambda f: edit_config(f, model_type="bert", architectures=["BertModel"]),
            "not a causal language model",
        ),
        (lambda folder: (folder.parent / "text.txt").write_text("w1 w2"), "has 2 tokens.* need 1,024"),
    ],
)
def test_what_cannot_be_calibrated_is_refused_before_anything_is_written(tmp_path, prune, damage, message):
    damage(save_model(tmp_path / "in", make_model("gpt2")))
    with pytest.raises(ValueError, match=message):
        prune()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", SAMPLE),
        ("a.txt", SAMPLE.removesuffix("\n")),
        ("a.jsonl", as_json_lines(SAMPLE.split("\n")[:-1]) + "\n"),
        ("no suffix", "\n" + as_json_lines([SAMPLE.replace("\n", "\r\n")])),
    ],
    ids=["plain", "no final newline", "a record a line", "one record"],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline, name, content):
    (tmp_path / name).write_text(content, encoding, newline=newline)
    assert text.read_text(tmp_path / name) == SAMPLE


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café au lait".encode("cp1252"), "save it as UTF-8"),
        ("a.txt", b"some\0\0\0binary", "not plain text"),
        ("a.txt", b'{"text": "a"}\n{"text": null}\n', "line 2"),
        ("a.txt", b'{"content": "a"}\n{"content": "b"}\n', "line 1"),
        ("a.json", b'[\n{"text": "a"}\n]', "line 1: expected JSON Lines"),
    ],
)
def test_other_files_are_not_taken_for_text(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        text.read_text(tmp_path / name)


def test_half_an_emoji_in_json_is_replaced(tmp_path):
    (tmp_path / "a.jsonl").write_text(r'{"text": "cut \ud83d"}')
    assert text.read_text(tmp_path / "a.jsonl") == "cut ?\n"


def test_only_the_start_of_a_huge_file_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_CHARACTERS", 8)
    (tmp_path / "a.txt").write_text("abc\n" * 100)
    assert text.read_text(tmp_path / "a.txt") == "abc\n" * 2
