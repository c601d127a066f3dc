"""Near misses of keys, values and names."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches


def nearest(word: str, candidates: Iterable[str], cutoff: float = 0.7) -> str | None:
    by_folded = {candidate.casefold(): candidate for candidate in candidates}
    near = get_close_matches(word[:100].casefold(), by_folded, n=1, cutoff=cutoff)
    return by_folded[near[0]] if near else None
