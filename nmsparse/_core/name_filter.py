"""Which of a model's tensors to prune, judged by their names and shapes."""

import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import NamedTuple


class _Role(NamedTuple):
    """A kind of tensor that is left alone, and the words in a name that give it away."""

    reason: str
    words: frozenset[str]
    # How many of the name's last parts are searched; None for those before a block's number.
    depth: int | None


def _role(reason: str, words: str, depth: int | None) -> _Role:
    return _Role(reason, frozenset(words.split()), depth)


OUTPUT_HEAD = "an output head"
EXPERTS, ROUTER = "experts", "router"
"""The places in a mixture of experts. A glob finds a tensor by its place as if that were in its name."""

_AN_EXPERT_ROUTER = "an expert router"

_ROLES = (
    _role("an adapter", "lora lokr hada oft boft vera", 3),
    _role("a position table", "wpe pe pos position positions positional relative rope rotary", 2),
    _role("an embedding", "wte emb embd embed embeds embedding embeddings codebook", 3),
    _role(OUTPUT_HEAD, "head cls classifier pooler score qa vocab unembed", None),
    _role("a norm", "norm layernorm rmsnorm ln bn", 2),
    _role(_AN_EXPERT_ROUTER, "router", 3),
    _role("a quantisation scale", "scale scales absmax zeros", 1),
    _role("a bias or a buffer", "bias mask cached freq freqs running filters log token table", 1),
)
_ALL_ROLE_WORDS = frozenset().union(*(role.words for role in _ROLES))
# These words mean something else inside a block: shared_expert, attention.output, mlp.fc.
_TOP_LEVEL_MODULES = {"shared": "an embedding", "output": OUTPUT_HEAD, "fc": OUTPUT_HEAD}
_WEIGHT_WORDS = frozenset({"weight", "weights", "kernel", "w"})
_EXPERT_WORDS = frozenset({"expert", "experts", "moe"})
_SHORTEST_PART = 3  # letters of a word, as in `emb`
_CONV1D_NAME = re.compile(r"(?:^|\.)(c_attn|q_attn|c_fc|c_proj)\.weight$")


def _words(text: str) -> set[str]:
    return set(re.findall("[a-z]+", text.lower()))


def _literal_words(glob: str) -> set[str]:
    return _words(re.sub(r"\[.*?]", "?", glob))


def _matches(name: str, pattern: str) -> bool:
    """Whether a glob matches a run of whole dotted parts, so that `layers.1` is not `layers.10`."""
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def as_globs(globs: Sequence[str]) -> list[str]:
    """A lone string is one glob, not a sequence of letters."""
    return [globs] if isinstance(globs, str) else list(globs)


def is_expert(name: str) -> bool:
    """Whether the tensor belongs to a mixture of experts."""
    return bool(_words(name) & _EXPERT_WORDS)


def stored_transposed(shapes: Mapping[str, Sequence[int]]) -> set[str]:
    """The weights that are stored as (in, out), as those of GPT-2's `Conv1D` are.

    Other models give these names to ordinary layers. Both kinds widen their input in `c_attn` and in `c_fc`.
    """
    matrices = {name: shape for name, shape in shapes.items() if len(shape) == 2}
    layers = {name: match[1] for name in matrices if (match := _CONV1D_NAME.search(name))}
    widening = [matrices[name] for name, layer in layers.items() if layer in ("c_attn", "c_fc")]
    return set(layers) if any(rows < columns for rows, columns in widening) else set()


class NameFilter:
    """The default choice among `names`, narrowed by `include` and `exclude` globs.

    An `include` glob also reaches a tensor that the default leaves alone, but only through a word that sets
    it apart from the layers: `lm_head`, `*embed*` and `projector` do, `model.*` does not. `places` has what a
    model's structure tells of some of the tensors.
    """

    def __init__(
        self,
        names: Collection[str],
        include: Sequence[str],
        exclude: Sequence[str],
        places: Mapping[str, str] | None = None,
    ) -> None:
        self._places = places or {}
        self._include = self._checked_globs("include", include, names)
        self._exclude = self._checked_globs("exclude", exclude, names)
        self._has_blocks = any(map(_is_in_block, names))
        self._routers = {
            f"{name.partition('.experts.')[0]}.gate.weight" for name in names if ".experts." in name
        }
        layers = [name for name in names if not self._default_reason(name, blocks_only=True)[0]]
        self._layer_words = set().union(*map(_words, layers))
        self._shared_words = set.intersection(*map(_words, layers or names or [""]))

    def reason_to_skip(self, name: str, *, blocks_only: bool = False) -> str | None:
        """Why the tensor is left alone, or None if it is to be pruned.

        `blocks_only` rules out embeddings and heads whatever they are called.
        """
        if any(self._finds(glob, name) for glob in self._exclude):
            return "excluded"
        globs = [glob for glob in self._include if self._finds(glob, name)]
        if self._include and not globs:
            return "not included"
        reason, telltales = self._default_reason(name, blocks_only)
        is_named = not {name, name.removesuffix(".weight")}.isdisjoint(globs)
        return None if is_named or any(self._asks_for(glob, telltales) for glob in globs) else reason

    def is_expert(self, name: str) -> bool:
        return self._places.get(name) == EXPERTS or is_expert(name)

    def _asks_for(self, glob: str, telltales: set[str]) -> bool:
        """Whether the glob has one of these words, or a part of one, as `embed` is of `embeddings`."""
        words, telltales = _literal_words(glob), telltales - self._shared_words
        parts = {word for word in words - self._layer_words if len(word) >= _SHORTEST_PART}
        return bool(words & telltales) or any(part in telltale for part in parts for telltale in telltales)

    def _finds(self, glob: str, name: str) -> bool:
        return _matches(name, glob) or (name in self._places and _matches(self._places[name], glob))

    def _checked_globs(self, argument: str, globs: Sequence[str], names: Collection[str]) -> Sequence[str]:
        """Refuse a glob that matches nothing: a mistyped exclude would prune what it was to protect."""
        globs = as_globs(globs)
        for glob in globs:
            if not any(self._finds(glob, name) for name in names):
                example = f"; a name looks like {max(names, key=len)!r}" if names else ""
                raise ValueError(f"{argument} pattern {glob!r} matches no tensor{example}")
        return globs

    def _default_reason(self, name: str, blocks_only: bool) -> tuple[str | None, set[str]]:
        """The reason for leaving a tensor alone, and the words with which a glob can overrule it."""
        if self._places.get(name) == ROUTER:
            return _AN_EXPERT_ROUTER, {ROUTER, *_words(name.removesuffix(".weight").rpartition(".")[2])}
        reason, telltales = self._role_of(name)
        if reason:
            return reason, telltales
        module, _, leaf = name.rpartition(".")
        if module and not _words(leaf) & _WEIGHT_WORDS and not self.is_expert(name):
            reason = "not a layer's weight"
        elif blocks_only and self._is_outside_blocks(name):
            reason = "outside the repeated blocks"
        return reason, _words(name)

    def _is_outside_blocks(self, name: str) -> bool:
        return self._has_blocks and not _is_in_block(name)

    def _role_of(self, name: str) -> tuple[str | None, set[str]]:
        parts = [part for part in name.split(".") if not part.isdigit()]
        before_block = takewhile(lambda part: not part.isdigit(), name.split("."))
        for role in _ROLES:
            searched = parts[-role.depth :] if role.depth else before_block
            if _words(".".join(searched)) & role.words:
                return role.reason, _words(name) & _ALL_ROLE_WORDS
        if name in self._routers:
            return _AN_EXPERT_ROUTER, {"gate"}
        if len(parts) > 1 and parts[-2] in _TOP_LEVEL_MODULES and self._is_outside_blocks(name):
            return _TOP_LEVEL_MODULES[parts[-2]], {parts[-2]}
        return None, set()


def _is_in_block(name: str) -> bool:
    return any(part.isdigit() for part in name.split("."))
