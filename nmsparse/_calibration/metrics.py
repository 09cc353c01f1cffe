"""What pruning has cost: perplexity, the divergence from the dense model, and what the model then writes."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from ..torch._overrides import holding
from .data.prompts import chat_prompt
from .data.windows import window_length
from .memory import Need, spare_memory, wide_bytes
from .trace.runner import Refusal, Runner

_QUESTION = "What is the capital of France?"
_PROMPT_TOKENS, _CONTINUATION_TOKENS = 16, 16


def perplexity(runner: Runner, windows: torch.Tensor) -> float:
    """exp of the mean loss of predicting each token of each window but the first."""
    losses = []
    with Need("perplexity", 0, runner.device, "leave out the evaluation").met(), runner.outside():
        for tokens in runner.batches(windows):
            logits = runner.forward(tokens).logits
            if (largest := int(tokens.max())) >= logits.shape[-1]:
                raise Refusal(
                    f"the text has token {largest}, but the model predicts only {logits.shape[-1]} tokens"
                )
            losses += [
                nn.functional.cross_entropy(window_logits[:-1], window[1:])
                for window, window_logits in zip(tokens.to(runner.device), logits, strict=True)
            ]
    return float(torch.stack(losses).double().mean().exp())


def divergence(dense: Runner, pruned: Runner, windows: torch.Tensor) -> dict[str, float]:
    """`kl`: the mean KL(dense ‖ pruned) of the predicted tokens, in nats. For a model that predicts none,
    `output_error`: the squared error of its output over the output's square.
    """
    predicts_tokens = dense.model.get_output_embeddings() is not None
    lost = whole = 0.0
    for window in windows.split(1):
        before, after = (_first_output(runner, window) for runner in (dense, pruned))
        if predicts_tokens:
            before, after = before.log_softmax(-1), after.log_softmax(-1)
            lost += float((before.exp() * (before - after)).masked_fill_(before.isneginf(), 0).sum())
            whole += before[..., 0].numel()
        else:
            lost += float((before - after).square().sum())
            whole += float(before.square().sum())
    return {"kl" if predicts_tokens else "output_error": max(lost, 0.0) / whole if whole else 0.0}


def continuations(dense: Runner, pruned: Runner, tokenizer: Any, window: torch.Tensor) -> dict[str, str]:
    """Each model's likeliest reply to a question if it has a chat template, or else to a window's start."""
    config = dense.model.config
    try:
        tokens, prompt = chat_prompt(tokenizer, _QUESTION), _QUESTION
    except Refusal:  # most often, there is no template
        tokens = []
    if not tokens or len(tokens) >= window_length(config, None, len(tokens) + 1):
        tokens = window[: min(_PROMPT_TOKENS, (len(window) + 1) // 2)].tolist()
        prompt = tokenizer.decode(tokens, skip_special_tokens=True)
    count = window_length(config, None, len(tokens) + _CONTINUATION_TOKENS) - len(tokens)
    own_ends = getattr(config.get_text_config(), "eos_token_id", None)
    ends = {tokenizer.eos_token_id, *(own_ends if isinstance(own_ends, list) else [own_ends])}
    texts = {"prompt": prompt}
    for when, runner in ("before", dense), ("after", pruned):
        texts[when] = tokenizer.decode(_continue(runner, tokens, count, ends), skip_special_tokens=True)
    return texts


def _continue(runner: Runner, prompt: list[int], count: int, ends: Collection[int | None]) -> list[int]:
    """With no cache of keys, so that the model runs just as it has been checked to."""
    written: list[int] = []
    fits = spare_memory(runner.device, wide_bytes(runner.in_blocks.values())) > 0
    forward = runner.call if fits else runner.forward
    with runner.outside(), holding(runner.model, runner.load_blocks() if fits else {}):
        while len(written) < count and not (written and written[-1] in ends):
            written.append(int(forward(torch.tensor([prompt + written])).logits[0, -1].argmax()))
    return written


def _first_output(runner: Runner, tokens: torch.Tensor) -> torch.Tensor:
    with runner.outside():
        output = runner.forward(tokens)
    return output["logits"] if "logits" in output else output[0]
