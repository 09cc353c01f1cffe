"""Cutting text into windows of tokens."""

import pytest
import tokenizers
import torch
import transformers

from nmsparse._models import windows as module
from nmsparse._models.windows import calibration_windows, evaluation_windows
from tests.tiny_models import make_model, make_text, make_tokenizer

TEXT, TOKENIZER = make_text(2600), make_tokenizer()
WINDOWS = torch.tensor(TOKENIZER(TEXT)["input_ids"][: 80 * 32]).reshape(80, 32)


def test_wide_models_get_more_windows_by_default():
    assert calibration_windows(make_model("llama").config, TOKENIZER, TEXT, None, None).shape == (32, 32)
    with pytest.raises(ValueError, match="160 windows of 256"):
        calibration_windows(transformers.LlamaConfig(hidden_size=4096), TOKENIZER, TEXT, None, None)


def test_tokens_far_apart_are_found():
    windows = calibration_windows(transformers.LlamaConfig(), TOKENIZER, TEXT.replace(" ", " " * 30), 80, 32)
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
    found = calibration_windows(transformers.LlamaConfig(), tokenizer, TEXT[:1000], 1, len(expected))
    assert found.tolist() == [expected]


def test_only_as_much_text_as_is_needed_is_tokenised_and_in_small_pieces():
    lengths = []

    def tokenizer(text, **options):
        lengths.append(len(text))
        return TOKENIZER(text, **options)

    calibration_windows(transformers.LlamaConfig(), tokenizer, TEXT * 1000, 200, 256)
    assert max(lengths) < 70_000
    assert sum(lengths) < 300_000
