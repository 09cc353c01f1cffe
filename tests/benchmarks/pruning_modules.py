"""The error of other models' outputs on held-out input at 8:16, calibrated and by magnitude: docs/pruning.md.

    python -m tests.benchmarks.pruning_modules encoder|encoder-decoder|translator CALIBRATION_TEXT TEST_TEXT
    python -m tests.benchmarks.pruning_modules speech FOLDER      of 16 kHz mono .wav files
    python -m tests.benchmarks.pruning_modules images FOLDER      of .jpg files

The first two go through the command. Every fourth file of a folder is held out.
"""

import copy
import sys
import tempfile
from pathlib import Path

import numpy as np
import scipy.io.wavfile
import torch
import transformers

import nmsparse as nm
from nmsparse.checkpoint import prune_checkpoint
from tests.benchmarks import questions

CROPS, SIDE = 4, 224
T5 = "google/flan-t5-small"


def compare(dense, calibrated, output):
    """Magnitude prunes just the weights that calibration did."""
    plain = copy.deepcopy(dense)
    for weight, pruned in zip(plain.parameters(), calibrated.parameters(), strict=True):
        if not weight.equal(pruned):
            matrices = weight.detach().movedim((0, 1), (-2, -1))
            matrices *= nm.transposable_mask(matrices, 8, 16)
    expected = output(dense)
    ours, theirs = (
        float((output(model) - expected).norm() / expected.norm()) for model in (calibrated, plain)
    )
    print(f"relative error {ours:.3f}, by magnitude {theirs:.3f}: {ours / theirs:.2f} of it")


def by_the_command(name, auto_class, text):
    with tempfile.TemporaryDirectory() as scratch:
        print(prune_checkpoint(name, scratch, 8, 16, calibration=text)["divergence"])
        return auto_class.from_pretrained(name), copy.deepcopy(auto_class.from_pretrained(scratch))


def sentences(path, count):
    return [line.split(" . ")[0] for line in Path(path).read_text("utf-8").splitlines() if " . " in line][
        :count
    ]


def centred(logits):
    """A constant added to all logits changes no prediction."""
    return logits - logits.mean(-1, keepdim=True)


def encoder(calibration, test):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        sentences(test, 100), padding=True, return_tensors="pt"
    )

    def embeddings(model):
        sums = (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(sums)

    compare(*by_the_command(name, transformers.AutoModel, calibration), embeddings)


def compare_replies(dense, calibrated, tokenizer, prompts):
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    written, ours = (model.generate(**inputs, max_new_tokens=20) for model in (dense, calibrated))
    is_text = written[:, 1:] != tokenizer.pad_token_id
    compare(
        dense,
        calibrated,
        lambda model: centred(model(**inputs, decoder_input_ids=written[:, :-1]).logits[is_text]),
    )
    for tokens in written, ours:
        print(tokenizer.batch_decode(tokens[::6], skip_special_tokens=True))


def to_german(texts):
    return [f"Translate to German: {each}" for each in texts]


def encoder_decoder(calibration, test):
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    models = by_the_command(T5, transformers.AutoModelForSeq2SeqLM, calibration)
    compare_replies(*models, tokenizer, sentences(test, 32))
    compare_replies(*models, tokenizer, [*list(questions.TEST)[::3], *to_german(sentences(test, 16))])


def translator(calibration, test):
    """Calibrated on the task itself: its prompts, and the dense model's replies."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    dense = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5)

    def batch(prompts):
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        replies = dense.generate(**inputs, max_new_tokens=24)[:, :-1]
        return {**inputs, "decoder_input_ids": replies, "use_cache": False}

    prompts = sorted(to_german(sentences(calibration, 640)), key=len)  # for little padding
    batches = [batch(prompts[start : start + 32]) for start in range(0, len(prompts), 32)]
    calibrated = copy.deepcopy(dense)
    nm.torch.prune_module(calibrated, batches, 8, 16)
    compare_replies(dense, calibrated, tokenizer, to_german(sentences(test, 32)))


def split(folder, pattern):
    paths = sorted(Path(folder).glob(pattern))
    return [path for number, path in enumerate(paths) if number % 4], paths[::4]


def speech(folder):
    name = "openai/whisper-tiny"
    processor, dense = (
        transformers.AutoProcessor.from_pretrained(name),
        transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name),
    )

    def transcribe(model, features):
        return model.generate(
            features, language="en", max_new_tokens=100, return_dict_in_generate=True
        ).sequences

    def batch(path):
        features = processor(
            scipy.io.wavfile.read(path)[1] / 2**15, sampling_rate=16000, return_tensors="pt"
        ).input_features
        return {"input_features": features, "decoder_input_ids": transcribe(dense, features)}

    batches, held_out = ([batch(path) for path in paths] for paths in split(folder, "*.wav"))
    calibrated = copy.deepcopy(dense)
    nm.torch.prune_module(calibrated, batches, 8, 16)
    compare(
        dense, calibrated, lambda model: torch.cat([centred(model(**each).logits[0]) for each in held_out])
    )
    for model in dense, calibrated:
        print(
            processor.batch_decode(transcribe(model, held_out[0]["input_features"]), skip_special_tokens=True)
        )


def images(folder):
    from PIL import Image

    rng = np.random.default_rng(0)

    def crops(path):
        image = Image.open(path).convert("RGB")
        for side in (rng.uniform(0.5, 1, CROPS) * min(image.size)).astype(int):
            left, top = (rng.integers(length - side + 1) for length in image.size)
            pixels = np.asarray(image.resize((SIDE, SIDE), box=(left, top, left + side, top + side))) / 255
            yield (
                torch.tensor((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float().movedim(-1, 0)
            )

    inputs, held_out = (
        torch.stack([crop for path in paths for crop in crops(path)]) for paths in split(folder, "*.jpg")
    )
    dense = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-18")
    calibrated = copy.deepcopy(dense)
    nm.torch.prune_module(calibrated, inputs.split(16), 8, 16)
    compare(dense, calibrated, lambda model: centred(model(held_out).logits))
    same = calibrated(held_out).logits.argmax(1) == dense(held_out).logits.argmax(1)
    print(f"calibrated on {len(inputs)} crops; the same top class for {int(same.sum())} of {len(same)}")


if __name__ == "__main__":
    kinds = {
        each.__name__.replace("_", "-"): each
        for each in (encoder, encoder_decoder, translator, speech, images)
    }
    if len(sys.argv) < 3 or sys.argv[1] not in kinds:
        sys.exit(__doc__)
    with torch.no_grad():
        kinds[sys.argv[1]](*sys.argv[2:])
