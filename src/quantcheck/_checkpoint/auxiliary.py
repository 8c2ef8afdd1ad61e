"""The parts of a checkpoint that are not its language model: towers, and heads beside its own."""

import re
from functools import lru_cache
from typing import Any

from quantcheck._schema import sites

VISION, AUDIO = "the vision tower", "the audio tower"
MTP_HEAD, SPEECH = "the draft head", "the speech output"
# By a word that starts their path.
_WORDS = {
    SPEECH: re.compile(r"talker|code2wav|token2wav"),
    MTP_HEAD: re.compile(r"mtp|nextn"),
    AUDIO: re.compile(r"audio|speech|sound"),
    VISION: re.compile(r"visu?al|vision|image|video|projector|connector"),
}
INDEXED = re.compile(r"(.+?)\.(\d{1,6})\.")
# transformers and vLLM each move these around from release to release.
_WRAPPERS = frozenset({"model", "language_model", "thinker", "transformer", "text_model"})


def auxiliary_part(name: str) -> str | None:
    """What a tensor or module belongs to, if that is not the language model."""
    head = match[1] if (match := INDEXED.match(name)) else name
    return _side_part(head)


def auxiliary_site(module: str, part: str) -> str:
    return f"{sites.TOWER if part in (VISION, AUDIO) else sites.TAIL}.{canonical(module)}"


def has_vision(config: dict[str, Any]) -> bool:
    """Whether a config describes a vision tower."""
    thinker = config.get("thinker_config")
    return isinstance((thinker if isinstance(thinker, dict) else config).get("vision_config"), dict)


@lru_cache(maxsize=2**16)
def canonical(name: str) -> str:
    """The same for every spelling of a name."""
    parts = [part for part in name.split(".") if part not in _WRAPPERS]
    return ".".join(parts[:1] + [part for part in parts[1:] if part != "vision_model"])


@lru_cache(maxsize=4096)
def _side_part(head: str) -> str | None:
    return next((part for part, words in _WORDS.items() if words.search(head)), None)
