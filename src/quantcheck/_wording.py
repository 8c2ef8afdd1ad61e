"""Phrases that many messages share."""

import difflib
from collections.abc import Iterable


def some(names: Iterable[object], most: int = 7, separator: str = ", ") -> str:
    """The first few names, joined by commas, and a count of the rest."""
    listed = list(map(str, names))
    rest = len(listed) - most
    return separator.join(listed[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A " Did you mean X?" to add to a message, or "" if no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]}?" if close else ""
