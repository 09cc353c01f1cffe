"""Asking things of a model from transformers. That library is imported only to generate."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


def is_causal(model: Any) -> bool:
    """Whether a Hugging Face model predicts the next token of its input."""
    return model.can_generate() and not model.config.is_encoder_decoder


def require_causal(model: Any, **is_asked: object) -> None:
    """Refuse the first of these options that is set, unless the model writes text."""
    if not is_causal(model) and (asked := [option for option, value in is_asked.items() if value]):
        raise ValueError(
            f"{asked[0].replace('_', '-')} needs a causal language model, which {type(model).__name__} is not"
        )


def generate(model: Any, tokens: torch.Tensor, count: int, **settings: Any) -> torch.Tensor:
    """The tokens and up to `count` likeliest ones after them, whatever the model's own settings say."""
    import transformers

    # `generate` fills in whatever is not set here from those settings, which may sample or stop early.
    writer = model.get_base_model() if hasattr(model, "get_base_model") else model
    own, writer.generation_config = writer.generation_config, transformers.GenerationConfig()
    try:
        mask = torch.ones_like(tokens)
        return writer.generate(
            input_ids=tokens, attention_mask=mask, do_sample=False, max_new_tokens=count, **settings
        )
    finally:
        writer.generation_config = own


@contextmanager
def eager_experts(model: nn.Module) -> Iterator[None]:
    """Each expert of a mixture runs as a product of its own, and not in a grouped one."""
    configs = {
        id(config): config for module in model.modules() if (config := getattr(module, "config", None))
    }
    before = [
        (config, config._experts_implementation_internal)
        for config in configs.values()
        if hasattr(config, "_experts_implementation_internal")
    ]
    try:
        for config, _ in before:
            config._experts_implementation_internal = "eager"
        yield
    finally:
        for config, implementation in before:
            config._experts_implementation_internal = implementation
