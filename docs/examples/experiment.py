"""The training loop, and the protocol that gives every arm the same batches and the same tuning."""

import argparse
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import nmsparse.torch as nmt

IGNORED = -100  # cross_entropy's mark for a position without a target
RISING_SHARE = 0.05  # of the steps, before the learning rate peaks


@dataclass(frozen=True)
class Splits:
    """Each is (rows, 2, time): the input tokens of a row, and its targets."""

    train: Tensor
    valid: Tensor
    test: Tensor


def next_token_rows(windows: Tensor) -> Tensor:
    return torch.stack([windows[:, :-1], windows[:, 1:]], dim=1)


def train(model: nn.Module, rows: Tensor, batch: int, steps: int, lr: float) -> list[float]:
    """Adam, with a rate that rises linearly and falls as a cosine. Returns the loss of each step."""
    optimizer = torch.optim.Adam(nmt.parameter_groups(model, lr), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / (RISING_SHARE * steps), math.cos(step / steps * math.pi / 2) ** 2),
    )
    losses = []
    for step in range(steps):
        inputs, targets = rows[torch.arange(step * batch, (step + 1) * batch) % len(rows)].long().unbind(1)
        loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        nmt.advance(model, optimizer)
        losses.append(round(loss.item(), 4))
    return losses


@torch.no_grad()
def evaluate(model: nn.Module, rows: Tensor, batch: int) -> dict[str, float]:
    loss = correct = count = 0.0
    for part in rows.split(batch):
        inputs, targets = part.long().unbind(1)
        logits = model(inputs)
        loss += F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum").item()
        correct += (logits.argmax(dim=-1) == targets).sum().item()
        count += (targets != IGNORED).sum().item()
    return {"loss": loss / count, "accuracy": correct / count}


def make_parser(description: str | None, arms: Any, **defaults: Any) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path, help="a JSON file; runs that it holds are not repeated")
    parser.add_argument("--arms", nargs="+", choices=arms)
    parser.add_argument("--rates", nargs="+", type=float, help="the learning rates to try")
    parser.add_argument("--sweep-steps", type=int, help="the length of the run that tries each rate")
    parser.add_argument("--steps", type=int, help="the length of the run at the best rate")
    parser.add_argument("--batch", type=int, help="rows in a step")
    parser.add_argument("--seed", type=int, default=0, help="for the initial weights")
    parser.set_defaults(**defaults)
    return parser


def compare(args: argparse.Namespace, splits: Splits, build: Callable[[str], nn.Module]) -> dict[str, Any]:
    """For each arm, pick a rate by validation loss, train afresh with it, and score the test split."""
    settings = {
        key: str(value) for key, value in vars(args).items() if key not in ("results", "arms", "rates")
    }
    results = json.loads(args.results.read_text()) if args.results.exists() else {"settings": settings}
    if results.get("settings") != settings:
        raise SystemExit(f"{args.results} holds runs with other settings; name a new file")
    runs, best = results.setdefault("runs", {}), results.setdefault("best", {})

    def run(arm: str, lr: float, steps: int, split: str) -> dict[str, Any]:
        name = f"{arm}, lr {lr:g}, {steps} steps, {split}"
        if name not in runs:
            torch.manual_seed(args.seed)
            model = build(arm)
            losses = train(model, splits.train, args.batch, steps, lr)
            runs[name] = evaluate(model, getattr(splits, split), args.batch) | {"lr": lr, "curve": losses}
            args.results.write_text(json.dumps(results))
        loss, accuracy = runs[name]["loss"], runs[name]["accuracy"]
        perplexity = torch.tensor(loss).exp()
        print(f"{name}: loss {loss:.4f}, perplexity {perplexity:.3f}, accuracy {accuracy:.4f}", flush=True)
        return runs[name]

    for arm in args.arms:
        losses = {lr: run(arm, lr, args.sweep_steps, "valid")["loss"] for lr in args.rates}
        lr = min(losses, key=lambda lr: math.inf if math.isnan(losses[lr]) else losses[lr])
        best[arm] = run(arm, lr, args.steps, "test")
        args.results.write_text(json.dumps(results))
    return best
