"""Perplexity of a language model after pruning: the figures in docs/pruning.md.

    python -m tests.benchmarks.pruning_perplexity MODEL CALIBRATION_TEXT TEST_TEXT RESULTS.json RUN...

A RUN is `dense` or METHOD/PATTERN[/OPTION], where OPTION is `ordinary`, a solver, or `unnormalised`
for Wanda's scores as published: sparsegpt/8:16, sparsegpt/2:4/ordinary, wanda/8:16/unnormalised.
Each result is saved as it arrives, and a run that the file already holds is not repeated.
"""

import argparse
import json
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import transformers

import nmsparse as nm
from nmsparse._models.causal_lm import linear_layers, perplexity
from nmsparse._models.runner import Runner, choose_device
from nmsparse._models.windows import evaluation_windows


def published_wanda_scores(xp, w, gram):
    return xp.abs(w) * xp.sqrt(xp.diagonal(gram))


def prune(model, tokenizer, text, method, pattern, option="exact"):
    n, m = map(int, pattern.split(":"))
    transposable = option != "ordinary"
    solver = "exact" if option in ("ordinary", "unnormalised") else option
    scores = mock.patch("nmsparse.pruning.layer.wanda_scores", published_wanda_scores)
    windows = 1 if method == "magnitude" else None  # its result does not depend on the text
    with scores if option == "unnormalised" else nullcontext():
        nm.prune_model(
            model,
            tokenizer,
            text,
            n,
            m,
            method=method,
            solver=solver,
            transposable=transposable,
            windows=windows,
        )
    for name, layer in linear_layers(model).items():
        assert layer.weight.count_nonzero() * m <= layer.weight.numel() * n, name
        assert not transposable or nm.is_transposable(layer.weight, n, m), name


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    for name in ("calibration", "test", "results"):
        parser.add_argument(name, type=Path)
    parser.add_argument("runs", nargs="+")
    args = parser.parse_args()

    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    for run in args.runs:
        key = f"{args.model} {run}"
        if key not in results:
            model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
            start = time.process_time()
            if run != "dense":
                prune(model, tokenizer, args.calibration.read_text("utf-8"), *run.split("/"))
            seconds = time.process_time() - start
            windows = evaluation_windows(model.config, tokenizer, args.test.read_text("utf-8"))
            results[key] = {
                "perplexity": perplexity(Runner(model, choose_device(None)), windows),
                "cpu_seconds": seconds,
            }
            args.results.write_text(json.dumps(results, indent=1))
        print(
            f"{key}: {results[key]['perplexity']:.2f}, pruned in {results[key]['cpu_seconds']:.0f} CPU s",
            flush=True,
        )


if __name__ == "__main__":
    main()
