"""Numbers that the user sets in the environment."""

import os
from contextlib import suppress

from quantcheck._errors import QuantcheckError


def number_from(variable: str, *, most: float = 1e290, may_be_zero: bool = False) -> float | None:
    """The positive number in an environment variable. None if it is unset or empty."""
    if not (text := os.environ.get(variable)):
        return None
    with suppress(ValueError):
        if 0 < float(text) < most or (may_be_zero and float(text) == 0):
            return float(text)
    wanted = "a number, 0 or more" if may_be_zero else "a positive number"
    raise QuantcheckError(f"{variable} must be {wanted}: {text}.")
