"""Pruning a module's weights in the order in which they run, each making up for those before it."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ..memory import return_freed_memory
from ..trace.matmuls import ProductFinder
from ..trace.stages import Stage
from ..trace.weights import Piece, Weight
from .gram import Moments
from .pruner import PrunedWeight, Pruner, narrow
from .streams import Allowance, Stream, agree, tensors_in

# An expert with fewer tokens than this for each of its inputs is pruned by magnitude.
_FEWEST_TOKENS_PER_INPUT = 0.25


@dataclass
class _Progress:
    """How far a weight has been pruned."""

    mask: torch.Tensor
    is_calibrated: torch.Tensor
    inputs_axis: int | None
    is_reached: bool = False
    lost: float = 0.0
    whole: float = 0.0


class Calibrator:
    """Replaces `weights` in the stream `pruned` by pruned copies. `own(name)` gives one in its own dtype.

    Only a method that moves weights runs the dense stream. What too few inputs reach is pruned by
    magnitude, but with `leaves_unreached` a weight that none reaches stays dense and gets no result.
    """

    def __init__(
        self,
        weights: Mapping[str, Weight],
        pruner: Pruner,
        pruned: Stream,
        dense: Stream,
        own: Callable[[str], torch.Tensor],
        *,
        leaves_unreached: bool = False,
    ) -> None:
        self._weights, self._pruner, self._dense, self._pruned = weights, pruner, dense, pruned
        self._own, self._leaves_unreached = own, leaves_unreached
        self._dtypes = {name: own(name).dtype for name in weights}
        self._progress: dict[str, _Progress] = {}

    def run(
        self, model: nn.Module, allowance: int, on_weight: Callable[[str], None]
    ) -> dict[str, PrunedWeight]:
        """`allowance` is the memory for outputs that later stages would otherwise compute again."""
        survey, output = self._pruned.survey(self._finder(self._pruned))
        stages, can_check = survey.stages(self._weights), bool(tensors_in(output))
        del survey, output
        owners = {
            ".".join(name.split(".")[:end]) for name in self._weights for end in range(1, name.count(".") + 1)
        }
        modules = [model.get_submodule(name) for name in owners if can_check]
        self._prune_stages(stages, modules, allowance, on_weight)
        if not agree(self._pruned.output(0), self._pruned.output(0, afresh=True)):
            # Some submodule does more than return its output, so none may be skipped.
            self._pruned.replace({name: self._dense.tensors[name] for name in self._weights})
            self._prune_stages(stages, [], 0, on_weight)
        return {name: self._result(name) for name in self._weights if not self._stays_dense(name)}

    def _prune_stages(
        self, stages: list[Stage], modules: list[nn.Module], allowance: int, on_weight: Callable[[str], None]
    ) -> None:
        shared, self._progress = Allowance(allowance), {}
        for stream in self._dense, self._pruned:
            stream.remember(set(modules), shared)
        for stage in stages:
            gathered = self._gather(stage)
            return_freed_memory()
            for name in stage.names:
                weight, tensor = self._weights[name], self._dense.tensors[name]
                # Pages that are not written yet take no memory during the solve, which is the peak.
                self._pruned.replace({name: torch.empty_like(tensor)})
                is_calibrated = torch.zeros(weight.rows, dtype=torch.bool)
                mask = torch.empty_like(tensor, dtype=torch.bool)
                self._progress[name] = _Progress(mask, is_calibrated, weight.inputs_axis)
            while gathered:
                self._prune_calibrated(*gathered.popitem())
            for name in stage.names:
                if self._stays_dense(name):
                    self._pruned.replace({name: self._dense.tensors[name]})
                else:
                    for piece in self._uncalibrated(name):
                        self._prune([piece], None)
                on_weight(name)

    def _stays_dense(self, name: str) -> bool:
        """An expert that got no tokens is still one of a mixture that is pruned."""
        return self._leaves_unreached and not (self._progress[name].is_reached or self._weights[name].team)

    def _finder(self, stream: Stream) -> ProductFinder:
        unpruned = {name: weight for name, weight in self._weights.items() if name not in self._progress}
        return ProductFinder(unpruned, stream.tensors, self._pruner.m, self._pruner.transposable)

    def _gather(self, stage: Stage) -> dict[tuple[Piece, ...], Moments]:
        """The moments of each input in the stage, by the pieces that read it."""
        # Each model routes the tokens in its own way, so an expert's inputs have no dense counterparts.
        is_paired = self._pruner.moves_weights and not self._weights[stage.names[0]].team
        finders = {stream: self._finder(stream) for stream in (self._dense, self._pruned)}
        gathered: dict[tuple[Piece, ...], Moments] = {}
        for number in range(self._pruned.count):
            ours = self._pruned.tap(number, finders[self._pruned], stage)
            xs, residual = [None] * len(ours.inputs), None
            if is_paired:
                theirs = self._dense.tap(number, finders[self._dense], stage)
                if [(p, x.shape) for p, x in theirs.inputs] == [(p, z.shape) for p, z in ours.inputs]:
                    xs = [x for _, x in theirs.inputs]
                    if theirs.residual is not None and ours.residual is not None:
                        residual = theirs.residual - ours.residual
            for (piece, z), x in zip(ours.inputs, xs, strict=True):
                pieces = tuple(stage.together) or (piece,)
                if pieces not in gathered:
                    matrices = [each.read(self._dense.tensors[each.name]) for each in pieces]
                    w = torch.cat(matrices) if matrices[1:] else matrices[0]
                    gathered[pieces] = Moments(w, caps_tokens=self._pruner.moves_weights)
                gathered[pieces].add(z, x, residual)
        return gathered

    def _prune_calibrated(self, pieces: tuple[Piece, ...], moments: Moments) -> None:
        """Pieces with one input are pruned as one tall matrix, and so share the factorisation too."""
        first, progress = pieces[0], self._progress[pieces[0].name]
        for piece in pieces:
            self._progress[piece.name].is_reached = True
        if progress.inputs_axis is None:
            progress.inputs_axis = first.inputs_axis
        is_starved = moments.tokens < _FEWEST_TOKENS_PER_INPUT * moments.w.shape[1]
        is_crosswise = not self._pruner.transposable and first.inputs_axis != progress.inputs_axis
        if is_crosswise or (is_starved and self._weights[first.name].team):
            return
        self._prune(pieces, moments)
        for piece in pieces:
            before, after = (piece.read(stream.tensors[piece.name]) for stream in (self._dense, self._pruned))
            progress = self._progress[piece.name]
            progress.is_calibrated[piece.first : piece.stop] = True
            progress.lost += moments.energy(before - after)
            progress.whole += moments.energy(before)

    def _uncalibrated(self, name: str) -> Iterator[Piece]:
        progress, first = self._progress[name], 0
        inputs_axis = 1 if progress.inputs_axis is None else progress.inputs_axis
        for is_calibrated, rows in itertools.groupby(progress.is_calibrated.tolist()):
            stop = first + len(list(rows))
            if not is_calibrated:
                yield Piece(name, first, stop, inputs_axis, self._weights[name].is_convolution)
            first = stop

    def _prune(self, pieces: Sequence[Piece], moments: Moments | None) -> None:
        """Without moments, one piece by magnitude."""
        try:
            if moments is None:
                pruned = self._pruner.prune(pieces[0].read(self._dense.tensors[pieces[0].name]), None)
            elif self._pruner.moves_weights:
                pruned = moments.fit(self._pruner.prune)
            else:
                pruned = self._pruner.prune(moments.w, moments.gram())
        except ValueError as cause:
            raise ValueError(f"while pruning {', '.join(p.name for p in pieces)}: {cause}") from cause
        lengths = [len(piece.view(self._dense.tensors[piece.name])) for piece in pieces]
        for piece, weights, mask in zip(pieces, *(whole.split(lengths) for whole in pruned), strict=True):
            # Rounded now, so that later layers make up for that too.
            piece.write(self._pruned.tensors[piece.name], narrow(weights, self._dtypes[piece.name]))
            piece.write(self._progress[piece.name].mask, mask)

    def _result(self, name: str) -> PrunedWeight:
        progress, before, after = self._progress[name], self._dense.tensors[name], self._pruned.tensors[name]
        lost, whole = progress.lost, progress.whole
        if not progress.is_calibrated.any():  # all inputs count alike
            lost, whole = (float(w.double().square().sum()) for w in (before - after, before))
        if self._pruner.moves_weights:
            weights = after.to(self._dtypes[name])
        else:  # float64 has digits that `after` lacks
            weights = self._own(name).detach().to(after.device).masked_fill(~progress.mask, 0)
        return PrunedWeight(weights, progress.mask, lost / whole if whole else 0.0, ~progress.is_calibrated)
