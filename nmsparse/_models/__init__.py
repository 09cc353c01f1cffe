"""Whatever runs a model. Its modules import PyTorch and transformers, so callers import them late."""
