"""Training the kept weights toward the dense model's predictions, with the masks fixed."""

import time
from collections.abc import Callable, Collection, Mapping

import torch
from torch import nn

from ...pruning.layer import Pruned
from ...torch._overrides import State, holding, replaced, widen
from ..data.corpus import WINDOWS_PER_STEP
from ..memory import WIDE, Need, wide_bytes
from ..store import Arrays, Store
from ..trace.runner import Runner
from .pruner import narrow

# Adam's first rate for each tensor, as a share of its root mean square: models differ tenfold in that.
_RELATIVE_RATE = 5e-4
_BETAS = 0.9, 0.95
_LARGEST_GRADIENT = 1.0
_SECONDS_BETWEEN_SAVES = 120
_KEY = "distillation"
_MOMENTS = "exp_avg", "exp_avg_sq"
# What a block keeps of one token for its backward pass, in hidden states.
_ACTIVATIONS_PER_BLOCK = 20


def distillation_need(runner: Runner, names: Collection[str], length: int) -> Need:
    """The dense model; each pruned weight with its mask, gradient and two moments; one step's activations."""
    tensors = runner.in_blocks
    table, trained = runner.model.get_input_embeddings().weight, wide_bytes(tensors[name] for name in names)
    per_token = _ACTIVATIONS_PER_BLOCK * len(runner.blocks) * table.shape[1] + 4 * len(table)
    floor = wide_bytes([*tensors.values(), table]) + 4 * trained + trained // WIDE
    floor += WIDE * WINDOWS_PER_STEP * length * per_token
    advice = "leave it out, and calibration holds one block at a time"
    return Need("distillation, which holds the whole model,", floor, runner.device, advice)


def distill(
    runner: Runner,
    pruned: Mapping[str, Pruned],
    windows: torch.Tensor,
    steps: int,
    store: Store,
    on_step: Callable[[int, int], None],
) -> State:
    """The weights after `steps` steps, each in its own dtype. The runner has the dense model."""
    with distillation_need(runner, pruned, windows.shape[1]).met(), runner.outside(wide=True):
        weights = {
            name: widen(each.weights, runner.device).clone().requires_grad_() for name, each in pruned.items()
        }
        masks = {name: each.mask.to(runner.device) for name, each in pruned.items()}
        trainer = _Trainer(runner, weights, masks, steps)
        done, saved_at = trainer.restore(store.load(_KEY)), time.monotonic()
        on_step(done, steps)
        for step, batch in enumerate(_order(len(windows), steps)[done:], done + 1):
            trainer.step(windows[batch], step)
            if step == steps or time.monotonic() - saved_at >= _SECONDS_BETWEEN_SAVES:
                store.save(_KEY, trainer.state(step))
                saved_at = time.monotonic()
            on_step(step, steps)
        return {name: narrow(w.detach(), pruned[name].weights.dtype) for name, w in weights.items()}


def _order(count: int, steps: int) -> torch.Tensor:
    """Each step's windows: all of them in a random order, and then again."""
    generator, needed = torch.Generator().manual_seed(0), steps * WINDOWS_PER_STEP
    rounds = [torch.randperm(count, generator=generator) for _ in range(-(-needed // count))]
    return torch.cat(rounds)[:needed].view(steps, WINDOWS_PER_STEP)


class _Trainer:
    def __init__(self, runner: Runner, weights: State, masks: State, steps: int) -> None:
        self._runner, self._weights, self._masks, self._steps = runner, weights, masks, steps
        self._teacher = runner.load_blocks()
        self._student = replaced(self._teacher, weights)
        self._rates = [_RELATIVE_RATE * float(self._teacher[name].square().mean().sqrt()) for name in weights]
        self._optimizer = torch.optim.Adam(
            [{"params": [w]} for w in weights.values()], betas=_BETAS, fused=True
        )
        for weight in weights.values():
            weight.grad = torch.zeros_like(weight)  # an expert may get no token in a step

    def step(self, tokens: torch.Tensor, number: int) -> None:
        runner = self._runner
        with holding(runner.model, self._teacher):
            targets = runner.call(tokens).logits.flatten(0, 1).softmax(-1)
        with holding(runner.model, self._student), torch.enable_grad():
            # The cross-entropy differs from the KL divergence by a constant.
            nn.functional.cross_entropy(runner.call(tokens).logits.flatten(0, 1), targets).backward()
        for name, weight in self._weights.items():
            weight.grad.mul_(self._masks[name])
        if not nn.utils.clip_grad_norm_(self._weights.values(), _LARGEST_GRADIENT).isfinite():
            raise ValueError(f"the gradient is not finite at step {number} of the distillation; leave it out")
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * (1 - (number - 1) / self._steps)
        self._optimizer.step()
        self._optimizer.zero_grad(set_to_none=False)

    def state(self, done: int) -> Arrays:
        tensors = {"done": torch.tensor(done)}
        for name, weight in self._weights.items():
            tensors[name] = weight.detach()
            tensors |= {f"{name}:{moment}": self._optimizer.state[weight][moment] for moment in _MOMENTS}
        return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}

    def restore(self, state: Arrays | None) -> int:
        """Returns the number of steps done."""
        if state is None:
            return 0
        done = int(state.pop("done"))
        for name, weight in self._weights.items():
            weight.copy_(torch.from_numpy(state.pop(name)))
            self._optimizer.state[weight] = {"step": weight.new_tensor(done)} | {
                moment: torch.from_numpy(state.pop(f"{name}:{moment}")).to(weight.device)
                for moment in _MOMENTS
            }
        return done
