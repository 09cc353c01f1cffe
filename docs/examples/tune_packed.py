"""Prune a language model, fine-tune it packed with Trainer, save it, load it and generate.

python -m docs.examples.tune_packed HuggingFaceTB/SmolLM2-135M TEXT_FILE OUTPUT_FOLDER
"""

import sys
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import nmsparse as nm
import nmsparse.torch as nmt
import nmsparse.transformers  # save_pretrained and from_pretrained now know our layers


def main(name: str, text_file: str, folder: str, steps: int = 100, length: int = 128) -> str:
    tokenizer, text = AutoTokenizer.from_pretrained(name), Path(text_file).read_text("utf-8")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    nm.prune_model(model, tokenizer, text, 8, 16, window_length=length)
    nmt.swap_linear_layers(model, partial(nmt.PackedLinear.from_dense, n=8, m=16))

    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, length, length)]
    arguments = TrainingArguments(folder, max_steps=steps, learning_rate=1e-4, save_strategy="no")
    Trainer(model, arguments, train_dataset=rows).train()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    loaded = AutoModelForCausalLM.from_pretrained(folder)
    return tokenizer.decode(loaded.generate(tokens[None, :8], max_new_tokens=20, no_repeat_ngram_size=2)[0])


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
