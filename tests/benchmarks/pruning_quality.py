"""What a language model is worth after pruning: the figures in docs/pruning.md.

    python -m tests.benchmarks.pruning_quality MODEL TEST_TEXT FOLDER [--speed] [OPTIONS OF nmsparse prune]

With options, the command first prunes MODEL into FOLDER, packed; without, FOLDER is measured as it is, and
may be MODEL itself. A chat model also gets the questions in questions.py. --speed times `generate` beside
MODEL's, and nothing else.
"""

import argparse
import resource
import statistics
import time
from pathlib import Path

import torch
import transformers

import nmsparse.transformers  # noqa: F401
from nmsparse import cli
from nmsparse._calibration.data.windows import evaluation_windows
from nmsparse._calibration.metrics import perplexity
from nmsparse.checkpoint.read.model import make_runner, open_model
from nmsparse.checkpoint.read.source import open_checkpoint
from tests.benchmarks import questions

NEW_TOKENS, ROUNDS = 16, 5


def load(name, dtype):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def measure_quality(folder, text):
    checkpoint = open_checkpoint(folder)
    stored = open_model(checkpoint)
    tokenizer, runner = (
        stored.load_tokenizer(),
        make_runner(stored, checkpoint.tensors, torch.device("cpu")),
    )
    print(f"size {sum(shard.path.stat().st_size for shard in checkpoint.shards) / 1e6:.0f} MB")
    print(f"perplexity {perplexity(runner, evaluation_windows(stored.model.config, tokenizer, text)):.2f}")
    if tokenizer.chat_template:
        replies = questions.replies(load(folder, torch.float32), tokenizer, questions.TEST)
        print(*(f"  {question} {reply!r}" for question, reply in replies.items()), sep="\n")
        print(f"right answers {questions.count_right(questions.TEST, replies)} of {len(replies)}")


def measure_speed(model, folder):
    models = {
        "packed": load(folder, "auto"),
        "bfloat16": load(model, torch.bfloat16),
        "float32": load(model, torch.float32),
    }
    rates = {name: [] for name in models}
    for _ in range(1 + ROUNDS):  # the first round compiles
        for name, each in models.items():
            start = time.perf_counter()
            each.generate(
                torch.tensor([[100]]), min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False
            )
            rates[name].append(NEW_TOKENS / (time.perf_counter() - start))
    packed, *dense = medians = [statistics.median(each[1:]) for each in rates.values()]
    print(*(f"{name} {rate:.1f} tokens/s" for name, rate in zip(models, medians, strict=True)), sep=", ")
    print(f"{packed / max(dense):.2f}x the faster dense model")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    for name in "model", "test", "folder":
        parser.add_argument(name)
    parser.add_argument("--speed", action="store_true")
    args, options = parser.parse_known_args()
    if options:
        start = time.perf_counter()
        assert cli.main(["prune", args.model, args.folder, "--packed", *options]) == 0
        usage = resource.getrusage(resource.RUSAGE_SELF)
        print(f"{time.perf_counter() - start:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} s of CPU time")
    if args.speed:
        measure_speed(args.model, args.folder)
    else:
        measure_quality(args.folder, Path(args.test).read_text("utf-8"))


if __name__ == "__main__":
    main()
