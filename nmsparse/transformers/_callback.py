"""Moving warm starts and masks on under ``Trainer``."""

from typing import Any

import transformers
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from .._hf.patching import patch
from ..torch import KSLinear, advance
from ..torch._compat import FSDP1_CHILD
from ..torch._mask import Mask
from ..torch._masked_layer import flip_rate_of


class AdvanceCallback(transformers.TrainerCallback):
    """Calls :func:`nmsparse.torch.advance` once after each optimiser step of a ``Trainer``.

    The schedules live in the model's state dict, so ``resume_from_checkpoint`` restores them. Only a
    checkpoint from after the end of warm starts and gradual pruning, and from the dense finish if there is
    one, can be the best. While masks are refreshed, the training loss is logged with their ``flip_rate``.

    Examples
    --------
    >>> trainer = Trainer(model, arguments, callbacks=[AdvanceCallback()])  # doctest: +SKIP
    """

    def __init__(self) -> None:
        self._trainer_makes_optimizer = True
        self._wrapper: DistributedDataParallel | None = None
        self._search: Any = None

    def on_init_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._trainer_makes_optimizer = parts["optimizer"] is None

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """``Trainer`` does not show its DDP wrapper to callbacks, so watch for its first call."""
        self._forget_wrapper()
        model = parts["model"]
        _check_engine(args, model)
        patch(transformers.Trainer, "log", _log_flip_rate)

        def notice(module: nn.Module, inputs: Any) -> None:
            if isinstance(module, DistributedDataParallel) and model in module.modules():
                if module.static_graph:
                    raise ValueError("the end of a warm start changes the graph; unset ddp_static_graph")
                self._wrapper = module

        if args.world_size > 1 and any(guide.is_active for guide in _guides(model)):
            self._search = register_module_forward_pre_hook(notice)

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._end_search()
        model, optimizer = parts["model"], parts["optimizer"]
        is_guided = any(guide.is_active for guide in _guides(model))
        if is_guided or any(mask.is_narrowing or mask.steps_left for mask in _masks(model)):
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        if advance(self._wrapper or model, optimizer) and self._trainer_makes_optimizer:
            # On resuming, Trainer leaves frozen parameters out of its optimiser. The saved one must match.
            gone = {guide.weight for guide in _guides(model) if not guide.weight.numel()}
            for group in optimizer.param_groups:
                group["params"][:] = [parameter for parameter in group["params"] if parameter not in gone]

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._forget_wrapper()

    def _end_search(self) -> None:
        if self._search is not None:
            self._search.remove()
            self._search = None

    def _forget_wrapper(self) -> None:
        self._end_search()
        self._wrapper = None


def _log_flip_rate(log: Any, trainer: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
    """A callback's ``on_log`` comes too late: after the history has its entry, and after the loggers."""
    if "loss" in logs and (masks := [m for m in _masks(trainer.model) if m.refresh_every]):
        logs["flip_rate"] = flip_rate_of(masks)
    return log(trainer, logs, *args, **kwargs)


def _masks(model: nn.Module) -> list[Mask]:
    return [each for each in model.modules() if isinstance(each, Mask) and not each.is_dropped]


def _check_engine(args: Any, model: nn.Module) -> None:
    is_flat = any(hasattr(module, FSDP1_CHILD) for module in model.modules())
    if is_flat or getattr(args, "deepspeed_plugin", None) is not None:
        raise ValueError(
            f"{'FSDP1' if is_flat else 'DeepSpeed'} keeps the weights in flat buffers, where a warm start "
            "cannot end and a mask cannot be solved; use DDP, or FSDP2 with fsdp_config={'version': 2}"
        )


def _guides(model: nn.Module) -> list[Any]:
    return [each.guide for each in model.modules() if isinstance(each, KSLinear) and each.guide is not None]
