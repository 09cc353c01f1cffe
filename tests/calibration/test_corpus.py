"""The windows that a model writes itself, and their mix with a text's."""

from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers

from nmsparse._calibration.data import prompts, sampling
from nmsparse._calibration.data.corpus import Corpus
from nmsparse._calibration.options import Options
from nmsparse._calibration.snapshots import Snapshots
from nmsparse._calibration.trace.runner import Runner
from tests.tiny_models import make_model, make_text, make_tokenizer

OPENING = [61, 62]  # of a chat, up to the user's words


def windows(text=None, chat=True, steps=0, model=None, length=12):
    model = model or make_model("llama")
    tokenizer = make_tokenizer(chat)
    tokenizer.add_tokens(["w60"], special_tokens=True)
    corpus = Corpus(model, tokenizer, text, Options(16, length, True, steps))
    return corpus.windows(Runner(model, torch.device("cpu")), Snapshots(), lambda *_: None), corpus.settings


@pytest.mark.parametrize(
    ("words", "chat", "mix"),
    [
        (0, True, (0, 8, 4, 4)),
        (0, False, (0, 0, 0, 16)),
        (500, True, (4, 8, 4, 0)),
        (30, True, (2, 8, 4, 2)),
        (500, False, (8, 0, 0, 8)),
    ],
)
def test_the_mix_of_text_questions_chats_and_plain_samples(words, chat, mix):
    text = make_text(words) if words else None
    found, settings = windows(text, chat)
    assert (found.calibration.shape, found.held_out.shape) == ((16, 12), (4, 12))
    assert [settings[key] for key in ("windows", "own_questions", "own_chats", "own_texts")] == [16, *mix[1:]]
    assert (
        found.calibration[: mix[0]].flatten().tolist()
        == make_tokenizer()(text or "")["input_ids"][: 12 * mix[0]]
    )
    assert sum(window[:2] == OPENING for window in found.calibration.tolist()) == mix[1] + mix[2]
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
    training = windows(model=model, length=32, steps=24)[0].training
    chats = torch.cat([training[8:12], training[32:40]])
    predictions = torch.distributions.Categorical(logits=model(chats).logits[:, 2:-1])
    assert float(-predictions.log_prob(chats[:, 3:]).mean()) == pytest.approx(
        float(predictions.entropy().mean()), abs=0.2
    )
    assert float(predictions.entropy().mean()) < 2  # far from the 4.2 of guessing


@pytest.mark.parametrize("chat", [False, True])
def test_a_model_that_writes_one_token_over_and_over_is_refused(chat):
    model = make_model("llama", max_position_embeddings=256)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(5), 99))
    with pytest.raises(ValueError, match="the text that the model wrote has next to no variety"):
        windows(chat=chat, model=model, length=256)


def test_a_window_that_the_opening_fills_is_refused():
    with pytest.raises(ValueError, match="opening takes 2 tokens"):
        windows(length=2)


@pytest.mark.parametrize(
    ("drawn", "expected"),
    [
        ([1, 2, 9, 3, 4, 5], [7, 2, 9, 60, 61, 5]),
        ([1, 2, 0, 3, 4, 5], [7, 2, 60, 61, 4, 5]),
        ([1, 2, 3, 4, 5, 6, 9, 0], [7, 2, 3, 4, 60, 61, 9, 0]),
    ],
)
def test_a_question_ends_at_its_mark_at_the_end_of_the_turn_or_at_its_limit(drawn, expected):
    tokenizer = SimpleNamespace(decode=lambda tokens: " why?" if tokens == [9] else " so")
    piece = sampling._steering(tokenizer, {0}, [7], [60, 61], 4)
    next(piece)
    assert [piece.send(token) for token in drawn] == expected


def test_a_window_of_questions_is_one_chat_of_several_exchanges():
    tokenizer = make_tokenizer(chat=True)
    form = prompts.questions(tokenizer, OPENING)
    assert (form.separator, form.to_reply, form.pieces(148)) == ([62], [63], (3, 48))
    found = windows(model=make_model("llama", max_position_embeddings=148), length=148)[0].calibration[:8]
    assert (found[:, [1, 50, 99]] == 62).all()
    assert (torch.stack([found[:, at : at + 30] for at in (2, 51, 100)]) == 63).any(-1).all()


@pytest.mark.parametrize("guard", ["", "{{ raise_exception('one turn') if messages[1:] }}"])
def test_a_template_of_one_turn_still_gives_questions(guard):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = guard + "w60 w61 {{ messages[0].content }} w62"
    form = prompts.questions(tokenizer, OPENING)
    assert (form.separator, form.to_reply) == ([], [63])


def test_passages_start_with_names_that_are_whole_words():
    vocabulary = ["[UNK]", "a", "Rome", "river", "##Land", "The", "Nile"]
    pieces = tokenizers.Tokenizer(
        tokenizers.models.WordPiece({word: at for at, word in enumerate(vocabulary)})
    )
    pieces.pre_tokenizer, pieces.decoder = (
        tokenizers.pre_tokenizers.Whitespace(),
        tokenizers.decoders.Replace("##", ""),
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, unk_token="[UNK]")
    assert prompts.passages(tokenizer, []).starts == [[2], [6]]
