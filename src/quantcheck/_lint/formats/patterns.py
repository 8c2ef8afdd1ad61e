"""Regular expressions from a config, which may never finish."""

import math
import re
import time
from typing import Any

import regex

from quantcheck._lint.formats.base import RejectedError

# For all slow matches together. A sound pattern takes microseconds on a module's name.
_BUDGET_SECONDS = 1.0
_SLOW_SECONDS = 0.002
# Counted repeats are unrolled when a pattern is compiled, which has no time limit of its own.
_MOST_REPEATS = 10**5
_LONGEST = 10**6


class Patterns:
    def __init__(self) -> None:
        self._compiled: dict[str, Any] = {}
        self._left = _BUDGET_SECONDS

    def add(self, pattern: str) -> None:
        counts = (max(1, int(it[:12])) for it in re.findall(r"\{(\d+)", pattern))
        if len(pattern) > _LONGEST or math.prod(counts) > _MOST_REPEATS:
            raise RejectedError(f"the pattern {pattern:.200} is too large to compile")
        try:
            self._compiled[pattern] = regex.compile(pattern)
        except (regex.error, RecursionError, ValueError, KeyError, OverflowError) as error:
            raise RejectedError(f"{pattern:.200} is not a regular expression ({error})") from None

    def match(self, pattern: str, name: str, *, anywhere: bool = False) -> bool:
        compiled, started = self._compiled[pattern], time.process_time()
        try:
            found = (compiled.search if anywhere else compiled.match)(name, timeout=self._left)
        except (TimeoutError, MemoryError):
            self._left = 0
        if (spent := time.process_time() - started) > _SLOW_SECONDS:
            self._left -= spent
        if self._left <= 0:
            raise RejectedError(f"the pattern {pattern:.200} never finishes on {name:.200}")
        return found is not None
