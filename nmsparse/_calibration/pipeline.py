"""What a calibrated job on a Hugging Face model settles before its long work."""

from collections.abc import Mapping
from typing import Any

from .data.corpus import Corpus
from .data.sampling import sampling_need
from .fit.blockwise import calibration_need
from .fit.distillation import distillation_need
from .fit.pruner import Pruner
from .trace.replay import Outline, check_replay
from .trace.runner import Runner, block_of
from .trace.structure import find_places, find_stacks, is_causal
from .trace.weights import Weight, find_weights


class TextWeights:
    """The `weights` in the blocks that text runs through, and the `places` of experts and routers."""

    def __init__(self, model: Any, *, convolutions: bool) -> None:
        self.blocks = [name for stack in find_stacks(model) for name in stack]
        self.places = find_places(model)
        self.weights: dict[str, Weight] = {
            name: weight
            for name, weight in find_weights(model, self.places).items()
            if block_of(name, self.blocks) and (convolutions or not weight.is_convolution)
        }

    def why_unfit(self, name: str) -> str:
        if block_of(name, self.blocks):
            return "not a linear layer's or an expert's weight, so it cannot be calibrated"
        return "outside the main blocks, as a vision tower is"


def require_causal(model: Any, **is_asked: object) -> None:
    """Refuse the first of these options that is set, unless the model writes text."""
    if not is_causal(model) and (asked := [option for option, value in is_asked.items() if value]):
        raise ValueError(
            f"{asked[0].replace('_', '-')} needs a causal language model, which {type(model).__name__} is not"
        )


def rehearse(
    runner: Runner, corpus: Corpus, weights: Mapping[str, Weight], pruner: Pruner, steps: int
) -> Outline:
    """Refuse now what would fail later, for lack of memory or because the replay would be wrong."""
    need = calibration_need(runner, corpus.calibration_tokens, weights, pruner)
    if corpus.is_sampled:
        sampling_need(runner, corpus.length).require()
    if steps:
        distillation_need(runner, weights, corpus.length).require()
    with need.met():
        return check_replay(runner, corpus.probe())
