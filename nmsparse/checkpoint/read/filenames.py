"""What the files of a model folder are called, and which of them belong to the model."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from .shards import PICKLE_SUFFIXES, SUFFIX

CONFIG = "config.json"
INDEX_SUFFIX = f"{SUFFIX}.index.json"
MAIN_WEIGHTS, MAIN_INDEX, PICKLED_WEIGHTS = f"model{SUFFIX}", f"model{INDEX_SUFFIX}", "pytorch_model.bin"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", f"adapter_model{SUFFIX}"
MODULES = "modules.json"
MISTRAL_WEIGHTS, MISTRAL_CONFIG = "consolidated", "params.json"
REPORT = "nmsparse.json"
WORK_FOLDER, LOCK = "nmsparse-unfinished", "lock"

# What transformers, PEFT and sentence-transformers read beside the weights. Each is a glob.
SETTINGS = (
    *(CONFIG, "generation_config.json", ADAPTER_CONFIG, "quantize_config.json", MODULES),
    *("sentence_bert_config.json", "config_sentence_transformers.json", "router_config.json"),
    "custom_generate/*.py",
)
PREPROCESSING = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model", "source.spm", "target.spm"),
    *("vocab.json", "vocab.txt", "merges.txt", "normalizer.json", "tekken.json", "bpe.codes", "dict.txt"),
    *("chat_template.jinja", "chat_template.json", "preprocessor_config.json", "processor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json", "emoji.json", "byte_maps.json"),
    *("word_shape.json", "word_pronunciation.json", "alphabet.json", "speaker_embeddings_path.json"),
    *("entity_vocab.json", "target_vocab.json", "vocab-src.json", "vocab-tgt.json", "tokenizer.model.v*"),
    *("sentencepiece.model", "spm_char.model", "prophetnet.tokenizer", "additional_chat_templates/*.jinja"),
    *("language_model/attrs.json", "language_model/*gram*", "speaker_embeddings/*.npy"),
)
CARD = (
    *("README.md", "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md", "README", "README.txt"),
    *("LICEN[CS]E*", "*[-_]LICEN[CS]E*", "[Ll]icen[cs]e", "[Ll]icen[cs]e.*", "COPYING*"),
    *("NOTICE.*", "Notice", "Notice.*"),
)
_DATA_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".gz", ".key")
_WEIGHT_SUFFIXES = (SUFFIX, *PICKLE_SUFFIXES, ".h5", ".msgpack", ".ot", ".onnx", ".gguf", ".tflite")
_USUAL_WEIGHTS = re.compile(rf"(((pytorch|tf|flax|rust|adapter)_)?model|{MISTRAL_WEIGHTS})(-\d+-of-\d+)?")
_USUAL_SUFFIX = re.compile(r"\.[a-z0-9]{1,11}")


def report_path(checkpoint: Path, *, is_file: bool) -> Path:
    return checkpoint.with_suffix(f".{REPORT}") if is_file else checkpoint / REPORT


def matches(name: str, globs: Iterable[str]) -> bool:
    """A glob reaches into a folder only if it names one."""
    return any(fnmatchcase(name, glob) and ("/" in glob) == ("/" in name) for glob in globs)


def is_card(name: str) -> bool:
    """Whether it is the model's card or licence."""
    return matches(name, CARD) and not name.endswith(_DATA_SUFFIXES)


def is_in_part(name: str, parts: Collection[str]) -> bool:
    return any(name.startswith(f"{part}/") for part in parts)


def is_loaded(name: str, parts: Collection[str]) -> bool:
    """Whether loading the model reads this file, apart from the main weights and the model's own code."""
    if is_in_part(name, parts):
        return matches(name.rpartition("/")[2], (*SETTINGS, *PREPROCESSING, MAIN_WEIGHTS))
    return matches(name, (*SETTINGS, *PREPROCESSING))


def anonymous(names: Iterable[str]) -> list[str]:
    """Files by their kind, as one's own names are private. Usual weights keep theirs."""

    def hide(name: str) -> str:
        path = PurePosixPath(name)
        if "/" in name:
            return "*/"
        if path.suffix in _WEIGHT_SUFFIXES and _USUAL_WEIGHTS.fullmatch(path.stem):
            return name
        return f"*{path.suffix}" if _USUAL_SUFFIX.fullmatch(path.suffix) else "*"

    return sorted({*map(hide, names)})
