"""Format numbers, and make text from a model, a prompt or a file safe to show."""

import unicodedata


def printable(text: str) -> str:
    """Escape text to one line in which nothing can move a cursor, set a colour or reorder text."""
    if text.isprintable():
        return text
    unsafe = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(
        char.encode("unicode_escape").decode() if unicodedata.category(char) in unsafe else char
        for char in text
    )


def readable(text: str) -> str:
    """Escape text as `printable` does, but leave its line breaks and tabs."""
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))


def quoted(token: str) -> str:
    """Quote a token, so that its spaces can be seen."""
    return f"‘{printable(token)}’"


def shortened(text: str, length: int) -> str:
    """Collapse whitespace, escape the text and truncate it to `length` characters."""
    text = printable(" ".join(text[: 8 * length].split()))
    return text if len(text) <= length else text[: length - 1] + "…"


def number(value: float | None, spec: str = ".3g") -> str:
    """Format a metric. A report stores NaN and infinity as None."""
    if value is None:
        return "not finite"
    return f"{value:,.0f}" if spec == ".3g" and 1000 <= value < 1e9 else format(value, spec)


def percent(value: float | None) -> str:
    return number(value, ",.0%" if value is not None and abs(value) >= 1 else ".1%")


def size(count: int | None) -> str:
    """Format a count of bytes, in MB or GB."""
    if count is None:
        return "unknown"
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
