"""Opening a checkpoint, and choosing its tensors from the headers."""
