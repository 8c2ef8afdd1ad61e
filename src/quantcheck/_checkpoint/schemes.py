"""The number formats of a module's weights and activations."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Numbers:
    """A number format. `group` values share a scale; None is a whole row or more."""

    kind: Literal["int", "float"] = "float"
    bits: int = 16
    group: int | None = None
    static: bool = False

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

    def __str__(self) -> str:
        if self.bits >= 16 or self == UNKNOWN:
            return "unquantized" if self.bits else "unknown"
        activations = f", {self.activations} activations" if self.activations.bits < 16 else ""
        return f"{self.weights} weights{activations}"


# Quantized in a way that no reader knows. Nothing says what it should cost.
UNKNOWN = Scheme(Numbers(bits=0))
FP8, FP4 = Numbers("float", 8), Numbers("float", 4, 16)


def narrowest(schemes: Iterable[Scheme]) -> Scheme:
    return min(schemes, key=lambda it: (it.bits, it.activations.bits), default=Scheme())
