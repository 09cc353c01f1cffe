"""Where sampling and distillation leave what a killed job would otherwise compute again."""

from ..torch._state import State


class Snapshots:
    """Keeps nothing. A job on files overrides both methods."""

    def load(self, key: str) -> State | None:
        return None

    def save(self, key: str, tensors: State) -> None:
        pass
