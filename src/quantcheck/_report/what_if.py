"""What `Explorer.restore` returns."""

from dataclasses import dataclass

from quantcheck._report import pages
from quantcheck._report.headline import Metric
from quantcheck._report.tables import Table
from quantcheck._report.text import counted, number, printable, size


@dataclass(frozen=True)
class WhatIf:
    """Mean KL on the text prompts, with `modules` restored from the reference and without."""

    modules: list[str]
    kl: float
    kl_before: float
    added_bytes: int
    weight_bytes: int

    def __repr__(self) -> str:
        metrics = ", ".join(
            f"{metric.name[0].lower()}{metric.name[1:]} {metric.value}"
            for metric in self._metrics()
        )
        return printable(f"With {counted(len(self.modules), 'module')} in 16 bits: {metrics}")

    def _repr_html_(self) -> str:
        note = "With whatever vLLM fuses them with, or shares a changed basis with them."
        restored = Table("Restored", ("Module",), [(name,) for name in self.modules], note)
        return pages.render("what_if", metrics=self._metrics(), restored=restored)

    def _metrics(self) -> list[Metric]:
        share = self.added_bytes / self.weight_bytes
        return [
            Metric(
                "Mean KL",
                f"{number(self.kl_before)} → {number(self.kl)}",
                "As it is, then with these modules from the reference",
            ),
            Metric("Added size", size(self.added_bytes), f"{share:.1%} of its weights"),
        ]
