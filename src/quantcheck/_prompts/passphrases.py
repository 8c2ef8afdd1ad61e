"""A document that lists passphrases at its start, and repeats each one further on.

A passphrase can be completed only by attending back to the list. Base models and the smallest chat
models do that, so where it stops, the context has stopped being used.
"""

import itertools
from typing import NamedTuple

from quantcheck._prompts.long_document import long_document

KIND = "long-context"
FEWEST_WORDS = 128
# The share of the document's text that comes before each repeat.
_DEPTHS = (0, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 7 / 8, 1)


class Passphrase(NamedTuple):
    # What a model is given, and the words that it must then recall.
    cue: str
    rest: str

    def __str__(self) -> str:
        return f"{self.cue} {self.rest}"


PASSPHRASES = (
    Passphrase("purple tiger", "candle orbit lemon hammer"),
    Passphrase("silent violin", "desert button eagle pepper"),
    Passphrase("golden spider", "island pencil thunder carpet"),
    Passphrase("frozen garden", "rocket mirror banana castle"),
    Passphrase("hollow planet", "rabbit ladder velvet coffee"),
    Passphrase("bitter moon", "jacket turtle piano canyon"),
    Passphrase("gentle dragon", "basket marble falcon tunnel"),
    Passphrase("rusty crown", "monkey pillow glacier tomato"),
    Passphrase("narrow forest", "magnet dolphin ribbon temple"),
    Passphrase("sleepy robot", "cherry helmet meadow guitar"),
    Passphrase("crooked bridge", "walnut comet blanket zebra"),
)


def document(words: int) -> str:
    """The whole document, with about this many words between its list and its last repeat."""
    listed = [f"Passphrase: {phrase}." for phrase in PASSPHRASES]
    entries = long_document(words).splitlines()
    ends = [round(depth * len(entries)) for depth in _DEPTHS]
    lines = ["The passphrases, to be repeated word for word.", *listed]
    for line, (start, end) in zip(listed, itertools.pairwise([0, *ends]), strict=True):
        lines += [*entries[start:end], line]
    return "\n".join(lines)


def up_to_repeat(text: str, phrase: Passphrase) -> str:
    """The start of a document, to the end of the cue in a passphrase's repeat."""
    return text[: text.rindex(str(phrase)) + len(phrase.cue)]
