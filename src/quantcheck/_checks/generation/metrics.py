"""Signs of degenerate text."""

import unicodedata
import zlib
from collections import Counter
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import regex

# Han, kana and Hangul are written together.
_EAST_ASIAN = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "HALFWIDTH", "IDEOGRAPHIC")
_INVISIBLE = regex.compile(r"[\s\p{Cc}\p{Cf}\p{Default_Ignorable_Code_Point}\u2800]")


class Loop(NamedTuple):
    piece: str
    # In characters, with every repeat.
    length: int


# The judge asks several times of each answer.
@lru_cache(maxsize=1024)
def longest_loop(text: str, *, least_repeats: int = 3, longest_period: int = 2000) -> Loop:
    """Find the longest stretch in which one piece repeats, wherever in the text it lies."""
    codes, best = np.fromiter(map(ord, text), np.int32), Loop("", 0)
    for period in range(1, min(longest_period, len(text) // least_repeats) + 1):
        differs = codes[period:] != codes[:-period]
        # Most periods have too few matches in all to have enough in a row.
        if len(differs) - np.count_nonzero(differs) < (least_repeats - 1) * period:
            continue
        breaks = np.flatnonzero(np.r_[True, differs, True])
        widest = int(np.diff(breaks).argmax())
        start, length = int(breaks[widest]), int(np.diff(breaks)[widest]) - 1 + period
        if length >= least_repeats * period and length > best.length:
            best = Loop(text[start : start + period], length)
        if best.length == len(text):
            break
    return best


def common_start(*texts: str) -> str:
    """Return the longest text that all of these start with."""
    same = takewhile(lambda chars: len(set(chars)) == 1, zip(*texts, strict=False))
    return "".join(chars[0] for chars in same)


def visible(text: str) -> str:
    """Return the text without spaces, control codes and whatever else leaves no mark."""
    return _INVISIBLE.sub("", text)


def compression_ratio(text: str) -> float:
    """Return zlib's ratio, which is high for text that repeats a few things in any order."""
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
