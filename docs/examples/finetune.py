"""Prune a Hugging Face language model and fine-tune it, with transposable masks and with Bi-NM.

    python -m docs.examples.finetune RESULTS.json distilbert/distilgpt2 TRAIN_TEXT TEST_TEXT

The start of TRAIN_TEXT calibrates the pruning, and its end is held out to pick the learning rate.
"""

import copy
import functools
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import nmsparse as nm
import nmsparse.torch as nmt

from .bi_nm import BiNMLinear
from .experiment import Splits, compare, evaluate, make_parser, next_token_rows

LAYERS = {"transposable": nmt.TransposableSparseLinear.from_dense, "bi-nm": BiNMLinear}
VALID_ROWS, TEST_ROWS = 8, 48


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).logits


def token_rows(tokenizer: Any, text: str, length: int) -> Tensor:
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    return next_token_rows(tokens.unfold(0, length + 1, length))


def shuffled(rows: Tensor) -> Tensor:
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def main(argv: list[str] | None = None) -> dict[str, Any]:
    parser = make_parser(__doc__, LAYERS, rates=[3e-5, 1e-4, 3e-4], sweep_steps=8, steps=60, batch=2)
    parser.set_defaults(arms=list(LAYERS))
    parser.add_argument("model")
    parser.add_argument("train_text", type=Path)
    parser.add_argument("test_text", type=Path)
    parser.add_argument("--pattern", nargs=2, type=int, default=[8, 16], metavar=("N", "M"))
    parser.add_argument("--method", default="sparsegpt", help="as in prune_model")
    parser.add_argument("--length", type=int, default=128, help="tokens in a row")
    args = parser.parse_args(argv)

    n, m = args.pattern
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    text, test_text = args.train_text.read_text("utf-8"), args.test_text.read_text("utf-8")
    rows, test = token_rows(tokenizer, text, args.length), token_rows(tokenizer, test_text, args.length)
    splits = Splits(shuffled(rows[:-VALID_ROWS]), rows[-VALID_ROWS:], shuffled(test)[:TEST_ROWS])

    @functools.lru_cache(maxsize=1)
    def pruned(arm: str) -> nn.Module:
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        nm.prune_model(model, tokenizer, text, n, m, method=args.method, transposable=arm == "transposable")
        nmt.swap_linear_layers(model, functools.partial(LAYERS[arm], n=n, m=m))
        model.get_input_embeddings().requires_grad_(False)
        loss = evaluate(Logits(model), splits.test, args.batch)["loss"]
        print(f"{arm}, before fine-tuning, test: perplexity {torch.tensor(loss).exp():.3f}", flush=True)
        return Logits(model)

    return compare(args, splits, lambda arm: copy.deepcopy(pruned(arm)))


if __name__ == "__main__":
    main()
