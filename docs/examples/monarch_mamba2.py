"""Train transformers' Mamba-2 on the bytes of a file, with Monarch projections and a warm start.

python -m docs.examples.monarch_mamba2 TEXT_FILE OUTPUT_FOLDER
"""

import sys
from pathlib import Path

import torch
from transformers import Mamba2Config, Mamba2ForCausalLM, Trainer, TrainingArguments

import nmsparse.torch as nmt
from nmsparse.transformers import AdvanceCallback


def main(text_file: str, folder: str, steps: int = 200, width: int = 256, length: int = 64) -> float:
    sizes = {"hidden_size": width, "num_heads": 16, "head_dim": width // 8, "state_size": 16, "n_groups": 1}
    model = Mamba2ForCausalLM(Mamba2Config(vocab_size=256, num_hidden_layers=2, chunk_size=16, **sizes))
    print(nmt.swap_linear_layers(model, nmt.MonarchLinear.from_dense))
    nmt.warm_start(model, steps // 2)
    optimizer = torch.optim.AdamW(nmt.parameter_groups(model, lr=3e-3))

    tokens = torch.tensor(list(Path(text_file).read_bytes()))
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, length, length)]
    arguments = TrainingArguments(folder, max_steps=steps, save_strategy="no")
    callbacks = [AdvanceCallback()]
    Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None), callbacks=callbacks).train()
    model.save_pretrained(folder)

    row = tokens[None, :length]
    return Mamba2ForCausalLM.from_pretrained(folder)(row, labels=row).loss.item()


if __name__ == "__main__":
    print(f"loss of the reloaded model on the first row: {main(*sys.argv[1:]):.3f}")
