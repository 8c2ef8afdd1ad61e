"""Quantization schemes: the number formats of a module's weights and activations.

A scheme has two spellings. `str(scheme)`, such as "int4/32 weights", is what reports store, and
never changes. `scheme.display_name`, such as "W4A16 (INT4, group 32)", is what people are shown.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

# Float formats whose name implies their group size, by (bits, group).
_MICROSCALED = {(4, 16): "NVFP4", (4, 32): "MXFP4", (6, 32): "MXFP6", (8, 32): "MXFP8"}
_STORED_NUMBERS = r"(int|fp)([0-9]{1,2})(?:/(-?[0-9]{1,10}))?"
_STORED_SCHEME = re.compile(rf"{_STORED_NUMBERS} weights(?:, {_STORED_NUMBERS} activations)?")


@dataclass(frozen=True, slots=True)
class Numbers:
    """A number format. `group` values share a scale; None is a whole row or more."""

    kind: Literal["int", "float"] = "float"
    bits: int = 16
    group: int | None = None
    static: bool = False
    # Integers only: whether there is no zero point, and whether one scale serves all rows.
    symmetric: bool = True
    per_tensor: bool = False

    def __str__(self) -> str:
        name = f"{'int' if self.kind == 'int' else 'fp'}{self.bits}"
        return f"{name}/{self.group}" if self.group else name


@dataclass(frozen=True, slots=True)
class Scheme:
    weights: Numbers = Numbers()
    activations: Numbers = Numbers()

    @property
    def bits(self) -> int:
        return min(self.weights.bits, self.activations.bits)

    @property
    def display_name(self) -> str:
        """The scheme as llm-compressor's users say it: "W8A8 (INT8)", "NVFP4 (W4A4)".

        The name holds just what the stored spelling does, so a scheme reads the same in a message
        and in a saved report. That leaves out whether activation scales are static or dynamic.
        """
        if self.bits >= 16 or self == UNKNOWN:
            return str(self)
        weights, activations = self.weights, self.activations
        widths = f"W{weights.bits}A{min(activations.bits, 16)}"
        name, *details = _format_name(weights)
        if weights.kind == "float" and weights.bits < 16:
            details.insert(0, widths)
        else:
            name, details = widths, [name, *details]
        inside = ", ".join(details)
        if activations.bits < 16 and str(activations) != str(weights):
            activation_format, *group = _format_name(activations)
            inside += "; " + ", ".join([f"{activation_format} activations", *group])
        return f"{name} ({inside})"

    def __str__(self) -> str:
        if self.bits >= 16 or self == UNKNOWN:
            return "unquantized" if self.bits else "unknown"
        activations = f", {self.activations} activations" if self.activations.bits < 16 else ""
        return f"{self.weights} weights{activations}"


# Quantized in a way that no reader knows. Nothing says what it should cost.
UNKNOWN = Scheme(Numbers(bits=0))
FP8, FP4 = Numbers("float", 8), Numbers("float", 4, 16)
# The largest finite values of E4M3 and E2M1.
FP8_MAX, FP4_MAX = 448.0, 6.0


def narrowest(schemes: Iterable[Scheme]) -> Scheme:
    """The scheme with the fewest bits, and of two such, the one with narrower activations."""
    return min(schemes, key=lambda scheme: (scheme.bits, scheme.activations.bits), default=Scheme())


def parse_scheme(stored: str) -> Scheme | None:
    """The scheme whose `str` is this text, or None if there is none."""
    if match := _STORED_SCHEME.fullmatch(stored):
        activations = _parse_numbers(*match.group(4, 5, 6)) if match[4] else Numbers()
        scheme = Scheme(_parse_numbers(*match.group(1, 2, 3)), activations)
        return scheme if str(scheme) == stored else None
    return next((scheme for scheme in (Scheme(), UNKNOWN) if str(scheme) == stored), None)


def display_scheme(stored: str) -> str:
    """The display name of a scheme that a report stores. Other text is returned as it is."""
    scheme = parse_scheme(stored)
    return stored if scheme is None else scheme.display_name


def _parse_numbers(prefix: str, bits: str, group: str | None) -> Numbers:
    return Numbers("int" if prefix == "int" else "float", int(bits), int(group) if group else None)


def _format_name(numbers: Numbers) -> list[str]:
    """A number format's name, then its group size unless the name implies it."""
    if numbers.kind == "float" and (name := _MICROSCALED.get((numbers.bits, numbers.group or 0))):
        return [name]
    name = f"{'INT' if numbers.kind == 'int' else 'FP'}{numbers.bits}"
    return [name, f"group {numbers.group}"] if numbers.group else [name]
