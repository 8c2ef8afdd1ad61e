"""Figures of several candidates."""

import itertools

import plotly.graph_objects as go

from quantcheck._report import plotting, summary
from quantcheck._report.candidates import Candidate
from quantcheck._report.plotting import PALETTE, Plot, label


def _layers(candidates: list[Candidate]) -> go.Figure | None:
    coloured = zip(candidates, itertools.cycle(PALETTE))
    measured = [pair for pair in coloured if summary.has_layer_errors(pair[0].results)]
    if not measured:
        return None
    figure = plotting.canvas("layer", "own error", height=380)
    for it, colour in measured:
        layers = it.results.layers
        x, y = [layer.layer for layer in layers], [layer.own_error for layer in layers]
        plotting.line(figure, _name(it), x, y, colour)
    errors = [layer.own_error for it, _ in measured for layer in it.results.layers]
    top = max((it for it in errors if it is not None), default=1.0)
    for it, _ in measured:
        broken = [layer.layer for layer in it.results.layers if layer.own_error is None]
        plotting.crosses(figure, broken, [top] * len(broken), f"{_name(it)}: not finite")
    plotting.percent_axis(figure, errors)
    ticks = plotting.whole_ticks(max(len(it.results.layers) for it, _ in measured))
    return figure.update_layout(hovermode="x unified", showlegend=True, xaxis=ticks)


def _size(candidates: list[Candidate]) -> go.Figure | None:
    figure = plotting.canvas("weights on disk, in bytes", "mean KL, in nats")
    for it, colour in zip(candidates, itertools.cycle(PALETTE)):
        logits, weight = it.results.logits, it.results.run.quantized.weight_bytes
        if logits is None or logits.kl_mean is None or weight is None:
            continue
        low, high = (logits.kl_mean if end is None else end for end in logits.kl_interval)
        figure.add_scatter(
            name=f"{_name(it)} ({it.results.verdict})",
            x=[weight],
            y=[logits.kl_mean],
            error_y={"array": [high - logits.kl_mean], "arrayminus": [logits.kl_mean - low]},
            mode="markers",
            marker={"size": 11, "color": colour},
        )
    figure.update_xaxes(rangemode="tozero", exponentformat="SI", ticksuffix="B")
    figure.update_yaxes(rangemode="tozero", hoverformat=".3g")
    return figure.update_layout(showlegend=True) if figure.data else None


def _name(candidate: Candidate) -> str:
    """Paths differ at their ends."""
    name = candidate.name
    return label(name if len(name) <= 64 else "…" + name[-63:])


PLOTS = {
    "layers": Plot(
        "Own error by layer",
        "The error that each layer makes when it is given the reference's input. Lower is better.",
        _layers,
    ),
    "size": Plot(
        "Size against loss",
        "Down and to the left is better. Each bar is a 95% interval over that candidate's own "
        "prompts, so the table's paired KL is the sharper test.",
        _size,
    ),
}
