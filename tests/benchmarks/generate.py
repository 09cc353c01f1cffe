"""`generate` on one sequence: a packed 8:16 model, loaded from its folder, beside the dense one."""

import statistics
import tempfile
import time
from functools import partial

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import nmsparse.torch as nmt
import nmsparse.transformers  # noqa: F401

N, M = 8, 16
PROMPT, NEW_TOKENS = 16, 16
SMOLLM = "HuggingFaceTB/SmolLM2-135M"
# The shapes of TinyLlama, which has 1.1B weights.
LLAMA = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}


def random_llama(sizes):
    """Its weights repeat one short random run, because drawing a billion takes longer than the benchmark."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=torch.bfloat16)
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    run = (torch.randn(1_000_003) * 0.02).bfloat16()
    for parameter in model.requires_grad_(False).parameters():
        for part in parameter.view(-1).split(len(run)):
            part.copy_(run[: len(part)] if parameter.ndim > 1 else 1)
    return model


def packed_copy(model, folder):
    """Prune the model in place, and load it again from a packed folder."""
    report = nmt.swap_linear_layers(model, partial(nmt.PackedLinear.from_dense, n=N, m=M))
    model.save_pretrained(folder)
    report.restore()
    return AutoModelForCausalLM.from_pretrained(folder)


def seconds_to_generate(model, tokens):
    prompt = torch.arange(3, 3 + PROMPT, device=model.device)[None]
    start = time.perf_counter()
    model.generate(
        prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, pad_token_id=0
    ).cpu()
    return time.perf_counter() - start


def compare(bench, name, dense, rounds):
    """Packed bfloat16 over the faster dense model, in speed, and over dense bfloat16, in bytes."""
    tokens, rounds = (2, 1) if bench.tiny else (NEW_TOKENS, rounds)
    with tempfile.TemporaryDirectory() as folder:
        models = {"packed": packed_copy(dense.eval(), folder), "bfloat16": dense}
        with torch.device("meta"):
            wide = AutoModelForCausalLM.from_config(dense.config, dtype=torch.float32)
        wide.load_state_dict({key: value.float() for key, value in dense.state_dict().items()}, assign=True)
        wide.model.rotary_emb = dense.model.rotary_emb
        wide.tie_weights()
        models["float32"] = wide.eval()
        for model in models.values():
            seconds_to_generate(model.to(bench.device), 2)
        turns = [
            {key: seconds_to_generate(model, tokens) for key, model in models.items()} for _ in range(rounds)
        ]
    seconds = {key: statistics.median(turn[key] for turn in turns) for key in models}
    sizes = {key: model.get_memory_footprint() for key, model in models.items()}
    for key in models:
        bench.report("generate", f"{name}, {key}", tokens_per_s=tokens / seconds[key], MB=sizes[key] / 1e6)
    return min(seconds["bfloat16"], seconds["float32"]) / seconds["packed"], sizes["packed"] / sizes[
        "bfloat16"
    ]


def run_llama(bench):
    speed, size = compare(bench, "Llama 1.1B", random_llama(TINY if bench.tiny else LLAMA), rounds=3)
    bench.target("generate, Llama 1.1B: packed over the faster dense", speed, at_least=1.3)
    bench.target("generate, Llama 1.1B: bytes over bfloat16's", size, at_most=0.7)


def run_smollm(bench):
    model = (
        random_llama(TINY)
        if bench.tiny
        else AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.bfloat16)
    )
    speed, _ = compare(bench, "SmolLM2-135M", model, rounds=7)
    bench.target("generate, SmolLM2-135M: packed over the faster dense", speed, at_least=1)
