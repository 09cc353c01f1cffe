"""What pruning has cost: perplexity, the divergence from the dense model, and what the model then writes."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._hf.models import generate, is_causal
from ..torch._state import override_tensors
from .data.prompts import chat_prompt
from .data.windows import Frame, window_length
from .memory import MemoryNeed, spare_memory, wide_bytes
from .options import PROMPTS
from .trace.runner import Refusal, Runner, require_known_tokens

_CONTINUATION_TOKENS = 16


def compare(
    dense: Runner, pruned: Runner, tokenizer: Any, held_out: torch.Tensor, on_step: Callable[[int, int], None]
) -> dict[str, Any]:
    """The report's `divergence` and, for a causal model, its `continuation`."""
    fields: dict[str, Any] = {"divergence": None}
    on_step(0, 2)
    if len(held_out):
        moved = {key: finite(value) for key, value in divergence(dense, pruned, held_out).items()}
        fields["divergence"] = moved | {"windows": len(held_out), "window_length": held_out.shape[1]}
    on_step(1, 2)
    if is_causal(dense.model) and (texts := continuations(dense, pruned, tokenizer)):
        fields["continuation"] = texts
    on_step(2, 2)
    return fields


def finite(measure: float) -> float | None:
    """As JSON can hold it."""
    return measure if math.isfinite(measure) else None


def perplexity(runner: Runner, windows: torch.Tensor) -> float:
    """exp of the mean loss of predicting each token of each window but the first."""
    losses = []
    with MemoryNeed("perplexity", 0, runner.device, "leave out the evaluation").met(), runner.outside():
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


def continuations(dense: Runner, pruned: Runner, tokenizer: Any) -> dict[str, str] | None:
    """Each model's likeliest reply to a question if it has a chat template, or else to a sentence's start."""
    config, prompt = dense.model.config, PROMPTS[0]
    try:
        tokens = chat_prompt(tokenizer, prompt)
    except Refusal:  # most often, there is no template
        tokens = []
    if not tokens or len(tokens) >= window_length(config, None, len(tokens) + 1):
        prompt, context = PROMPTS[1], window_length(config, None, _CONTINUATION_TOKENS)
        tokens = Frame.of(tokenizer, context, is_closed=False).opening
        tokens = (tokens + tokenizer(prompt, add_special_tokens=False)["input_ids"])[:context]
    count = window_length(config, None, len(tokens) + _CONTINUATION_TOKENS) - len(tokens)
    own_ends = getattr(config.get_text_config(), "eos_token_id", None)
    ends = {tokenizer.eos_token_id, *(own_ends if isinstance(own_ends, list) else [own_ends])} - {None}
    try:
        replies = [_continue(runner, tokens, count, sorted(ends)) for runner in (dense, pruned)]
    except Exception:  # `generate` can need more than the forward that was checked; the job is sound anyway
        return None
    before, after = (tokenizer.decode(reply, skip_special_tokens=True) for reply in replies)
    return {"prompt": prompt, "before": before, "after": after}


def _continue(runner: Runner, prompt: list[int], count: int, ends: list[int]) -> list[int]:
    """With no cache of keys, so that the model runs just as it has been checked to."""
    tokens = torch.tensor([prompt], device=runner.device)
    require_known_tokens(tokens, runner.model)
    fits = spare_memory(runner.device, wide_bytes(runner.in_blocks.values())) > 0
    with (
        runner.outside(),
        override_tensors(runner.model, runner.load_blocks()) if fits else runner.block_by_block(),
    ):
        stops = {"eos_token_id": ends, "pad_token_id": ends[0]} if ends else {}
        return generate(runner.model, tokens, count, use_cache=False, **stops)[0, len(prompt) :].tolist()


def _first_output(runner: Runner, tokens: torch.Tensor) -> torch.Tensor:
    with runner.outside():
        output = runner.forward(tokens)
    return output["logits"] if "logits" in output else output[0]
