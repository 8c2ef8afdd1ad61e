"""Signs of degenerate text."""

import itertools
import unicodedata
import zlib
from collections import Counter

# Han, kana and Hangul are written together.
_EAST_ASIAN = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "HALFWIDTH", "IDEOGRAPHIC")


def loop_share(text: str, *, least_repeats: int = 3, longest_period: int = 400) -> float:
    """The share of the text taken by one piece that repeats up to its end."""
    longest = 0
    for period in range(1, min(longest_period, len(text) // least_repeats) + 1):
        pairs = zip(reversed(text), reversed(text[:-period]), strict=False)
        run = period + sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        if run >= least_repeats * period:
            longest = max(longest, run)
        if longest == len(text):
            break
    return longest / len(text) if text else 0.0


def compression_ratio(text: str) -> float:
    """High for text that says the same few things in any order."""
    data = text.encode(errors="replace")
    return len(data) / len(zlib.compress(data))


def scripts(text: str, *, least_letters: int = 2) -> set[str]:
    """The writing systems that the text's letters come from."""
    names = (unicodedata.name(char, "UNKNOWN") for char in text if char.isalpha())
    counts = Counter("CJK" if name.startswith(_EAST_ASIAN) else name.split()[0] for name in names)
    return {script for script, count in counts.items() if count >= least_letters}


def debris_share(text: str) -> float:
    """The share of characters that are broken bytes or control codes."""
    debris = sum(
        char == "\ufffd" or (unicodedata.category(char) == "Cc" and not char.isspace())
        for char in text
    )
    return debris / len(text) if text else 0.0
