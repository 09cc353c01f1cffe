"""The perplexity of a checkpoint before and after pruning."""

from contextlib import closing
from pathlib import Path
from typing import Any

from ..._calibration.data.text import read_documents
from ..._calibration.data.windows import describe_windows, evaluation_windows
from ..._calibration.metrics import finite, perplexity
from ..._calibration.trace.runner import choose_device, require_known_tokens
from ..._hf.models import require_causal
from .model import make_runner, open_model
from .source import Checkpoint


class Evaluation:
    """Perplexity on the first windows of a text file. Made early, so that bad input fails early."""

    def __init__(self, source: Checkpoint, text: Path, field: str | None, device: str | None) -> None:
        self._source, self._device, self._built = source, choose_device(device), open_model(source)
        require_causal(self._built.model, perplexity=True)
        tokenizer = self._built.load_tokenizer()
        with closing(read_documents(text, tokenizer, field)) as documents:
            self._windows = evaluation_windows(self._built.model.config, tokenizer, documents)
        require_known_tokens(self._windows, self._built.model)

    def compare(self, pruned: Checkpoint) -> dict[str, Any]:
        """The report's entry, from the two models' tensors as they are on disk."""
        entry = describe_windows(self._windows)
        for when, tensors in (("before", self._source.tensors), ("after", pruned.tensors)):
            entry[when] = finite(perplexity(make_runner(self._built, tensors, self._device), self._windows))
        return entry
