"""What `Report.layer` and `Report.token_view` return. Each shows itself in a notebook."""

import io
from typing import TYPE_CHECKING

from rich.console import Console, Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from quantcheck import _report
from quantcheck._judge.findings import modules_named
from quantcheck._report import summary, tables
from quantcheck._report.passages import Passages
from quantcheck._report.summary import Statistic, Thread
from quantcheck._report.tables import Table, badness
from quantcheck._report.text import number, percent, printable, quoted
from quantcheck._schema.report import Layer, Results

if TYPE_CHECKING:
    import pandas as pd

_WORST_TOKENS = 8


def for_terminal(lines: list[str], shown: list[Table]) -> RenderableType:
    parts: list[RenderableType] = [Text(printable(line)) for line in lines]
    for table in (it for it in shown if it.rows):
        grid = RichTable(box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="dim")
        for header in table.headers:
            grid.add_column(Text(printable(header)), overflow="fold")
        for row in table.rows:
            grid.add_row(*(Text(printable(cell)) for cell in row))
        parts += [*([Text()] if parts else []), Text(table.title, "bold"), grid]
        parts += [Text(printable(table.note), "dim")] if table.note else []
    return Group(*parts)


def as_text(shown: RenderableType, width: int = 120) -> str:
    output = io.StringIO()
    Console(file=output, width=width, color_system=None, force_jupyter=False).print(shown)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


class TokenView:
    """The scored text, shaded by KL, with both models' top choices."""

    def __init__(self, view: Passages) -> None:
        self._view = view

    def _repr_html_(self) -> str:
        return _report.pages.fragment("tokens", view=self._view)

    def __repr__(self) -> str:
        headings = [it.heading for it in self._view.shown] or ["This report holds no tokens."]
        return as_text(for_terminal(headings, [self._view.worst]))


class LayerView:
    """One layer: its findings and figures, and frames of its modules, tokens and channels."""

    def __init__(self, results: Results, layer: Layer) -> None:
        self._results, self._layer = results, layer

    @property
    def modules(self) -> "pd.DataFrame":
        """Its rows of `Report.modules`."""
        return _report.frames.modules(self._results, self._layer.layer)

    @property
    def tokens(self) -> "pd.DataFrame":
        """Its own error and drift on each replayed token, the worst first."""
        return _report.frames.replayed_tokens(self._results, self._layer.layer)

    @property
    def channels(self) -> "pd.DataFrame":
        """The channels of the residual stream that hold most of its own error."""
        return _report.frames.channels(self._layer)

    def _repr_html_(self) -> str:
        return _report.pages.fragment(
            "layer",
            layer=self._layer.layer,
            threads=self._threads(),
            statistics=self._statistics(),
            **self._tables(),
        )

    def __repr__(self) -> str:
        figures = ", ".join(f"{it.name.lower()} {it.value}" for it in self._statistics())
        lines = [f"Layer {self._layer.layer}: {figures}"]
        for thread in self._threads():
            lines.append(f"{thread.label.upper()} {thread.finding.code}: {thread.finding.message}")
        return as_text(for_terminal(lines, list(self._tables().values())))

    def _threads(self) -> list[Thread]:
        here = {it.module for it in self._results.modules if it.layer == self._layer.layer}

        def is_here(thread: Thread) -> bool:
            place = thread.finding.location
            named = here & modules_named(thread.finding)
            return bool(named) or (place is not None and place.layer == self._layer.layer)

        return list(filter(is_here, summary.threads(self._results)))

    def _statistics(self) -> list[Statistic]:
        layer, found = self._layer, []
        if summary.has_layer_errors(self._results):
            limit = layer.own_error_limit
            explained = "" if limit is None else f". Its format is allowed {percent(limit)}"
            found.append(
                Statistic(
                    "Own error", percent(layer.own_error), f"On the reference's input{explained}"
                )
            )
            for name, error in layer.sublayers.items():
                shown = percent(error if isinstance(error, float | int) else None)
                found.append(Statistic(name, shown, "This part's own error"))
            found.append(
                Statistic("Drift", percent(layer.drift), "The error that it inherits and adds")
            )
        if layer.absmax is not None or layer.non_finite:
            theirs = layer.absmax_reference
            against = "" if theirs is None else f". The reference's is {number(theirs)}"
            found.append(
                Statistic("Peak", number(layer.absmax), f"Its largest activation{against}")
            )
        return found

    def _tables(self) -> dict[str, Table]:
        index = self._layer.layer
        inside = [it for it in self._results.modules if it.layer == index]
        errors = [
            (it.prompt, position, it.text[position], error)
            for it in self._results.replays
            if index < len(it.own_error)
            for position, error in enumerate(it.own_error[index])
        ]
        worst = sorted(errors, key=lambda it: -badness(it[3]))[:_WORST_TOKENS]
        return {
            "modules": tables.modules("Projections", inside, tables.MODULE_NOTE),
            "tokens": Table(
                "Worst tokens",
                ("Prompt", "Position", "Token", "Own error"),
                [(str(it[0]), str(it[1]), quoted(it[2]), percent(it[3])) for it in worst],
                f"Of the {len(errors):,} that were replayed.",
            ),
            "channels": Table(
                "Worst channels",
                ("Channel", "Share of the error"),
                [(str(it.channel), percent(it.share)) for it in self._layer.worst_channels],
                "Of the residual stream that it writes to.",
            ),
        }
