"""Import this, and ``from_pretrained`` and ``save_pretrained`` know packed checkpoints and our layers."""

from .._extras import needs_extra

with needs_extra("llm", "nmsparse.transformers"):
    from . import _loading, _saving

_loading.register()
_saving.register()

__all__: list[str] = []
