"""What `Report.layer` returns."""

from typing import TYPE_CHECKING

from quantcheck._judge.findings import modules_named
from quantcheck._report import frames, pages, summary, tables
from quantcheck._report.console import plain_text, rich_tables
from quantcheck._report.headline import Metric
from quantcheck._report.summary import FindingGroup
from quantcheck._report.tables import Table, none_as_inf
from quantcheck._report.text import number, percent, quoted
from quantcheck._schema.report import Layer, Module, Results

if TYPE_CHECKING:
    import pandas as pd

_WORST_TOKENS = 8


class LayerView:
    """One layer: its findings and metrics, and DataFrames of its modules, tokens and channels."""

    def __init__(self, results: Results, layer: Layer) -> None:
        self._results, self._layer = results, layer

    @property
    def modules(self) -> "pd.DataFrame":
        """The layer's rows of `Report.modules`."""
        return frames.modules(self._results, self._layer.layer)

    @property
    def tokens(self) -> "pd.DataFrame":
        """The layer's own error and drift on each replayed token, the worst first."""
        errors = frames.token_errors(self._results.replays)
        own = errors[errors["layer"] == self._layer.layer].drop(columns="layer")
        return own.sort_values(
            ["own_error", "drift"], ascending=False, na_position="first", ignore_index=True
        )

    @property
    def channels(self) -> "pd.DataFrame":
        """The channels of the residual stream that hold most of the layer's own error."""
        return frames.channels(self._layer)

    def _repr_html_(self) -> str:
        return pages.render(
            "layer",
            layer=self._layer.layer,
            groups=self._finding_groups(),
            metrics=self._metrics(),
            **self._tables(),
        )

    def __repr__(self) -> str:
        metrics = ", ".join(f"{metric.name.lower()} {metric.value}" for metric in self._metrics())
        lines = [f"Layer {self._layer.layer}: {metrics}"]
        for group in self._finding_groups():
            lines.append(f"{group.label.upper()} {group.finding.code}: {group.finding.message}")
        return plain_text(rich_tables(self._tables().values(), lines))

    def _modules(self) -> list[Module]:
        return [module for module in self._results.modules if module.layer == self._layer.layer]

    def _finding_groups(self) -> list[FindingGroup]:
        """Return the findings that are located in the layer, or name one of its modules."""
        names = {module.module for module in self._modules()}

        def is_in_layer(group: FindingGroup) -> bool:
            location = group.finding.location
            if location is not None and location.layer == self._layer.layer:
                return True
            return bool(names & modules_named(group.finding))

        return list(filter(is_in_layer, summary.finding_groups(self._results)))

    def _metrics(self) -> list[Metric]:
        layer, metrics = self._layer, []
        if summary.has_layer_errors(self._results):
            meaning = "On the reference's input"
            if layer.own_error_limit is not None:
                meaning += f". Its format is allowed {percent(layer.own_error_limit)}"
            metrics.append(Metric("Own error", percent(layer.own_error), meaning))
            for name, error in layer.sublayers.items():
                value = percent(error if isinstance(error, float | int) else None)
                metrics.append(Metric(name, value, "This part's own error"))
            metrics.append(
                Metric("Drift", percent(layer.drift), "The error that it inherits and adds")
            )
        if layer.absmax is not None or layer.non_finite:
            meaning = "Its largest activation"
            if layer.absmax_reference is not None:
                meaning += f". The reference's is {number(layer.absmax_reference)}"
            metrics.append(Metric("Peak", number(layer.absmax), meaning))
        return metrics

    def _tables(self) -> dict[str, Table]:
        return {
            "modules": tables.modules("Projections", self._modules(), tables.MODULE_NOTE),
            "tokens": self._worst_tokens(),
            "channels": Table(
                "Worst channels",
                ("Channel", "Share of the error"),
                [
                    (str(worst.channel), percent(worst.share))
                    for worst in self._layer.worst_channels
                ],
                "Of the residual stream that it writes to.",
            ),
        }

    def _worst_tokens(self) -> Table:
        index = self._layer.layer
        errors = [
            (error, replay, position)
            for replay in self._results.replays
            if index < len(replay.own_error)
            for position, error in enumerate(replay.own_error[index])
        ]
        worst = sorted(errors, key=lambda entry: -none_as_inf(entry[0]))[:_WORST_TOKENS]
        return Table(
            "Worst tokens",
            ("Prompt", "Position", "Token", "Own error"),
            [
                (str(replay.prompt), str(position), quoted(replay.text[position]), percent(error))
                for error, replay, position in worst
            ],
            f"Of the {len(errors):,} that were replayed.",
        )
