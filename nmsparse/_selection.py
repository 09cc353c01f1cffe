"""Which of a model's tensors to prune, judged by their names."""

import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import NamedTuple


class _Role(NamedTuple):
    """A kind of tensor that is left alone, and the words in a name that give it away."""

    reason: str
    words: frozenset[str]
    depth: (
        int | None
    )  # how many of the name's last parts are searched; None for those before a block's number


def _role(reason: str, words: str, depth: int | None) -> _Role:
    return _Role(reason, frozenset(words.split()), depth)


_ROLES = (
    _role("a position table", "wpe pe pos position positions positional relative rope rotary", 2),
    _role("an embedding", "wte emb embd embed embeds embedding embeddings codebook", 3),
    _role("an output head", "head cls classifier pooler score qa vocab unembed", None),
    _role("a norm", "norm layernorm rmsnorm ln bn", 2),
    _role("an expert router", "router", 3),
    _role("a quantisation scale", "scale scales absmax zeros", 1),
    _role("a bias or a buffer", "bias mask cached freq freqs running filters log token table", 1),
)
_ALL_ROLE_WORDS = frozenset().union(*(role.words for role in _ROLES))
# These words mean something else inside a block: shared_expert, attention.output, mlp.fc.
_TOP_LEVEL_MODULES = {"shared": "an embedding", "output": "an output head", "fc": "an output head"}
_WEIGHT_WORDS = frozenset({"weight", "weights", "kernel", "w"})
_EXPERT_WORDS = frozenset({"expert", "experts", "moe"})


def _words(text: str) -> set[str]:
    return set(re.findall("[a-z]+", text.lower()))


def _matches(name: str, pattern: str) -> bool:
    """Whether a glob matches a run of whole dotted parts, so that `layers.1` is not `layers.10`."""
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def is_expert(name: str) -> bool:
    """Whether the tensor belongs to a mixture of experts."""
    return bool(_words(name) & _EXPERT_WORDS)


class NameFilter:
    """The default choice among `names`, narrowed by `include` and `exclude` globs.

    An `include` glob also reaches a tensor that the default leaves alone if it says so: `lm_head`
    and `*embed*` do, `encoder.*` does not.
    """

    def __init__(self, names: Collection[str], include: Sequence[str], exclude: Sequence[str]) -> None:
        self._include = _checked_globs("include", include, names)
        self._exclude = _checked_globs("exclude", exclude, names)
        self._has_blocks = any(map(_is_in_block, names))
        self._routers = {
            f"{name.partition('.experts.')[0]}.gate.weight" for name in names if ".experts." in name
        }

    def reason_to_skip(self, name: str, *, blocks_only: bool = False) -> str | None:
        """Why the tensor is left alone, or None if it is to be pruned.

        `blocks_only` rules out embeddings and heads whatever they are called.
        """
        if any(_matches(name, glob) for glob in self._exclude):
            return "excluded"
        globs = [glob for glob in self._include if _matches(name, glob)]
        if self._include and not globs:
            return "not included"
        reason, telltales = self._role_of(name)
        if reason:
            is_named = any(telltale in glob.lower() for telltale in telltales for glob in globs)
            return None if is_named else reason
        if globs:
            return None
        module, _, leaf = name.rpartition(".")
        if module and not _words(leaf) & _WEIGHT_WORDS and not is_expert(name):
            return "not a layer's weight"
        if blocks_only and self._is_outside_blocks(name):
            return "outside the repeated blocks"
        return None

    def _is_outside_blocks(self, name: str) -> bool:
        return self._has_blocks and not _is_in_block(name)

    def _role_of(self, name: str) -> tuple[str | None, set[str]]:
        """The reason for leaving such a tensor alone, and the words with which a glob can overrule it."""
        parts = [part for part in name.split(".") if not part.isdigit()]
        before_block = takewhile(lambda part: not part.isdigit(), name.split("."))
        for role in _ROLES:
            searched = parts[-role.depth :] if role.depth else before_block
            if _words(".".join(searched)) & role.words:
                return role.reason, _words(name) & _ALL_ROLE_WORDS
        if name in self._routers:
            return "an expert router", {"gate"}
        if len(parts) > 1 and parts[-2] in _TOP_LEVEL_MODULES and self._is_outside_blocks(name):
            return _TOP_LEVEL_MODULES[parts[-2]], {parts[-2]}
        return None, set()


def _is_in_block(name: str) -> bool:
    return any(part.isdigit() for part in name.split("."))


def _checked_globs(argument: str, globs: Sequence[str], names: Collection[str]) -> Sequence[str]:
    """Refuse a glob that matches nothing: a mistyped exclude would prune what it was to protect."""
    globs = [globs] if isinstance(globs, str) else globs
    for glob in globs:
        if not any(_matches(name, glob) for name in names):
            example = f"; a name looks like {max(names, key=len)!r}" if names else ""
            raise ValueError(f"{argument} pattern {glob!r} matches no tensor{example}")
    return globs
