"""Pruning a loaded language model. PyTorch and transformers are imported by the call."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from .._core.checks import check_pattern
from .._core.extras import needs_extra
from ..pruning.layer import Pruned, choose_method
from .phases import DISTILLING, SAMPLING, OnStep, check_steps, phase, weight_counter
from .store import Store


def prune_model(
    model: Any,
    tokenizer: Any,
    text: str | None,
    n: int,
    m: int,
    *,
    method: str = "sparsegpt",
    solver: str = "exact",
    transposable: bool = True,
    self_calibration: bool = False,
    distill: int = 0,
    windows: int | None = None,
    window_length: int | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    device: Any = None,
    on_step: OnStep | None = None,
) -> dict[str, float]:
    """Prune the linear layers and experts in the blocks of a Hugging Face text model, in place.

    The layers go through `prune_layer` in the order in which they run, and each makes up for the errors
    that those before it cause on `text`. Returns, for each pruned weight, the squared error of the layer's
    output over its square. The result's attribute ``left_dense`` has the reason for each matrix that was not
    pruned, and ``by_magnitude`` has the weights that too few tokens reached.

    Parameters
    ----------
    method, solver, transposable
        As in `prune_layer`.
    self_calibration
        A causal model writes its own calibration text, or most of it. `text` may then be None.
    distill
        Steps of training the kept weights toward the dense model's predictions, after pruning.
    windows, window_length
        By default 128 windows of 256 tokens, or ten tokens per hidden unit if that is more. A shorter
        text is used whole if it fills 32 windows and those ten tokens.
    include, exclude
        Globs on the weights' names, such as ``"mlp"`` or ``"layers.0"``.
    device
        Where each block is computed; by default the GPU if there is one. The model stays where it is.
    on_step
        Called as ``on_step(phase, done, total)``.
    """
    n, m = check_pattern(n, m)
    method, distill = choose_method(method, solver, "text", is_calibrated=True), check_steps(distill)
    if not isinstance(text, str) and not (text is None and self_calibration):
        advice = "pass self_calibration=True" if text is None else "join documents with newlines"
        raise TypeError(f"text must be a str, got {type(text).__name__}; {advice}")
    with needs_extra("llm", "prune_model"):
        from ..torch._overrides import choose_device
        from .choice import choose
        from .data.corpus import Corpus
        from .fit import distillation
        from .fit.blockwise import prune_blocks
        from .fit.pruner import Pruner
        from .pipeline import TextWeights, rehearse, require_causal
        from .trace.runner import Runner

    pruner, found = Pruner(n, m, method, solver, transposable), TextWeights(model, convolutions=False)
    require_causal(model, self_calibration=self_calibration, distillation=distill)
    weights, errors = choose(
        model, found.weights, found.places, pruner, include, exclude, found.why_unfit, blocks_only=True
    )
    corpus = Corpus(model, tokenizer, text, windows, window_length, self_calibration, distill)
    runner = Runner(model, choose_device(device))
    outline = rehearse(runner, corpus, weights, pruner, distill)
    tokens = corpus.windows(runner, Store(), phase(on_step, SAMPLING))

    # A weight stays dense for as long as it is aimed at: by the distillation, or by a block that shares it.
    waiting: dict[str, Pruned] = {}
    identities = {name: id(tensor) for name, tensor in runner.in_blocks.items()}
    uses = Counter(identities.values())

    def pruned_already(names: Collection[str]) -> dict[str, Any]:
        done = {identities[name]: each.weights for name, each in waiting.items()}
        return {name: done[identities[name]] for name in names if identities[name] in done}

    on_weight = weight_counter(on_step, len(weights))
    for _, results in prune_blocks(
        runner, outline, corpus.in_groups(tokens.calibration), weights, pruner, pruned_already, on_weight
    ):
        for name, result in results.items():
            errors.record(name, result)
            if distill or uses[identities[name]] > 1:
                waiting[name] = Pruned(result.weights.cpu(), result.mask.cpu())
            else:
                model.get_parameter(name).detach().copy_(result.weights)
    final = {name: each.weights for name, each in waiting.items()}
    if distill:
        final = distillation.distill(
            runner, waiting, tokens.training, distill, Store(), phase(on_step, DISTILLING)
        )
    for name, weight in final.items():
        model.get_parameter(name).detach().copy_(weight)
    errors.warn_of_magnitude()
    return errors
