"""What `prune_checkpoint` was asked for, and the defaults that depend on the source."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

from ..._calibration.options import Options
from ..._core.name_filter import as_globs
from ..._core.scheme import Scheme
from ...pruning.pruner import Pruner, choose_pruner
from ..read.source import Checkpoint

_CHOICES = (
    "with no --method, a model calibrates itself; the other choices are --calibration TEXT, "
    "nmsparse.torch.prune_module for a model that reads no text, and --method magnitude, which can ruin it"
)


@dataclass(frozen=True)
class Settings:
    """The arguments that say how to prune. `is_implied` means that self-calibration is only the default."""

    scheme: Scheme
    method: str | None
    solver: str
    options: Options
    packed: bool
    include: Sequence[str]
    exclude: Sequence[str]
    convolutions: bool
    calibration: str | os.PathLike[str] | None
    evaluation: str | os.PathLike[str] | None
    text_field: str | None
    executor: Executor | None
    is_implied: bool = False

    def __post_init__(self) -> None:
        """What is wrong for any source is refused before a download."""
        choose_pruner(self.method, self.solver, self.scheme, "", is_calibrated=True)
        if self.is_calibrated and self.method == "magnitude":
            raise ValueError(
                "magnitude pruning uses no calibration text; drop the text or choose another method"
            )
        if self.text_field is not None and self.calibration is None and self.evaluation is None:
            raise ValueError("a text field needs calibration or evaluation text to read it from")

    @property
    def is_calibrated(self) -> bool:
        return self.calibration is not None or self.options.self_calibration

    @property
    def pruner(self) -> Pruner:
        return choose_pruner(
            self.method, self.solver, self.scheme, "calibration text", is_calibrated=self.is_calibrated
        )

    def for_source(self, source: Checkpoint) -> Self:
        """Magnitude is the default only for bare tensors, since it ruins most models."""
        if self.is_calibrated:
            return self
        if source.is_model and self.method != "magnitude":
            return replace(self, options=self.options._replace(self_calibration=True), is_implied=True)
        if source.is_part_of_model and self.method is None:
            raise ValueError(
                f"{source.path} is one file of a model; name its folder to calibrate the model, or pass "
                "--method magnitude, which can ruin it"
            )
        if self.options.distill:
            raise ValueError("distillation needs calibration text or self-calibration to train on")
        if (self.options.windows, self.options.window_length) != (None, None):
            raise ValueError("the number and length of calibration windows need calibration text")
        return self

    @contextmanager
    def naming_choices(self) -> Iterator[None]:
        """If the default cannot be done, the error says what can."""
        try:
            yield
        except (ValueError, ModuleNotFoundError) as error:
            if not self.is_implied:
                raise
            if isinstance(error, ModuleNotFoundError):
                raise ModuleNotFoundError(f"{error}; {_CHOICES}", name=error.name) from error
            raise ValueError(f"{error}; {_CHOICES}") from error

    def as_reported(self) -> dict[str, Any]:
        pattern = self.scheme.to_dict()
        if_set = {"ordinary": not pattern.pop("transposable"), "packed": bool(self.packed)}
        globs = {"include": as_globs(self.include), "exclude": as_globs(self.exclude)}
        always = {**pattern, **self.pruner._asdict(), **globs, "convolutions": self.convolutions}
        return always | {
            key: value for key, value in [*if_set.items(), ("distill", self.options.distill)] if value
        }
