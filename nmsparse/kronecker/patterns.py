"""Patterns (a, b, c, d), whose support is I_a ⊗ 1_{b×c} ⊗ I_d, and the usual chains of them."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from .._core.checks import check_integer

Pattern: TypeAlias = tuple[int, int, int, int]

MAX_FEATURES = 2**32


def monarch_patterns(out_features: int, in_features: int, *, blocks: int | None = None) -> list[Pattern]:
    """The two patterns of a Monarch matrix (Dao et al. 2022, arXiv:2204.00595), leftmost first.

    The right factor has ``blocks`` diagonal blocks, and the left one takes an entry from each of them, so
    every output depends on every input. The width between the two is the smaller of the two sizes.

    Parameters
    ----------
    blocks : int, optional
        A divisor of ``in_features`` and of that width. Fewer, larger blocks mean more weights. The
        default has the fewest weights, and of two equal choices the fewer blocks.

    Examples
    --------
    >>> monarch_patterns(2048, 2048)
    [(1, 32, 32, 64), (32, 64, 64, 1)]
    >>> monarch_patterns(1536, 576, blocks=12)
    [(1, 32, 12, 48), (12, 48, 48, 1)]
    """
    sizes = _check_size("out_features", out_features), _check_size("in_features", in_features)
    choices = _monarch_choices(*sizes)
    if blocks is not None:
        blocks = check_integer("blocks", blocks)
        if blocks in choices:
            return choices[blocks]
        if choices:
            listed = ", ".join(map(str, choices))
            raise ValueError(
                f"blocks={blocks} does not split {sizes[1]}→{sizes[0]} features; choose one of {listed}"
            )
    elif best := _best_monarch(*sizes):
        return best
    padded = next(
        pair
        for step in itertools.count(2)
        if _best_monarch(*(pair := tuple(max(4, -(-size // step) * step) for size in sizes)))
    )
    raise ValueError(
        f"{sizes[1]}→{sizes[0]} features have no Monarch split with fewer weights than the dense matrix; "
        f"pad them to in_features={padded[1]}, out_features={padded[0]}"
    )


def butterfly_patterns(size: int) -> list[Pattern]:
    """The log2(size) patterns of a square dyadic butterfly matrix, leftmost first.

    Examples
    --------
    >>> butterfly_patterns(8)
    [(1, 2, 2, 4), (2, 2, 2, 2), (4, 2, 2, 1)]
    """
    size = _check_size("size", size)
    if size < 2 or size & (size - 1):
        raise ValueError(
            f"size must be a power of two, at least 2, got {size}; pad it to {1 << size.bit_length()}"
        )
    return [(1 << s, 2, 2, size >> (s + 1)) for s in range(size.bit_length() - 1)]


def matrix_shape(patterns: Sequence[Sequence[int]]) -> tuple[int, int]:
    """The shape of the product of factors with these patterns."""
    (a, b, _, d), (last_a, _, last_c, last_d) = patterns[0], patterns[-1]
    return a * b * d, last_a * last_c * last_d


def check_chain(name: str, patterns: Iterable[Any]) -> list[Pattern]:
    """Return the patterns as tuples of ``int``, if each is valid and adjacent sizes match."""
    if not isinstance(patterns, Iterable):
        raise TypeError(f"{name} must be a sequence, leftmost factor first, got {patterns!r}")
    checked = [check_ks_pattern(f"{name}[{i}]", pattern) for i, pattern in enumerate(patterns)]
    if not checked:
        raise ValueError(f"{name} is empty; a chain needs at least one factor")
    for i, (left, right) in enumerate(itertools.pairwise(checked)):
        columns, rows = matrix_shape([left])[1], matrix_shape([right])[0]
        if columns != rows:
            raise ValueError(
                f"{name}[{i}] with pattern {left} has {columns} columns, but {name}[{i + 1}] with pattern "
                f"{right} has {rows} rows; list factors of matching sizes, leftmost first"
            )
    return checked


def check_ks_pattern(name: str, pattern: Any) -> Pattern:
    """Return the pattern as four positive ``int``s."""
    sizes = (
        [check_integer(f"each size in {name}", size) for size in pattern]
        if isinstance(pattern, Iterable)
        else []
    )
    if len(sizes) != 4 or min(sizes) < 1:
        raise ValueError(f"{name} must have a pattern of four positive sizes (a, b, c, d), got {pattern!r}")
    return sizes[0], sizes[1], sizes[2], sizes[3]


def _check_size(name: str, size: Any) -> int:
    size = check_integer(name, size)
    if not 1 <= size <= MAX_FEATURES:
        raise ValueError(f"{name} must be from 1 to 2**32, got {size}")
    return size


def _monarch_choices(out_features: int, in_features: int) -> dict[int, list[Pattern]]:
    """The patterns for each block count, in rising order."""
    width = min(out_features, in_features)
    common = math.gcd(width, in_features)
    small = [count for count in range(1, math.isqrt(common) + 1) if common % count == 0]
    choices = {}
    for blocks in sorted({*small, *(common // count for count in small)} - {1, width}):
        # The left factor's d divides both its sizes. If it is below a block's height, slices have rank > 1.
        d = math.gcd(width // blocks, out_features)
        if d > 1:
            choices[blocks] = [
                (1, out_features // d, width // d, d),
                (blocks, width // blocks, in_features // blocks, 1),
            ]
    return choices


def _best_monarch(out_features: int, in_features: int) -> list[Pattern] | None:
    def weights(patterns: list[Pattern]) -> int:
        return sum(map(math.prod, patterns))

    best = min(_monarch_choices(out_features, in_features).values(), key=weights, default=None)
    return best if best and weights(best) <= out_features * in_features else None
