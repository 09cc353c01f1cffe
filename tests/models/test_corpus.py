"""The windows that a model writes itself, and their mix with a text's."""

import pytest
import torch

from nmsparse._models.corpus import Corpus
from nmsparse._models.runner import Runner
from nmsparse._models.store import Store
from tests.tiny_models import make_model, make_text, make_tokenizer

OPENING = [61, 62]  # of a chat, up to the user's words


def windows(text=None, chat=True, steps=0, model=None, length=12):
    model = model or make_model("llama")
    corpus = Corpus(model, make_tokenizer(chat), text, 16, length, True, steps)
    return corpus.windows(Runner(model, torch.device("cpu")), Store(), lambda *_: None), corpus.settings


@pytest.mark.parametrize(
    ("words", "chat", "mix"),
    [
        (0, True, (0, 12, 4)),
        (0, False, (0, 0, 16)),
        (500, True, (4, 12, 0)),
        (30, True, (2, 12, 2)),
        (500, False, (8, 0, 8)),
    ],
)
def test_the_mix_of_text_chats_and_plain_samples(words, chat, mix):
    text = make_text(words) if words else None
    found, settings = windows(text, chat)
    assert (found.calibration.shape, found.held_out.shape) == ((16, 12), (4, 12))
    assert (settings["windows"], settings["own_chats"], settings["own_texts"]) == (16, *mix[1:])
    assert (
        found.calibration[: mix[0]].flatten().tolist()
        == make_tokenizer()(text or "")["input_ids"][: 12 * mix[0]]
    )
    assert sum(window[:2] == OPENING for window in found.calibration.tolist()) == mix[1]
    assert len(torch.cat([found.calibration, found.held_out]).unique(dim=0)) == 20


def test_samples_are_seeded_and_leave_the_callers_state_alone():
    first, _ = windows()
    model = make_model("llama")
    model.generation_config.update(eos_token_id=list(range(64)), repetition_penalty=5.0)
    torch.manual_seed(7)
    state, settings = torch.get_rng_state(), model.generation_config.to_dict()
    longer, _ = windows(steps=20, model=model)
    assert longer.calibration.equal(first.calibration)
    assert longer.held_out.equal(first.held_out)
    assert len(torch.cat([longer.training, longer.held_out]).unique(dim=0)) == 2 * 20 + 4
    assert torch.get_rng_state().equal(state)
    assert (model.generation_config.to_dict(), model.training) == (settings, True)


@torch.no_grad()
def test_samples_follow_the_models_own_predictions():
    model = make_model("llama", initializer_range=0.6).eval()
    chats = windows(model=model, length=32)[0].calibration[:12]
    predictions = torch.distributions.Categorical(logits=model(chats).logits[:, 2:-1])
    assert float(-predictions.log_prob(chats[:, 3:]).mean()) == pytest.approx(
        float(predictions.entropy().mean()), abs=0.2
    )
    assert float(predictions.entropy().mean()) < 2  # far from the 4.2 of guessing


def test_a_window_that_the_opening_fills_is_refused():
    with pytest.raises(ValueError, match="opening takes 2 tokens"):
        windows(length=2)
