"""Calibrated pruning from folder to folder."""

import json
import weakref

import peft
import pytest
import safetensors.torch
import torch
import transformers

import nmsparse as nm
from nmsparse._calibration import memory
from nmsparse._calibration.fit import distillation
from nmsparse.checkpoint import prune_checkpoint, unpack_checkpoint
from nmsparse.checkpoint.read import shards
from nmsparse.pruning.pruner import Pruner
from tests.tiny_models import contents, make_model, make_text, make_tokenizer, save_model, stored_tensors


@pytest.fixture
def prune(tmp_path):
    (tmp_path / "text.txt").write_text(make_text())

    def call(out="out", **options):
        options = {"calibration": tmp_path / "text.txt", "device": "cpu"} | options
        return prune_checkpoint(tmp_path / "in", tmp_path / out, 4, 8, **options)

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


@pytest.mark.parametrize(
    ("family", "auto_class", "settings"),
    [
        ("llama", transformers.AutoModelForCausalLM, {"tie_word_embeddings": True}),
        ("t5", transformers.AutoModelForSeq2SeqLM, {"d_ff": 48, "d_kv": 16, "num_decoder_layers": 1}),
    ],
)
@torch.no_grad()
def test_a_head_that_is_stored_apart_is_not_tied_whatever_the_configuration_says(
    tmp_path, prune, family, auto_class, settings
):
    model = make_model(family, auto_class, **settings, decoder_start_token_id=0)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    save_model(tmp_path / "in", model)
    report = prune(windows=8, window_length=32)
    held_out = torch.tensor(make_tokenizer()(make_text())["input_ids"][8 * 32 : 12 * 32]).reshape(4, 32)
    before = model.eval()(held_out, labels=held_out).logits.log_softmax(-1)
    nm.prune_model(model, make_tokenizer(), make_text(), 4, 8, windows=8, window_length=32, device="cpu")
    saved = auto_class.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=0)
    after = saved(held_out, labels=held_out).logits.log_softmax(-1)
    kl = (before.exp() * (before - after)).sum(-1).mean()
    assert report["divergence"]["kl"] == pytest.approx(float(kl), rel=1e-3)


def test_gpt2_as_first_published_has_no_prefix_and_keeps_its_buffers(tmp_path, prune):
    model = make_model("gpt2")
    tensors = model.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 32, 32).tril()}
    safetensors.torch.save_file(tensors, save_model(tmp_path / "in", model) / "model.safetensors")
    edit_config(tmp_path / "in", dtype="bfloat16")  # narrower than the file, and not to be believed
    errors = nm.prune_model(model, make_tokenizer(), make_text(), 4, 8, method="wanda", device="cpu")
    assert len(prune(method="wanda")["pruned"]) == len(errors) == 8
    saved = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(saved, tensors | model.transformer.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("packed", [False, True])
def test_an_interrupted_job_resumes_at_its_last_finished_block(tmp_path, prune, monkeypatch, packed):
    def interrupt(phase, done, total):
        if (phase, done) == ("Pruning", total - 2):
            raise KeyboardInterrupt

    save_model(tmp_path / "in", make_model("llama", num_hidden_layers=3).bfloat16())
    prune("whole", packed=packed)
    with pytest.raises(KeyboardInterrupt):
        prune(on_step=interrupt, packed=packed)
    calls, solve = [], Pruner.prune
    monkeypatch.setattr(Pruner, "prune", lambda *arguments: calls.append(1) or solve(*arguments))
    prune(packed=packed)
    assert len(calls) == 4  # the distinct inputs of one block
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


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
        (lambda folder: edit_config(folder, n_inner=16), r"has .*c_fc.weight with the shape \(32, 128\)"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "merge the adapter first"),
        (lambda folder: edit_config(folder, quantization_config={}), "is quantised"),
        (lambda folder: edit_config(folder, architectures=["Own"]), "'Own', which transformers cannot build"),
        (lambda folder: (folder.parent / "text.txt").write_text("w1 w2"), "has 2 tokens.* need 1,024"),
    ],
)
def test_what_cannot_be_calibrated_is_refused_before_anything_is_written(tmp_path, prune, damage, message):
    damage(save_model(tmp_path / "in", make_model("gpt2")))
    with pytest.raises(ValueError, match=message):
        prune()
    assert not (tmp_path / "out").exists()


def watch_reads(monkeypatch):
    """Returns a list that gets, at each read of a block's tensor, how many blocks' tensors are in memory."""
    read, alive, counts = shards.Entry.read, weakref.WeakValueDictionary(), []

    def watched(entry):
        array = read(entry)
        alive[entry.slot.name] = array if array.base is None else array.base
        counts.append(len({name.split(".")[2] for name in alive if ".layers." in name}))
        return array

    monkeypatch.setattr(shards.Entry, "read", watched)
    return counts


def test_blocks_are_read_one_at_a_time_and_only_by_a_job_with_work_to_do(tmp_path, prune, monkeypatch):
    save_model(tmp_path / "in", make_model("llama", num_hidden_layers=4))
    monkeypatch.setattr(memory, "_MODEST_HOST_MEMORY", 0)  # as it is beside a large model
    counts = watch_reads(monkeypatch)
    assert len(prune(dry_run=True)["pruned"]) == 28
    assert not counts
    report = prune(method="wanda", evaluation=tmp_path / "text.txt")
    assert max(counts) == 1
    assert report["transformers_consulted"]
    counts.clear()
    assert prune(method="wanda") == report
    assert not counts


def test_each_tensor_keeps_its_dtype(tmp_path, prune):
    model = make_model("llama")
    for block in model.model.layers:
        block.bfloat16().mlp.up_proj.float()
    save_model(tmp_path / "in", model)
    prune()
    nm.prune_model(model, make_tokenizer(), make_text(), 4, 8, device="cpu")
    saved = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(saved, dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize(("family", "transposable"), [("llama", True), ("gpt2", True), ("gpt2", False)])
def test_a_packed_result_has_the_dense_ones_weights_and_perplexity(tmp_path, prune, family, transposable):
    save_model(tmp_path / "in", make_model(family))
    options = {"evaluation": tmp_path / "text.txt", "transposable": transposable}
    dense, packed = prune("dense", **options), prune("packed", packed=True, **options)
    assert all(entry["packed"] for entry in packed["pruned"])
    assert packed["perplexity"] == pytest.approx(dense["perplexity"])
    unpack_checkpoint(tmp_path / "packed", tmp_path / "unpacked")
    assert stored_tensors(tmp_path / "unpacked") == stored_tensors(tmp_path / "dense")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {"num_local_experts": 4, "output_router_logits": True}),  # experts are fused on loading
        ("gpt_neox", {}),  # its head is renamed
        ("diffllama", {"num_key_value_heads": 2}),  # its constructor ignores the meta device
        ("gemma", {}),  # a tied head, and a buffer that no file holds
    ],
)
@torch.no_grad()
def test_a_model_read_block_by_block_is_the_one_that_transformers_loads(tmp_path, prune, family, settings):
    save_model(tmp_path / "in", make_model(family, **settings))
    result = prune(method="wanda", evaluation=tmp_path / "text.txt")["perplexity"]
    tokens = torch.tensor(make_tokenizer()(make_text())["input_ids"][: 24 * 32]).reshape(24, 32)
    for when, folder in ("before", "in"), ("after", "out"):
        logits = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)(tokens).logits
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
        assert result[when] == pytest.approx(float(loss.exp()), rel=1e-4)


def test_a_model_that_rewrites_its_weights_as_it_runs_is_refused(tmp_path, prune):
    save_model(tmp_path / "in", make_model("rwkv", rescale_every=1, context_length=32))
    with pytest.raises(ValueError, match=r"rewrites .*weight as it runs"):
        prune(window_length=8)


def test_a_job_that_runs_out_of_memory_leaves_the_destination_free(tmp_path, prune, monkeypatch):
    save_model(tmp_path / "in", make_model("llama"))
    monkeypatch.setattr(memory, "free_memory", lambda _: 150_000)
    with pytest.raises(MemoryError, match="needs at least"):
        prune()
    assert not (tmp_path / "out").exists()
    assert prune(windows=2)["pruned"]


def test_a_tokenizer_larger_than_the_embedding_is_refused_before_the_pruning(tmp_path, prune):
    save_model(tmp_path / "in", make_model("llama", vocab_size=48))
    with pytest.raises(ValueError, match="knows only 48 tokens"):
        prune_checkpoint(
            tmp_path / "in", tmp_path / "out", 2, 4, method="magnitude", evaluation=tmp_path / "text.txt"
        )
    assert not (tmp_path / "out").exists()


def test_an_adapter_beside_the_model_is_copied_so_that_the_output_loads(tmp_path):
    source = save_model(tmp_path / "in", make_model("llama"))
    config = peft.LoraConfig(r=8, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(make_model("llama"), config).save_pretrained(source)
    with pytest.warns(UserWarning, match="adapter .* is copied unpruned"):
        prune_checkpoint(source, tmp_path / "out", 2, 4, method="magnitude")
    layer = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").model.layers[0].self_attn.q_proj
    )
    assert nm.is_transposable(layer.base_layer.weight, 2, 4)
    assert layer.lora_B.default.weight.all()

    with pytest.raises(ValueError, match=r"cannot be packed; merge the adapter first"):
        prune_checkpoint(source, tmp_path / "other", 2, 4, packed=True)
    with pytest.raises(ValueError, match=r"no tensor is selected \(4: an adapter"):
        prune_checkpoint(source / "adapter_model.safetensors", tmp_path / "other", 2, 4, method="magnitude")
    (source / "adapter_model.safetensors").rename(source / "adapter_model.bin")
    with pytest.raises(ValueError, match=r"cannot be pruned; merge the adapter first"):
        prune_checkpoint(source, tmp_path / "other", 2, 4, method="magnitude")


def test_a_named_field_gives_the_tokens_of_the_plain_text(tmp_path, prune):
    save_model(tmp_path / "in", make_model("llama"))
    (tmp_path / "a.csv").write_text("id,body\n" + "".join(f"1,{line}\n" for line in make_text().splitlines()))
    options = {"calibration": tmp_path / "a.csv", "text_field": "body", "dry_run": True}
    report = prune_checkpoint(tmp_path / "in", tmp_path / "out", 4, 8, **options)
    assert report["settings"] == prune(dry_run=True)["settings"]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@torch.no_grad()
def test_the_report_says_what_was_lost(tmp_path, prune, monkeypatch):
    for module in "_calibration.metrics", "checkpoint.write.privacy":
        monkeypatch.setattr(f"nmsparse.{module}.PROMPTS", ("", "w3 w5 w1"))  # words that the model knows
    save_model(tmp_path / "in", make_model("llama"))
    report, tokenizer = prune(windows=8), make_tokenizer()
    held_out = torch.tensor(tokenizer(make_text())["input_ids"][8 * 32 : 12 * 32]).reshape(4, 32)
    models = {"before": load(tmp_path / "in"), "after": load(tmp_path / "out")}
    before, after = (
        torch.distributions.Categorical(logits=model(held_out).logits) for model in models.values()
    )
    kl = pytest.approx(float(torch.distributions.kl_divergence(before, after).mean()), rel=1e-3)
    assert report["divergence"] == {"kl": kl, "windows": 4, "window_length": 32}
    prompt = torch.tensor([tokenizer("w3 w5 w1")["input_ids"]])
    assert report["continuation"] == {"prompt": "w3 w5 w1"} | {
        when: tokenizer.decode(model.generate(prompt, max_new_tokens=16)[0, 3:], skip_special_tokens=True)
        for when, model in models.items()
    }
    assert report["continuation"]["before"]
    assert prune("all", windows=37)["divergence"] is None


def test_a_model_that_cannot_generate_is_pruned_all_the_same(tmp_path, prune, monkeypatch):
    save_model(tmp_path / "in", make_model("llama"))
    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate", lambda *_, **__: {}["a setting"])
    report = prune(windows=4)
    assert report["divergence"]["kl"] > 0
    assert "continuation" not in report


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    ("phase", "share"), [("Sampling", 0.9), ("Pruning", 0.9), ("Distilling", 0.5), ("Comparing", 0)]
)
def test_a_job_that_samples_and_distils_resumes_in_any_phase(tmp_path, prune, monkeypatch, phase, share):
    def kill(name, done, total):
        if name == phase and done >= share * total:
            raise Killed

    monkeypatch.setattr(distillation, "_SECONDS_BETWEEN_SAVES", 0)
    save_model(tmp_path / "in", make_model("llama").bfloat16(), chat=True)
    options = {"calibration": None, "self_calibration": True, "distill": 6, "windows": 8, "window_length": 16}
    whole, resumed = [], []
    prune("whole", on_step=lambda *step: whole.append(step), **options)
    with pytest.raises(Killed):
        prune(on_step=kill, **options)
    assert not (tmp_path / "out/config.json").exists()
    prune(on_step=lambda *step: resumed.append(step), **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert sum(step[0] == "Sampling" for step in resumed) < sum(step[0] == "Sampling" for step in whole)
    first_steps = [done for name, done, _ in resumed if name == "Distilling"][:1]
    assert first_steps == [{"Distilling": 3, "Comparing": 6}.get(phase, 0)]


def test_distillation_keeps_the_masks_and_lowers_the_divergence(tmp_path, prune):
    save_model(tmp_path / "in", make_model("llama"))
    options = {"windows": 4, "method": "wanda", "packed": True}
    plain, distilled = prune("plain", **options), prune(distill=40, **options)
    assert distilled["divergence"]["kl"] < 0.97 * plain["divergence"]["kl"]
    before, after = (stored_tensors(tmp_path / name) for name in ("plain", "out"))
    assert {name for name in before if before[name] != after[name]} == {e["name"] for e in plain["pruned"]}

    model = load(tmp_path / "in")
    nm.prune_model(
        model, make_tokenizer(), make_text(), 4, 8, windows=4, method="wanda", distill=40, device="cpu"
    )
    unpack_checkpoint(tmp_path / "out", tmp_path / "dense")
    torch.testing.assert_close(load(tmp_path / "dense").state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "work"), [({"distill": 5}, "distillation"), ({"self_calibration": True}, "self-calibration")]
)
def test_what_needs_the_whole_model_is_refused_before_any_weight_is_read(
    tmp_path, prune, monkeypatch, options, work
):
    save_model(tmp_path / "in", make_model("llama", num_hidden_layers=8))
    monkeypatch.setattr(memory, "free_memory", lambda _: 200_000)
    counts = watch_reads(monkeypatch)
    with pytest.raises(MemoryError, match=f"^{work}, which holds the whole model, needs at least"):
        prune(windows=2, **options)
    assert not counts
    assert not (tmp_path / "out").exists()
    assert prune(windows=2)["pruned"]


@pytest.mark.parametrize(
    ("family", "auto_class", "measure", "count"),
    [
        ("bert", transformers.AutoModel, "output_error", 12),
        ("t5", transformers.AutoModelForSeq2SeqLM, "kl", 32),
    ],
)
def test_encoders_and_encoder_decoders_are_calibrated_from_text(
    tmp_path, prune, family, auto_class, measure, count
):
    settings = {"d_ff": 48, "d_kv": 16, "num_decoder_layers": 2} if family == "t5" else {}
    save_model(tmp_path / "in", make_model(family, auto_class, **settings))
    calibrated, wanda = (
        prune(method, method=method, window_length=32, windows=32) for method in ("sparsegpt", "wanda")
    )
    assert len(calibrated["pruned"]) == count
    assert not any("by_magnitude" in entry for entry in calibrated["pruned"])
    assert calibrated["divergence"][measure] < 0.8 * wanda["divergence"][measure]
    assert "continuation" not in calibrated
    for options in {"self_calibration": True}, {"distill": 1}, {"evaluation": tmp_path / "text.txt"}:
        with pytest.raises(ValueError, match="needs a causal language model"):
            prune(window_length=32, **options)
