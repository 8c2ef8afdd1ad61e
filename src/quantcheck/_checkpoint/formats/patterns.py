"""Regular expressions from a config, matched under a time limit since they may never finish."""

import json
import math
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from typing import Any

import regex

from quantcheck._checkpoint.formats.base import RejectedError

# For all slow matches together. A healthy pattern takes microseconds on a module's name.
_BUDGET_SECONDS = 1.0
_SLOW_SECONDS = 0.002
# Counted repeats are unrolled when a pattern is compiled, which has no time limit of its own.
_MAX_REPEATS = 10**5
_LONGEST = 10**6
# vLLM matches with `regex`, and the quantizers' own libraries with `re`, which backtracks where
# `regex` doesn't. `re` can't be given a time limit, so a risky pattern is tried in another process.
_REPEATED_GROUP, _MAX_REPEATED_PARTS = re.compile(r"\)[*+{]"), 5
_TRIAL = """
import json, re, sys
for pattern in json.load(sys.stdin):
    print(flush=True)
    try:
        re.match(pattern, "model.language_model.layers.10.self_attn.q_proj")
    except re.error:
        pass
"""
_TRIAL_SECONDS = 2


class Patterns:
    def __init__(self, patterns: Mapping[str, str], *, anywhere: bool = False) -> None:
        """Compile each config entry's pattern, to match from the start of a name or `anywhere`."""
        self._compiled = {entry: _compile(pattern) for entry, pattern in patterns.items()}
        self._anywhere = anywhere
        self._left = _BUDGET_SECONDS
        if risky := list(filter(_is_risky, patterns.values())):
            command = [sys.executable, "-I", "-S", "-c", _TRIAL]
            sent = json.dumps(risky).encode()
            try:
                subprocess.run(command, input=sent, capture_output=True, timeout=_TRIAL_SECONDS)
            except subprocess.TimeoutExpired as expired:
                # With no line printed, the machine was too busy to have started.
                if begun := (expired.stdout or b"").count(b"\n"):
                    stuck = risky[begun - 1]
                    raise RejectedError(f"the pattern {stuck:.200} never finishes") from None

    def first(self, *names: str) -> str | None:
        """The first entry that matches one of the names."""
        tried = ((entry, name) for name in dict.fromkeys(names) for entry in self._compiled)
        return next(
            (entry for entry, name in tried if self._matches(self._compiled[entry], name)), None
        )

    def _matches(self, compiled: Any, name: str) -> bool:
        started = time.process_time()
        try:
            found = (compiled.search if self._anywhere else compiled.match)(
                name, timeout=self._left
            )
        except (TimeoutError, MemoryError):
            self._left = 0
        if (spent := time.process_time() - started) > _SLOW_SECONDS:
            self._left -= spent
        if self._left <= 0:
            raise RejectedError(
                f"the pattern {compiled.pattern:.200} never finishes on {name:.200}"
            )
        return found is not None


def marked(entries: Iterable[str]) -> dict[str, str]:
    """The entries that start with `re:`, each with its pattern."""
    return {entry: entry[3:] for entry in entries if entry.startswith("re:")}


def is_pattern(text: str) -> bool:
    """Whether a text compiles as a regular expression."""
    try:
        _compile(text)
    except RejectedError:
        return False
    return True


def _compile(pattern: str) -> Any:
    counts = (max(1, int(count[:12])) for count in re.findall(r"\{(\d+)", pattern))
    if len(pattern) > _LONGEST or math.prod(counts) > _MAX_REPEATS:
        raise RejectedError(f"the pattern {pattern:.200} is too large to compile")
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError, ValueError, KeyError, OverflowError) as error:
        raise RejectedError(f"{pattern:.200} is not a regular expression ({error})") from None


def _is_risky(pattern: str) -> bool:
    """Whether a pattern has enough repeats that `re` might backtrack without end."""
    parts = pattern.count("*") + pattern.count("+")
    return parts > _MAX_REPEATED_PARTS or _REPEATED_GROUP.search(pattern) is not None
