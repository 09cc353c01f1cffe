"""Small models, texts and checkpoints for the pruning tests, made from configurations."""

import json

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy
import tokenizers
import torch
import transformers

WORDS = [f"w{number}" for number in range(63)]
CHAT_TEMPLATE = (
    "w60 {% for turn in messages %}{{ 'w61' if turn.role == 'user' else 'w62' }} {{ turn.content }} "
    "{% endfor %}{{ 'w62' if add_generation_prompt }}"
)
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}


def make_model(model_type, auto_class=transformers.AutoModelForCausalLM, **settings):
    """Every dimension is a multiple of 16, so that no tensor is spared for its shape."""
    torch.manual_seed(0)
    defaults = transformers.AutoConfig.for_model(model_type)
    optional = {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.2}
    optional = {key: value for key, value in optional.items() if key in vars(defaults)}
    return auto_class.from_config(
        transformers.AutoConfig.for_model(model_type, **SIZES | optional | settings)
    )


def make_tokenizer(chat=False):
    vocabulary = {word: number for number, word in enumerate(["<unk>", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = CHAT_TEMPLATE if chat else None
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", chat_template=template
    )


def make_text(words=1200):
    """Lines of ten words, some words far more common than others."""
    odds = 1 / np.arange(1, len(WORDS) + 1)
    lines = np.random.default_rng(0).choice(WORDS, (words // 10, 10), p=odds / odds.sum())
    return "".join(" ".join(line) + "\n" for line in lines)


def calibration_windows(
    tokenizer, text, count, length, model_class=transformers.LlamaForCausalLM, **settings
):
    """Those that a Llama with a long context would get."""
    from nmsparse._calibration.data.corpus import Corpus
    from nmsparse._calibration.options import Options
    from nmsparse._calibration.snapshots import Snapshots

    with torch.device("meta"):
        model = model_class(transformers.LlamaConfig(num_hidden_layers=0, num_attention_heads=1, **settings))
    return (
        Corpus(model, tokenizer, text, Options(count, length, False, 0))
        .windows(None, Snapshots(), None)
        .calibration
    )


def save_model(folder, model, chat=False, **options):
    model.save_pretrained(folder, **options)
    make_tokenizer(chat).save_pretrained(folder)
    return folder


def weights(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def save_tensors(path, tensors):
    safetensors.numpy.save_file(tensors, path, metadata={"format": "pt", "note": "kept"})
    return path


def save_sharded(folder, shards=3):
    """A model folder with two bfloat16 layers and a norm in each shard."""
    folder.mkdir()
    weight_map = {}
    for number in range(shards):
        shapes = {
            "up.weight": (64 * (number + 1), 32),
            "down.weight": (32, 64 * (number + 1)),
            "norm.weight": (32,),
        }
        tensors = {
            f"layers.{number}.{name}": weights(*shape, dtype=ml_dtypes.bfloat16)
            for name, shape in shapes.items()
        }
        path = save_tensors(folder / f"model-{number}.safetensors", tensors)
        weight_map |= dict.fromkeys(tensors, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text("{}")
    return folder


def stored_tensors(path):
    """The dtype, shape and bytes of each tensor in a file or folder, as the library reads them."""
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return {name: entry for file in files for name, entry in safetensors.deserialize(file.read_bytes())}


def contents(folder):
    """The bytes of every file below a folder."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def kept_per_group(w, m):
    """The distinct counts of nonzeros in the groups along the last axis and along the one before it."""
    kept = np.asarray(w) != 0
    blocks = kept.reshape(-1, m, kept.shape[-1] // m, m)
    return set(blocks.sum(axis=3).flat), set(blocks.sum(axis=1).flat)
