"""What `Explorer.restore` returns."""

from dataclasses import dataclass

from quantcheck import _report
from quantcheck._report.summary import Statistic
from quantcheck._report.tables import Table
from quantcheck._report.text import counted, number, printable, size


@dataclass(frozen=True)
class WhatIf:
    """Mean KL on the text prompts, with `modules` from the reference and as QUANT is."""

    modules: list[str]
    kl: float
    kl_before: float
    added_bytes: int
    weight_bytes: int

    def __repr__(self) -> str:
        said = ", ".join(
            f"{it.name[0].lower()}{it.name[1:]} {it.value}" for it in self._statistics()
        )
        return printable(f"With {counted(len(self.modules), 'module')} in 16 bits: {said}")

    def _repr_html_(self) -> str:
        note = "With whatever vLLM fuses them with, or shares a changed basis with them."
        restored = Table("Restored", ("Module",), [(it,) for it in self.modules], note)
        return _report.pages.fragment("what_if", statistics=self._statistics(), restored=restored)

    def _statistics(self) -> list[Statistic]:
        share = self.added_bytes / self.weight_bytes
        return [
            Statistic(
                "Mean KL",
                f"{number(self.kl_before)} → {number(self.kl)}",
                "As it is, then with these modules from the reference",
            ),
            Statistic("Added size", size(self.added_bytes), f"{share:.1%} of its weights"),
        ]
