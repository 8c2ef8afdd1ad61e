"""Text from a model, a prompt or a file, made safe to show."""

import unicodedata


def printable(text: str) -> str:
    """One line in which no character can move a cursor, set a colour or reorder what follows."""
    unsafe = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(
        char.encode("unicode_escape").decode() if unicodedata.category(char) in unsafe else char
        for char in text
    )


def shortened(text: str, length: int) -> str:
    text = printable(" ".join(text[: 8 * length].split()))
    return text if len(text) <= length else text[: length - 1] + "…"


def number(value: float | None, spec: str = ".3g") -> str:
    if value is None:
        return "not finite"
    return f"{value:,.0f}" if spec == ".3g" and 1000 <= value < 1e9 else format(value, spec)
