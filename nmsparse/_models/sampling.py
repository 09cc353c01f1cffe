"""Text that a model writes itself."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

from .holding import holding, seeded
from .memory import WIDE, Need, wide_bytes
from .runner import Refusal, Runner
from .store import Store

SAMPLES_AT_ONCE = 64

_TOP_K = 50
_COMMON_TOKENS = 8192  # most vocabularies start with their most frequent pieces
_PLACEHOLDER = "nmsparse0turn"


def chat_opening(tokenizer: Any) -> list[int]:
    """What the chat template puts before the user's first words; nothing if there is no template."""
    if not tokenizer.chat_template:
        return []
    before, found, _ = _as_chat(tokenizer, _PLACEHOLDER).partition(_PLACEHOLDER)
    if not found:
        raise ValueError("the model's chat template leaves out the user's words; calibrate on text")
    return tokenizer(before, add_special_tokens=False)["input_ids"]


def chat_prompt(tokenizer: Any, question: str) -> list[int]:
    """The question, up to where the model's reply starts."""
    return tokenizer(_as_chat(tokenizer, question, add_generation_prompt=True), add_special_tokens=False)[
        "input_ids"
    ]


def plain_openings(tokenizer: Any, opening: list[int], count: int, seed: int) -> torch.Tensor:
    """Each has one random ordinary token, so that they lead to different texts, and not into a chat."""
    special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    common = torch.tensor(
        [token for token in sorted(tokenizer.get_vocab().values()) if token not in special][:_COMMON_TOKENS]
    )
    chosen = common[torch.randint(len(common), (count,), generator=torch.Generator().manual_seed(seed))]
    return torch.tensor([[*opening, token] for token in chosen.tolist()])


def sampling_need(runner: Runner, length: int) -> Need:
    """The blocks, and beside them nothing less than the head and one batch of hidden states."""
    table = runner.model.get_input_embeddings().weight
    floor = wide_bytes([*runner.in_blocks.values(), table]) + WIDE * SAMPLES_AT_ONCE * length * table.shape[1]
    advice = "calibration on a text alone holds one block at a time"
    return Need("self-calibration, which holds the whole model,", floor, runner.device, advice)


def sample_batches(
    runner: Runner,
    openings: Mapping[int, torch.Tensor],
    length: int,
    store: Store,
    on_step: Callable[[int, int], None],
) -> dict[int, torch.Tensor]:
    """For each seed, windows that go on from its openings. A stored batch is not written again."""
    stored = {seed: store.load(f"samples-{seed}") for seed in openings}
    samples = {seed: torch.from_numpy(arrays["tokens"]) for seed, arrays in stored.items() if arrays}
    if missing := {seed: batch for seed, batch in openings.items() if seed not in samples}:
        done, total = 0, sum(len(batch) * (length - batch.shape[1]) for batch in missing.values())

        def on_tokens(count: int) -> None:
            nonlocal done
            on_step(done := done + count, total)

        with (
            sampling_need(runner, length).met(),
            runner.outside(wide=True),
            holding(runner.model, runner.load_blocks()),
        ):
            for seed, batch in missing.items():
                samples[seed] = _sample(runner, batch, length, seed, on_tokens)
                store.save(f"samples-{seed}", {"tokens": samples[seed].numpy()})
    return samples


def _sample(
    runner: Runner, openings: torch.Tensor, length: int, seed: int, on_tokens: Callable[[int], None]
) -> torch.Tensor:
    """Go on from each opening, past the end of a turn or a text, while the model holds all its tensors."""

    def choose(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Among the likeliest. The first is any of them, or nearly every chat would start with "Can you"."""
        top = scores.topk(min(_TOP_K, scores.shape[1]))
        is_first = tokens.shape[1] == openings.shape[1]
        odds = top.values.isfinite().float() if is_first else top.values.softmax(1)
        on_tokens(len(tokens))
        return torch.zeros_like(scores).scatter_(1, top.indices.gather(1, odds.multinomial(1)), 1.0)

    model, openings = runner.model, openings.to(runner.device)
    # `generate` fills in whatever is not set here from the model's own settings, which stop at a turn's end.
    writer = model.get_base_model() if hasattr(model, "get_base_model") else model
    own, writer.generation_config = writer.generation_config, transformers.GenerationConfig()
    try:
        with seeded(seed, runner.device):
            return writer.generate(
                input_ids=openings,
                attention_mask=torch.ones_like(openings),
                do_sample=False,
                max_new_tokens=length - openings.shape[1],
                use_cache=True,
                logits_processor=transformers.LogitsProcessorList([choose]),
            ).cpu()
    finally:
        writer.generation_config = own


def _as_chat(tokenizer: Any, words: str, **options: bool) -> str:
    try:
        return tokenizer.apply_chat_template([{"role": "user", "content": words}], tokenize=False, **options)
    except Exception as error:  # a template can raise anything
        raise Refusal(f"the model's chat template refuses a user's turn ({error})") from None
