"""With no options, a job gives a model that works, in a folder that holds nothing else."""

import json
import os
import shutil
from pathlib import Path

import peft
import psutil
import pytest
import safetensors.torch
import transformers

from nmsparse.checkpoint import check_checkpoint, pack_checkpoint, prune_checkpoint, unpack_checkpoint
from nmsparse.cli import main
from tests.tiny_models import contents, make_model, make_text, save_model, save_sharded, stored_tensors

RELEASED = Path(__file__).parents[1] / "release/9deae16"
CHOICES = r"--calibration TEXT.*prune_module.*--method magnitude"


@pytest.fixture
def llama(tmp_path):
    return save_model(tmp_path / "secret project" / "in", make_model("llama"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def stored_report(folder):
    return json.loads((folder / "nmsparse.json").read_text())


@pytest.mark.parametrize("method", [None, "wanda"])
def test_a_causal_model_calibrates_itself(llama, out, tmp_path, method):
    report = prune_checkpoint(llama, out, 4, 8, method=method, windows=4)
    assert report["settings"]["method"] == (method or "sparsegpt")
    assert report["settings"]["calibration"]["own_texts"] == 4
    prune_checkpoint(llama, tmp_path / "asked", 4, 8, method=method, windows=4, self_calibration=True)
    assert contents(out) == contents(tmp_path / "asked")


def vit():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    return transformers.ViTModel(transformers.ViTConfig(**sizes))


@pytest.mark.parametrize(
    ("make", "changes"),
    [
        (lambda: make_model("bert", transformers.AutoModel), {}),
        (lambda: make_model("t5", transformers.AutoModelForSeq2SeqLM, d_ff=48, d_kv=16), {}),
        (vit, {}),
        (lambda: make_model("llama"), {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}),
    ],
)
def test_any_other_model_is_refused_with_the_choices(tmp_path, out, make, changes):
    source = save_model(tmp_path / "in", make())
    edit(source / "config.json", **changes)
    with pytest.raises(ValueError, match=CHOICES):
        prune_checkpoint(source, out, 2, 4)
    assert not out.exists()
    assert prune_checkpoint(source, out, 2, 4, method="magnitude")["settings"]["method"] == "magnitude"


def test_magnitude_is_the_default_only_for_bare_tensors(llama, out):
    with pytest.raises(ValueError, match=r"one file of a model; name its folder.*--method magnitude"):
        prune_checkpoint(llama / "model.safetensors", out, 2, 4)
    assert not out.exists()
    (llama / "config.json").write_text('{"epochs": 3}')
    assert prune_checkpoint(llama / "model.safetensors", out, 2, 4)["settings"]["method"] == "magnitude"


def test_nothing_of_the_users_text_or_paths_is_written(llama, out, tmp_path):
    put(llama, {"secret notes.txt": make_text(), "runs/secret-laptop/events": ""})
    edit(llama / "config.json", _name_or_path=str(llama))
    edit(
        llama / "tokenizer_config.json", name_or_path=str(llama), tokenizer_file="C:\\secret\\tokenizer.json"
    )
    text = llama / "secret notes.txt"
    report = prune_checkpoint(llama, out, 4, 8, calibration=text, evaluation=text, windows=4, include="mlp")
    assert report["continuation"]["prompt"] == "The capital of France is"
    assert report["left_out_files"] == ["runs/secret-laptop/events", "secret notes.txt"]
    assert stored_report(out)["left_out_files"] == ["*.txt", "*/"]
    again = tmp_path / "secret project" / "again"
    prune_checkpoint(out, again, 4, 8, method="magnitude", include="self_attn")
    pack_checkpoint(again, tmp_path / "packed")
    for folder in out, again, tmp_path / "packed":
        written = b"".join(contents(folder).values())
        assert b"secret" not in written
        assert os.fsencode(tmp_path) not in written
    transformers.AutoTokenizer.from_pretrained(out)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("config.json", {"_name_or_path": "runs/secret"}),
        ("config.json", {"text_config": {"_name_or_path": "secret"}}),
        ("tokenizer_config.json", {"tokenizer_file": "secret/tokenizer.json"}),
        ("tokenizer_config.json", {"cache_dir": "/home/secret/cache"}),
        ("params.json", {"train_file": "/home/secret/train.csv"}),
        ("secret patients.pkl", {}),
        ("data/secret.bin", {}),
        ("secret client/notes.txt", {}),
        ("secret client/model.bin", {}),
        ("model-for-secret-client.bin", {}),
        ("dr.secret notes", {}),
        ("LICENSE_PLATES.jsonl", {"text": "secret"}),
        ("Notices to tenants.txt", {"text": "secret"}),
        ("1_Baseline/config.json", {"note": "secret"}),
        ("old_tokenizer/vocab.json", {"secret": 0}),
    ],
)
def test_what_only_looks_public_is_not_written(llama, out, name, fields):
    put(llama, {} if (llama / name).exists() else {name: "{}"})
    edit(llama / name, **fields)
    prune_checkpoint(llama, out, 2, 4, method="magnitude")
    assert b"secret" not in b"".join(contents(out).values())


@pytest.mark.parametrize("packed", [False, True])
def test_paths_in_a_shards_metadata_are_not_carried_on(llama, out, packed):
    kept = {"format": "pt", "url": "https://example.org/a/b", "base": "owner/model", "note": "1/2 / 3: a"}
    paths = "/home/secret/data", "~/secret", r"C:\secret\x", r"\\secret\share", "--data=/secret"
    private = {f"path{number}": path for number, path in enumerate([*paths, json.dumps(paths)])}
    kept["config"] = json.dumps({"model": {"width": 8}, "tokens": ["/a"]})
    private["config"] = json.dumps({"model": {"width": 8, "source": paths[0]}, "tokens": ["/a"]})
    safetensors.torch.save_file(make_model("llama").state_dict(), llama / "model.safetensors", kept | private)
    prune_checkpoint(llama, out, 2, 4, method="magnitude", packed=packed)
    with safetensors.safe_open(out / "model.safetensors", "pt") as file:
        assert {key: text for key, text in file.metadata().items() if key != "nmsparse"} == kept


def test_what_an_older_report_gave_away_is_not_carried_on(tmp_path, out):
    source = shutil.copytree(RELEASED / "calibrated", tmp_path / "in")
    quoted = stored_report(source)["continuation"]["prompt"]
    edit(source / "nmsparse.json", earlier_runs=[{"source": "/home/secret/model", "settings": {}}])
    unpack_checkpoint(source, out)
    assert stored_report(out)["earlier_runs"] == [{"source": None, "settings": {}}]
    assert quoted not in (out / "nmsparse.json").read_text()


def test_only_what_the_model_needs_is_copied_with_its_card_and_licence(llama, out):
    needed = dict.fromkeys(["README.md", "LICENSE-MODEL", "shared.py", "own_vocab.txt"], "")
    needed |= {"additional_chat_templates/tools.jinja": "", "2_Dense/config.json": "{}"}
    needed |= {"modeling.py": "from .shared import Base\nVOCABULARY = 'own_vocab.txt'"}
    others = ["train.py", "training_config.json", "my_vocabulary.txt", "wandb/config.json", "2_Dense/log.txt"]
    others += ["fp32/model.safetensors", "last-checkpoint/tokenizer.json", "optimizer.pt"]
    edit(llama / "config.json", auto_map={"AutoModel": "modeling.Model"})
    own = set(contents(llama))
    put(llama, needed | dict.fromkeys(others, "{}"))
    report = prune_checkpoint(llama, out, 2, 4, method="magnitude")
    assert contents(out).keys() == {*own, *needed, "nmsparse.json"}
    assert report["left_out_files"] == sorted(others)
    put(llama, {"wandb/more.log": "", "README.md": "changed"})
    assert prune_checkpoint(llama, out, 2, 4, method="magnitude")["job"] == report["job"]


@pytest.mark.parametrize(
    "needed",
    [
        {"modules.json": '[{"path": ""}, {"path": "pooling"}]', "pooling/config.json": "{}"},
        {"processor_config.json": "{}", "qformer_tokenizer/tokenizer.json": "{}"},
        {"tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["own.mPLUGTokenizer"]}}', "own.py": ""},
        {"tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["my-own.Tokenizer"]}}', "my-own.py": ""},
    ],
)
def test_what_the_models_files_name_is_copied(llama, out, needed):
    put(llama, needed)
    assert prune_checkpoint(llama, out, 2, 4, method="magnitude")["left_out_files"] == []


def test_mistrals_weights_keep_their_parameters(llama, out):
    (llama / "model.safetensors").rename(llama / "consolidated.safetensors")
    put(llama, {"params.json": "{}"})
    assert prune_checkpoint(llama, out, 2, 4, method="magnitude")["left_out_files"] == []


def test_a_broken_link_to_a_file_of_the_model_is_refused(llama, out):
    (llama / "tokenizer.json").unlink()
    (llama / "tokenizer.json").symlink_to("../../blobs/gone")
    with pytest.raises(FileNotFoundError, match=r"tokenizer\.json"):
        prune_checkpoint(llama, out, 2, 4, method="magnitude")


@pytest.mark.parametrize(
    "name",
    [
        "params.json",
        "1_Baseline/model.safetensors",
        "my_tokenizer/vocab.txt",
        "adapter_model.safetensors.bak",
    ],
)
def test_force_keeps_what_only_looks_like_a_part_of_a_model(llama, out, name):
    put(out, {name: "mine"})
    prune_checkpoint(llama, out, 2, 4, method="magnitude", force=True)
    assert (out / name).read_text() == "mine"


def test_force_removes_older_shards_of_any_name(llama, tmp_path):
    out = save_sharded(tmp_path / "out")
    prune_checkpoint(llama, out, 2, 4, method="magnitude", force=True)
    assert contents(out).keys() == {*contents(llama), "nmsparse.json"}


def test_force_leaves_the_new_model_alone_with_the_users_own_files(llama, out, tmp_path):
    save_model(out, make_model("llama"), chat=True, max_shard_size="30kB")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(make_model("llama"), config).save_pretrained(out)
    mine = dict.fromkeys(["notes.txt", "my_vocabulary.txt", "backup/model.safetensors", "README.md"], "mine")
    put(out, mine | {"pytorch_model.bin": "stale", "modules.json": "[]", "1_Pooling/config.json": "{}"})
    prune_checkpoint(llama, out, 2, 4, method="magnitude", force=True)
    prune_checkpoint(llama, tmp_path / "fresh", 2, 4, method="magnitude")
    assert contents(out) == contents(tmp_path / "fresh") | dict.fromkeys(mine, b"mine")


def test_force_removes_what_an_earlier_job_wrote_unless_it_was_changed(llama, out, tmp_path):
    source = save_sharded(tmp_path / "sharded")
    put(source, {"LICENSE": "old", "README.md": "old"})
    prune_checkpoint(source, out, 2, 4)
    put(out, {"README.md": "mine"})
    prune_checkpoint(llama, out, 2, 4, method="magnitude", force=True)
    assert contents(out).keys() == {*contents(llama), "nmsparse.json", "README.md"}


def test_errors_are_shown_unsquared_and_stored_squared(tmp_path, out, capsys):
    source = save_model(tmp_path / "in", make_model("bert", transformers.AutoModel))
    put(tmp_path, {"text.txt": make_text()})
    options = ["--pattern=2:4", "--calibration", str(tmp_path / "text.txt"), "--windows=4"]
    assert main(["prune", str(source), str(out), *options]) == 0
    report, shown = stored_report(out), capsys.readouterr().out
    assert f" {report['divergence']['output_error'] ** 0.5:.1%} from the dense model" in shown
    assert f"worst {max(entry['reconstruction_error'] for entry in report['pruned']) ** 0.5:.1%} in" in shown


@pytest.mark.parametrize(
    ("glob", "count"),
    [("*embed*", 2), ("*embedding*", 2), ("*pos*", 1), ("*pool*", 1), ("*e*", 6), ("*dense", 3)],
)
def test_a_glob_asks_for_a_tensor_by_a_part_of_its_word(tmp_path, out, glob, count):
    source = save_model(tmp_path / "in", make_model("bert", transformers.AutoModel, num_hidden_layers=1))
    report = prune_checkpoint(source, out, 2, 4, method="magnitude", include=glob, dry_run=True)
    names = [entry["name"] for entry in report["pruned"]]
    assert len(names) == count
    assert ("embeddings.position_embeddings.weight" in names) == glob.startswith(("*emb", "*pos"))


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_job_ends_where_an_open_file_cannot_be_removed(tmp_path, out, monkeypatch, is_refused):
    def unlink(path, *, dir_fd=None):
        target = os.stat(path, dir_fd=dir_fd, follow_symlinks=False)
        if any(os.path.samestat(target, os.fstat(file.fd)) for file in psutil.Process().open_files()):
            raise PermissionError(f"{path} is in use")
        remove(path, dir_fd=dir_fd)

    def refuse(*_):
        raise ValueError("no work is done yet")

    remove, source = os.unlink, save_sharded(tmp_path / "in")
    monkeypatch.setattr(os, "unlink", unlink)
    if is_refused:
        with pytest.raises(ValueError, match="no work"):
            prune_checkpoint(source, out, 2, 4, on_step=refuse)
        assert not out.exists()
    else:
        prune_checkpoint(source, out, 2, 4)
        assert {path.name for path in out.iterdir()} == {*contents(source), "nmsparse.json"}
        assert all(check_checkpoint(out, 2, 4).values())


def test_a_lock_that_a_kill_left_behind_does_not_make_a_folder_unfinished(tmp_path, out):
    prune_checkpoint(save_sharded(tmp_path / "in"), out, 2, 4, packed=True)
    put(out, {"nmsparse-unfinished/lock": ""})
    assert unpack_checkpoint(out, tmp_path / "dense")["left_out_files"] == []
    assert len(stored_tensors(tmp_path / "dense")) == 9
