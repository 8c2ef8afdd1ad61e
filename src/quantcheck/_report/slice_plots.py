"""Plots of KL by kind of prompt and by position, each beside its RTN baseline."""

import plotly.graph_objects as go

from quantcheck._report import plotting
from quantcheck._report.plotting import BLUE, GREY, label
from quantcheck._report.tables import none_as_inf
from quantcheck._report.text import shortened
from quantcheck._schema.report import Logits, Results, Slice

_MOST_KINDS = 16


def by_kind(results: Results) -> go.Figure | None:
    if not (results.logits and results.logits.by_kind):
        return None
    kinds = sorted(results.logits.by_kind, key=lambda kind: -none_as_inf(kind.kl_mean))
    return _bars(results.logits, kinds[:_MOST_KINDS], "Kind of prompt")


def by_position(results: Results) -> go.Figure | None:
    if not (results.logits and results.logits.by_position):
        return None
    return _bars(results.logits, results.logits.by_position, "Position")


def _bars(logits: Logits, rows: list[Slice], title: str) -> go.Figure:
    figure, places = plotting.canvas(title, "Mean KL", height=320), list(range(len(rows)))
    series = {"quantized": ([row.kl_mean for row in rows], BLUE)}
    if logits.kl_rtn is not None:
        name = "RTN in W4A16" if logits.rtn and logits.rtn.scheme else "RTN"
        series[name] = [row.kl_rtn for row in rows], GREY
    for name, (values, colour) in series.items():
        figure.add_bar(
            name=name,
            x=places,
            y=values,
            marker_color=colour,
            customdata=[row.tokens for row in rows],
            hovertemplate="%{y:.3g}, on %{customdata:,} tokens",
        )
    if logits.kl_floor:
        ends, floor = [-0.5, len(rows) - 0.5], [logits.kl_floor] * 2
        plotting.line(figure, "noise floor", ends, floor, plotting.BLACK, dash="dot", width=1)
    broken = [place for place in places if rows[place].kl_mean is None]
    plotting.crosses(figure, broken, [0] * len(broken))
    names = [label(shortened(row.name, 20)) for row in rows]
    figure.update_xaxes(tickvals=places, ticktext=names).update_yaxes(rangemode="tozero")
    return figure.update_layout(showlegend=True, barmode="group")
