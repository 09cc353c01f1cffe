"""Cutting text into windows of tokens."""

import pytest
import tokenizers
import torch
import transformers

from nmsparse._calibration.data import windows as module
from nmsparse._calibration.data.corpus import Corpus
from nmsparse._calibration.data.windows import evaluation_windows, tokens_of
from nmsparse._calibration.options import Options
from nmsparse._calibration.snapshots import Snapshots
from tests.tiny_models import calibration_windows, make_text, make_tokenizer

TEXT, TOKENIZER = make_text(2600), make_tokenizer()
WINDOWS = torch.tensor(TOKENIZER(TEXT)["input_ids"][: 80 * 32]).reshape(80, 32)


def test_wide_models_get_more_windows_by_default():
    with pytest.raises(ValueError, match="160 windows of 256"):
        calibration_windows(TOKENIZER, TEXT, None, None, hidden_size=4096)


@pytest.mark.parametrize(("words", "count"), [(260, 32), (800, 100), (2600, 128)])
def test_the_default_is_as_many_windows_as_the_text_fills_up_to_128(words, count):
    assert calibration_windows(TOKENIZER, make_text(words), None, 8, hidden_size=16).shape == (count, 8)


def test_default_windows_are_drawn_from_eight_times_as_many_with_or_without_distillation():
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(hidden_size=32, num_hidden_layers=0))
    text = make_text(1200 * 8)
    places = {
        tuple(w): at for at, w in enumerate(torch.tensor(TOKENIZER(text)["input_ids"]).view(-1, 8).tolist())
    }
    plain, distilling = (
        Corpus(model, TOKENIZER, text, Options(None, 8, False, steps)).windows(None, Snapshots(), None)
        for steps in (0, 590)
    )
    drawn = [places[tuple(window)] for window in plain.calibration.tolist()]
    assert {at // 132 for at in drawn} == set(range(8))
    assert distilling.calibration.equal(plain.calibration)
    assert distilling.held_out.equal(plain.held_out)
    assert len(torch.cat([distilling.training, distilling.held_out]).unique(dim=0)) == 2 * 590 + 4


def test_every_window_has_the_tokenizers_special_tokens():
    tokenizer = marking_tokenizer()
    body = tokenizer(TEXT, add_special_tokens=False)["input_ids"]
    assert calibration_windows(tokenizer, TEXT, 3, 8).tolist() == [
        [0, *body[at : at + 7]] for at in (0, 7, 14)
    ]
    closed = calibration_windows(tokenizer, TEXT, 2, 8, model_class=transformers.LlamaModel)
    assert closed.tolist() == [[0, *body[at : at + 6], 1] for at in (0, 6)]
    assert set(evaluation_windows(transformers.LlamaConfig(), tokenizer, TEXT)[:, 0].tolist()) == {0}


def test_tokens_far_apart_are_found():
    windows = calibration_windows(TOKENIZER, TEXT.replace(" ", " " * 30), 80, 32)
    assert windows.equal(WINDOWS)


def test_a_short_evaluation_text_is_one_window():
    assert evaluation_windows(transformers.LlamaConfig(), TOKENIZER, "w1 w2 w3").tolist() == [[2, 3, 4]]
    with pytest.raises(ValueError, match="at least 2"):
        evaluation_windows(transformers.LlamaConfig(), TOKENIZER, "w1")


def marking_tokenizer():
    """It marks the start of a text, wraps it in special tokens, and splits words into several tokens."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<s>"))
    tokenizer.normalizer = tokenizers.normalizers.Prepend("^")
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=30, special_tokens=["<s>", "</s>"], show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def test_pieces_give_the_tokens_of_the_whole_text(monkeypatch):
    monkeypatch.setattr(module, "_PIECE_CHARACTERS", 100)
    tokenizer = marking_tokenizer()
    expected = tokenizer(TEXT[:1000])["input_ids"]
    assert list(tokens_of(tokenizer, TEXT[:1000])) == expected


def test_only_as_much_text_as_is_needed_is_tokenised_and_in_small_pieces():
    lengths = []

    def tokenizer(text, **options):
        lengths.append(len(text))
        return TOKENIZER(text, **options)

    calibration_windows(tokenizer, TEXT * 1000, 200, 256)
    assert max(lengths) < 70_000
    assert sum(lengths) < 300_000


def test_an_encoder_also_gets_short_windows_unless_their_length_is_given():
    tokenizer = marking_tokenizer()
    with torch.device("meta"):
        model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=0))

    def groups(length):
        corpus = Corpus(model, tokenizer, TEXT, Options(4, length, False, 0))
        return corpus.in_groups(corpus.windows(None, Snapshots(), None).calibration)

    (whole,), varied = groups(256), groups(None)
    assert [each.shape for each in varied] == [(1, 256), (4, 64), (8, 32), (18, 16)]
    for window, short in zip(whole, varied, strict=True):
        assert (set(short[:, 0].tolist()), set(short[:, -1].tolist())) == ({0}, {1})
        assert short[:, 1:-1].flatten().equal(window[1:][: short[:, 1:-1].numel()])


@pytest.mark.parametrize(
    "text",
    ["w1 " * 9000, "unknown words " * 9000, make_text(20) * 500, make_text(600) + "w1 " * 9000],
    ids=["one word", "unknown words", "one sentence", "mostly one word"],
)
def test_text_with_next_to_no_variety_is_refused(text):
    with pytest.raises(ValueError, match="the calibration text has next to no variety"):
        calibration_windows(TOKENIZER, text, 32, 256)
    with pytest.raises(ValueError, match="the evaluation text has next to no variety"):
        evaluation_windows(transformers.LlamaConfig(), TOKENIZER, text)


def test_windows_that_repeat_each_other_are_refused():
    with pytest.raises(ValueError, match="next to no variety"):
        calibration_windows(TOKENIZER, make_text(100) * 100, 32, 256)


def test_four_letters_in_any_order_have_variety():
    letters = torch.randint(4, (32 * 256,), generator=torch.Generator().manual_seed(0)).tolist()
    text = " ".join(f"w{letter}" for letter in letters)
    assert calibration_windows(TOKENIZER, text, 32, 256, vocab_size=8).shape == (32, 256)


def test_blank_text_is_refused_before_its_end():
    documents = iter([" " * 100_000] * 100)
    with pytest.raises(ValueError, match="nearly all blank"):
        list(tokens_of(TOKENIZER, documents))
    assert len(list(documents)) > 80
