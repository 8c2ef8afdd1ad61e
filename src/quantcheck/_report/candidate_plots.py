"""The Plotly figures of several candidates."""

import itertools

import plotly.graph_objects as go

from quantcheck._report import plotting, summary
from quantcheck._report.candidates import Candidate
from quantcheck._report.plotting import PALETTE, Plot, label


def candidates_figure(candidates: list[Candidate], name: str) -> go.Figure:
    """Draw one of `PLOTS` by its name, with its title."""
    return plotting.standalone(PLOTS, name, candidates)


def _layers(candidates: list[Candidate]) -> go.Figure | None:
    series = [
        (_legend_name(candidate), candidate.results.layers, colour)
        for candidate, colour in zip(candidates, itertools.cycle(PALETTE))
        if summary.has_layer_errors(candidate.results)
    ]
    if not series:
        return None
    figure = plotting.canvas("layer", "own error", height=380)
    for name, layers, colour in series:
        x, y = [layer.layer for layer in layers], [layer.own_error for layer in layers]
        plotting.line(figure, name, x, y, colour)
    errors = [layer.own_error for _, layers, _ in series for layer in layers]
    top = max((error for error in errors if error is not None), default=1.0)
    for name, layers, _ in series:
        non_finite = [layer.layer for layer in layers if layer.own_error is None]
        plotting.crosses(figure, non_finite, [top] * len(non_finite), f"{name}: not finite")
    plotting.percent_axis(figure, errors)
    ticks = plotting.integer_ticks(max(len(layers) for _, layers, _ in series))
    return figure.update_layout(hovermode="x unified", showlegend=True, xaxis=ticks)


def _size(candidates: list[Candidate]) -> go.Figure | None:
    figure = plotting.canvas("weights on disk, in bytes", "mean KL, in nats")
    for candidate, colour in zip(candidates, itertools.cycle(PALETTE)):
        results = candidate.results
        logits, weight_bytes = results.logits, results.run.quantized.weight_bytes
        if logits is None or logits.kl_mean is None or weight_bytes is None:
            continue
        low, high = (logits.kl_mean if end is None else end for end in logits.kl_interval)
        figure.add_scatter(
            name=f"{_legend_name(candidate)} ({results.verdict})",
            x=[weight_bytes],
            y=[logits.kl_mean],
            error_y={"array": [high - logits.kl_mean], "arrayminus": [logits.kl_mean - low]},
            mode="markers",
            marker={"size": 11, "color": colour},
        )
    figure.update_xaxes(rangemode="tozero", exponentformat="SI", ticksuffix="B")
    figure.update_yaxes(rangemode="tozero", hoverformat=".3g")
    return figure.update_layout(showlegend=True) if figure.data else None


def _legend_name(candidate: Candidate) -> str:
    """Truncate a candidate's name from the left, since paths differ at their ends."""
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
