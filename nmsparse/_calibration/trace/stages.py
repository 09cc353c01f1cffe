"""The order in which a module's weights are used, and what each of them reads."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...torch._compat import TorchDispatchMode, schema_of, tree_leaves, unsafe_view
from .matmuls import MatmulFinder, storage_of
from .weights import Piece, Weight

_aten = torch.ops.aten
_ADDITIONS = (_aten.add.Tensor, _aten.add_.Tensor)


@dataclass
class Stage:
    """Weights that are pruned together, after one run of each batch.

    `together` has their pieces if they are used once and on one input, so that the run can end there. If
    there is just one, its output then goes through `additions` sums, as into a residual stream. Other
    weights, such as experts, have any number of pieces and inputs.
    """

    names: list[str]
    together: list[Piece] = field(default_factory=list)
    additions: int = 0


def _touches(arguments: Any, tensor: torch.Tensor) -> list[torch.Tensor]:
    """The views of `tensor` among an operation's arguments."""
    storage = storage_of(tensor)
    return [t for t in tree_leaves(arguments) if isinstance(t, torch.Tensor) and storage_of(t) == storage]


class _Sum:
    """Follows a product's result for as long as the model only adds to it."""

    def __init__(self, result: torch.Tensor) -> None:
        self.value, self.additions, self.is_open = result, 0, True

    def follow(self, func: Any, args: Sequence[Any], kwargs: Any, result: Any) -> None:
        uses = _touches(args, self.value)
        if not uses or func.is_view or func is unsafe_view.default:
            return
        is_plain = func is _aten.clone.default or (func in _ADDITIONS and not kwargs)  # no `alpha`
        self.is_open = is_plain and len(uses) == 1 and all(map(self._is_laid_out_alike, (*uses, result)))
        if self.is_open:
            self.value, self.additions = result, self.additions + (func in _ADDITIONS)

    def _is_laid_out_alike(self, tensor: torch.Tensor) -> bool:
        return tensor.numel() == self.value.numel() and tensor.is_contiguous()


class Trace(TorchDispatchMode):
    """Watches one whole run, to find the stages."""

    def __init__(self, finder: MatmulFinder) -> None:
        super().__init__()
        self._finder = finder
        self._uses: list[tuple[Piece, bool]] = []  # and whether it has the input of the one before
        self._last_input: tuple[torch.Tensor, tuple[Any, ...]] | None = None
        self._sums: dict[Piece, _Sum] = {}
        self._additions: dict[Piece, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for piece, total in list(self._sums.items()):
            total.follow(func, args, kwargs, result)
            self._additions[piece] = total.additions
            if not total.is_open:
                del self._sums[piece]
        if schema_of(func).is_mutable and self._last_input and _touches(args[0], self._last_input[0]):
            self._last_input = None
        for piece, x, _, is_whole_result in self._finder.find(func, args):
            identity = x.data_ptr(), x.shape, x.stride()
            is_shared = self._last_input is not None and self._last_input[1] == identity
            self._uses.append((piece, is_shared and not piece.is_convolution))
            self._last_input = x, identity  # x is kept so that no other tensor gets its address
            if is_whole_result:
                self._sums[piece] = _Sum(result)
        return result

    def stages(self, weights: Mapping[str, Weight]) -> list[Stage]:
        """In the order of first use. Weights that this batch did not reach come last."""
        counts = Counter(piece.name for piece, _ in self._uses)
        stages: dict[str, Stage] = {}

        def join(name: str, key: str) -> None:
            if name not in (names := stages.setdefault(weights[name].expert_group or key, Stage([])).names):
                names.append(name)

        last = None
        for piece, is_shared in self._uses:
            weight = weights[piece.name]
            if counts[piece.name] > 1 or weight.expert_group or piece.stop - piece.first < weight.rows:
                join(piece.name, piece.name)
                last = None
            elif last and is_shared and weights[last.names[0]].scheme == weight.scheme:
                last.names.append(piece.name)
                last.together.append(piece)
                last.additions = 0
            else:
                last = stages[piece.name] = Stage([piece.name], [piece], self._additions.get(piece, 0))
        for name in (name for name in weights if not counts[name]):
            join(name, "")
        return list(stages.values())


class Stop(BaseException):
    """Ends a run that has shown what was wanted. The model's own `except Exception` lets it through."""


class Hook(TorchDispatchMode):
    """Takes from one run the `inputs` of a stage's pieces, and the `residual` that they add to.

    `is_before_weights` holds until the run's first product with any of the finder's weights.
    """

    def __init__(self, finder: MatmulFinder, stage: Stage) -> None:
        super().__init__()
        self._finder, self._stage, self.is_before_weights = finder, stage, True
        self._sum: _Sum | None = None
        self.inputs: list[tuple[Piece, torch.Tensor]] = []
        self.residual: torch.Tensor | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stage = self._stage
        for piece, x, unfold, is_whole_result in self._finder.find(func, args):
            self.is_before_weights = False
            if self._sum is None and piece.name in stage.names:
                self.inputs.append((piece, unfold(x)))
                if stage.additions and is_whole_result:  # with no product, the sum is the residual alone
                    self._sum = _Sum(x.new_zeros(len(x), args[-1].shape[1]))
                    return self._sum.value
                if stage.together:
                    raise Stop
        result = func(*args, **kwargs or {})
        if self._sum is not None:
            self._sum.follow(func, args, kwargs, result)
            if self._sum.additions == stage.additions:
                self.residual = self._sum.value.view(len(self.inputs[0][1]), -1)
            if self.residual is not None or not self._sum.is_open:
                raise Stop
        return result
