"""A checkpoint's auxiliary modules: vision and audio towers, the MTP head and speech output."""

import re
from functools import lru_cache
from typing import Any

from quantcheck._schema import sites

# Reports store these in `run.not_exercised`, so their wording is fixed.
VISION, AUDIO = "the vision tower", "the audio tower"
MTP_HEAD, SPEECH = "the draft head", "the speech output"
# What each part's modules have in their path, before any layer number.
_PATH_PATTERNS = {
    SPEECH: re.compile(r"talker|code2wav|token2wav"),
    MTP_HEAD: re.compile(r"mtp|nextn"),
    AUDIO: re.compile(r"audio|speech|sound"),
    VISION: re.compile(r"visu?al|vision|image|video|projector|connector"),
}
INDEXED = re.compile(r"(.+?)\.(\d{1,6})\.")
# transformers and vLLM each move these around from release to release.
_WRAPPERS = frozenset({"model", "language_model", "thinker", "transformer", "text_model"})


def auxiliary_part(name: str) -> str | None:
    """The auxiliary part that a tensor or module is in, or None for the language model."""
    prefix = match[1] if (match := INDEXED.match(name)) else name
    return _part_named_by(prefix)


def auxiliary_site(module: str, part: str) -> str:
    """The site of a module that `auxiliary_part` puts in `part`."""
    return f"{sites.TOWER if part in (VISION, AUDIO) else sites.TAIL}.{canonical(module)}"


def has_vision(config: dict[str, Any]) -> bool:
    """Whether a config describes a vision tower."""
    thinker = config.get("thinker_config")
    return isinstance((thinker if isinstance(thinker, dict) else config).get("vision_config"), dict)


@lru_cache(maxsize=2**16)
def canonical(name: str) -> str:
    """A name without its wrapper modules, so that every library's spelling of it is equal."""
    parts = [part for part in name.split(".") if part not in _WRAPPERS]
    return ".".join(parts[:1] + [part for part in parts[1:] if part != "vision_model"])


@lru_cache(maxsize=4096)
def _part_named_by(prefix: str) -> str | None:
    return next((part for part, pattern in _PATH_PATTERNS.items() if pattern.search(prefix)), None)
