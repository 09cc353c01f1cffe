"""Pruning, packing and checking safetensors checkpoints on disk. Needs the `cli` extra."""

from .._core.extras import needs_extra

with needs_extra("cli", "nmsparse.checkpoint"):
    from .check import check_checkpoint
    from .convert import pack_checkpoint, unpack_checkpoint
    from .prune import prune_checkpoint

__all__ = ["check_checkpoint", "pack_checkpoint", "prune_checkpoint", "unpack_checkpoint"]
