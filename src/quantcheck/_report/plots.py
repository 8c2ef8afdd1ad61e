"""A report's figures."""

import math
from dataclasses import replace

import numpy as np
import plotly.graph_objects as go

from quantcheck._report import plotting, summary
from quantcheck._report.plotting import BLACK, BLUE, GREY, HEAT, ORANGE, RED, Plot, label
from quantcheck._report.tables import excess
from quantcheck._report.text import number, percent, quoted, shortened
from quantcheck._schema.report import End, Layer, Module, Results
from quantcheck._thresholds import FP16_MAX, PROBE_MARGIN

_MOST_PROJECTIONS = 24
_LEAST_KL, _BINS_PER_DECADE = 1e-5, 5
_MOST_STEPS = 256


def _layers(results: Results) -> go.Figure | None:
    if not summary.has_layer_errors(results):
        return None
    x = [it.layer for it in results.layers]
    own, drift, limit = (
        [getattr(it, name) for it in results.layers]
        for name in ("own_error", "drift", "own_error_limit")
    )
    figure = plotting.canvas("layer", "error")
    figure.add_scatter(
        name="own error allowed for its format",
        x=x,
        y=limit,
        mode="lines",
        line={"width": 0, "shape": "hvh"},
        fill="tozeroy",
        fillcolor="rgba(0,158,115,0.13)",
    )
    plotting.line(figure, "drift", x, drift, GREY, dash="dot")
    plotting.line(figure, "own error", x, own, BLUE)
    top = max((it for it in (*own, *drift) if it is not None), default=0) or 0.01
    placed = {layer: top if it is None else it for layer, it in zip(x, own, strict=True)}
    broken = [layer for layer, it in zip(x, own, strict=True) if it is None]
    defects = sorted(summary.defective_layers(results) & set(x))
    plotting.crosses(figure, broken, [top] * len(broken))
    plotting.rings(figure, defects, [placed[layer] for layer in defects])
    plotting.percent_axis(figure, own)
    # The data set the scale, and the band may run off the top.
    if figure.layout.yaxis.type != "log":
        figure.update_yaxes(range=[0, 1.15 * top])
    return figure.update_layout(hovermode="x unified", xaxis=plotting.whole_ticks(len(x)))


def _heatmap(results: Results) -> go.Figure | None:
    replays = results.replays
    maps = {
        title: np.hstack([np.array(getattr(it, name), dtype=np.float64) for it in replays])
        for name, title in (("own_error", "own error"), ("drift", "drift"))
        if len(depths := {len(getattr(it, name)) for it in replays}) == 1 and depths != {0}
    }
    if not any(it.size for it in maps.values()):
        return None
    tokens = [
        f"prompt {it.prompt}, token {position}: {label(quoted(text[:40]))}"
        for it in replays
        for position, text in enumerate(it.text)
    ]
    figure = plotting.canvas("tokens, in order", "layer", height=400)
    for index, (title, values) in enumerate(maps.items()):
        finite = values[np.isfinite(values)]
        # A few wild tokens would otherwise leave the rest without a colour.
        top = min(max(float(np.percentile(finite, 99.5)) if finite.size else 0, 0.2), 2.0)
        figure.add_heatmap(
            name=title,
            x=tokens,
            z=values.clip(max=1e30).astype(np.float32),
            zmin=0,
            zmax=top,
            colorscale=HEAT,
            colorbar={"tickformat": ".0%", "thickness": 12, "title": {"text": title}},
            hovertemplate=f"%{{x}}<br>layer %{{y}}: {title} %{{z:,.1%}}<extra></extra>",
            hoverongaps=False,
            visible=index == 0,
        )
    starts = np.cumsum([0, *(len(it.text) for it in replays)])[:-1]
    for start in starts[1:]:
        figure.add_vline(x=start - 0.5, line={"color": GREY, "width": 1})
    buttons = [
        {"label": title, "method": "restyle", "args": [{"visible": [it == title for it in maps]}]}
        for title in maps
    ]
    menu = {"type": "buttons", "direction": "right", "x": 1, "y": 1.01, "yanchor": "bottom"}
    return figure.update_layout(
        # What is not finite has no cell, and this shows through.
        plot_bgcolor=BLACK,
        updatemenus=[menu | {"buttons": buttons}],
        xaxis={
            "type": "category",
            "tickvals": starts.tolist(),
            "ticktext": [f"prompt {it.prompt}" for it in replays],
            "ticks": "outside",
        },
        yaxis={"showgrid": False, **plotting.whole_ticks(len(replays[0].own_error))},
    )


def _modules(results: Results) -> go.Figure | None:

    # Parts of one fused tensor share a name, and the worst of them is shown.
    cells: dict[str, dict[int, Module]] = {}
    for it in results.modules:
        if it.layer is not None:
            row = cells.setdefault(it.module.partition(f".{it.layer}.")[2] or it.module, {})
            row[it.layer] = max(row.get(it.layer, it), it, key=excess)
    if not cells:
        return None
    worst = sorted(cells, key=lambda name: -max(map(excess, cells[name].values())))
    names = [name for name in cells if name in worst[:_MOST_PROJECTIONS]]
    x = sorted({layer for name in names for layer in cells[name]})
    grid = [[cells[name].get(layer) for layer in x] for name in names]

    def hover(it: Module) -> str:
        return (
            f"{label(shortened(it.module, 120))}<br>error {percent(it.error)}, expected "
            f"{percent(it.expected_error)}, gain {number(it.gain)}"
        )

    figure = plotting.canvas("layer", "", height=130 + 26 * len(names))
    figure.add_heatmap(
        x=x,
        z=[[it and min(excess(it), 1e9) for it in row] for row in grid],
        text=[[hover(it) if it else "" for it in row] for row in grid],
        zmin=0.5,
        zmax=PROBE_MARGIN,
        colorscale=HEAT,
        colorbar={"ticksuffix": "×", "thickness": 12, "title": {"text": "of expected"}},
        hovertemplate="%{text}<extra></extra>",
        hoverongaps=False,
        xgap=1,
        ygap=1,
    )
    named = summary.defective_modules(results)
    defects = [
        (it.layer, y) for y, row in enumerate(grid) for it in row if it and it.module in named
    ]
    plotting.rings(figure, [it[0] for it in defects], [it[1] for it in defects], BLACK)
    ticks = {"tickvals": list(range(len(names))), "ticktext": [label(it[-48:]) for it in names]}
    return figure.update_layout(
        xaxis={"range": [x[0] - 0.5, x[-1] + 0.5], **plotting.whole_ticks(len(x))},
        yaxis={"range": [len(names) - 0.5, -0.5], "showgrid": False, **ticks},
    )


def _kl(results: Results) -> go.Figure | None:
    kl = np.array([value for it in results.tokens for value in it.kl], dtype=float)
    if not kl.size:
        return None
    powers = np.log10(kl[np.isfinite(kl)].clip(min=_LEAST_KL))
    low, high = math.floor(powers.min(initial=-1)), math.ceil(powers.max(initial=0))
    counts, edges = np.histogram(powers, (high - low) * _BINS_PER_DECADE, (low, high))
    bounds = [f"{10**edge:.2g}" if 10**edge > 1.01 * _LEAST_KL else "0" for edge in edges]
    figure = plotting.canvas("KL of one token, in nats (log scale)", "tokens", height=300)
    figure.add_bar(
        name="tokens",
        x=((edges[:-1] + edges[1:]) / 2).tolist(),
        y=counts.tolist(),
        hovertext=[f"KL {bounds[i]} to {bounds[i + 1]}" for i in range(len(counts))],
        hovertemplate="%{hovertext}: %{y:,} tokens<extra></extra>",
        marker_color=BLUE,
    )
    if broken := len(kl) - len(powers):
        figure.add_bar(name="not finite", x=[high + 0.5], y=[broken], width=0.2, marker_color=BLACK)
    logits = results.logits
    marks = {"mean": logits.kl_mean, "p99": logits.kl_p99} if logits else {}
    for (name, value), side in zip(marks.items(), ("top left", "top right"), strict=False):
        if value and value > _LEAST_KL:
            figure.add_vline(
                x=math.log10(value),
                line={"color": BLACK, "width": 1, "dash": "dash"},
                annotation={"text": f"{name} {number(value)}", "yanchor": "bottom"},
                annotation_position=side,
            )
    ticks = list(range(low, high + 1, (high - low) // 12 + 1))
    texts = [f"{10.0**it:g}" if 10.0**it > 1.01 * _LEAST_KL else f"≤{_LEAST_KL:g}" for it in ticks]
    return figure.update_layout(bargap=0.06, xaxis={"tickvals": ticks, "ticktext": texts})


def _entropy(results: Results) -> go.Figure | None:
    if not any(it.entropy_quantized for it in results.tokens):
        return None
    longest = max(len(it.text) for it in results.tokens)
    # Few prompts get far, so later steps are pooled in ever wider bands.
    starts = np.unique(np.geomspace(1, longest + 1, 48, endpoint=False).astype(int))
    is_long = longest > _MOST_STEPS
    x = f"step: tokens into the answer or text{' (log scale)' if is_long else ''}"
    figure = plotting.canvas(x, "mean entropy, in nats", height=300)
    for side, colour in (("reference", GREY), ("quantized", ORANGE)):
        series = [np.array(getattr(it, f"entropy_{side}"), dtype=float) for it in results.tokens]
        if not (values := np.concatenate(series)).size:
            continue
        steps = np.concatenate([np.arange(1, len(it) + 1) for it in series])
        bands = np.searchsorted(starts, steps, side="right") - 1
        counts = np.bincount(bands)
        means = np.bincount(bands, values) / counts.clip(min=1)
        at = starts[: len(means)]
        plotting.line(figure, side, at.tolist(), means.round(3).tolist(), colour, width=2)
        broken = at[~np.isfinite(means)].tolist()
        plotting.crosses(figure, broken, [0] * len(broken))
    figure.update_xaxes(type="log" if is_long else "linear").update_yaxes(rangemode="tozero")
    return figure.update_layout(hovermode="x unified", showlegend=True)


def _peaks(results: Results) -> go.Figure | None:
    layers = results.layers
    if not any(it.absmax is not None or it.non_finite for it in layers):
        return None
    places: dict[int, Layer | End] = {it.layer: it for it in layers}
    last = max(places)
    ends = dict(zip((-1, last + 1, last + 2), results.ends, strict=False))
    figure = plotting.canvas("layer", "peak (log scale)", height=320)
    x = list(places)
    if any(it.absmax_reference is not None for it in layers):
        plotting.line(figure, "reference", x, [it.absmax_reference for it in layers], GREY, width=4)
    plotting.line(figure, "quantized", x, [it.absmax for it in layers], ORANGE, width=2)
    if ends:
        figure.add_scatter(
            name="embedding, final norm, head",
            x=list(ends),
            y=[it.absmax for it in ends.values()],
            hovertext=[label(shortened(it.module, 120)) for it in ends.values()],
            hovertemplate="%{hovertext}: %{y}<extra></extra>",
            mode="markers",
            marker={"symbol": "diamond", "color": ORANGE, "size": 8},
        )
    limit = f"float16 ends at {FP16_MAX:,.0f}"
    plotting.line(figure, limit, [-1, last + 2], [FP16_MAX] * 2, RED, dash="dash", width=1.5)
    broken = [at for at, it in (places | ends).items() if it.non_finite]
    plotting.crosses(figure, broken, [2 * FP16_MAX] * len(broken))
    figure.update_xaxes(tickvals=x[:: plotting.whole_ticks(len(x))["dtick"]])
    return figure.update_yaxes(type="log", hoverformat=",.4~r", dtick=1)


def _size(results: Results) -> go.Figure | None:
    if not (results.repair and (steps := results.repair.steps)):
        return None
    figure = plotting.canvas("added size, in MB", "mean KL", height=300)
    x = [it.added_bytes / 1e6 for it in steps]
    plotting.line(figure, "prompts that chose", x, [it.kl_choosing for it in steps], GREY)
    plotting.line(figure, "prompts that confirmed", x, [it.kl_confirming for it in steps], ORANGE)
    plotting.line(figure, "all", x, [it.kl for it in steps], BLUE)
    if (budget := results.run.max_kl) is not None:
        plotting.line(figure, "budget", [0, max(x)], [budget] * 2, RED, dash="dash", width=1.5)
    for at, step in zip(x, steps, strict=True):
        if step.groups == results.repair.groups > 0:
            figure.add_annotation(x=at, y=step.kl, text="kept", ay=34, ax=0)
    return figure.update_yaxes(rangemode="tozero").update_layout(hovermode="x unified")


_PLOTS = {
    "size": Plot(
        "KL against size",
        "Each point keeps more fused groups in 16 bits, those that gain most for their size first.",
        _size,
    ),
    "layers": Plot(
        "Error by layer",
        "Own error is the error that a layer makes when it is given the reference's input, so a "
        "spike is where to look. Drift also holds what the layer inherits. A layer inside the band "
        "can still have a defect that only its projections show.",
        _layers,
        "layers",
    ),
    "heatmap": Plot(
        "Error by layer and token",
        "Darker is more error. A healthy model has darker rows and columns too: some layers and "
        "tokens lose more to rounding. Only a finding makes one a defect. Black is not finite.",
        _heatmap,
        "layers",
    ),
    "modules": Plot(
        "Projections by layer",
        "Each projection's error on fixed inputs, as a multiple of what its format should cost. "
        "About 1× is healthy.",
        _modules,
        "probes",
    ),
    "kl": Plot(
        "KL distribution",
        "How far each token's prediction is from the reference's. Rounding moves most tokens a "
        "little; a heap on the right means that many predictions changed outright.",
        _kl,
        "logits",
    ),
    "entropy": Plot(
        "Entropy by step",
        "How unsure the model is of the next token, along the scored text. A healthy model "
        "stays near its reference. Near 0, sampling has no choices left.",
        _entropy,
        "logits",
    ),
    "peaks": Plot(
        "Peaks against the float16 limit",
        "The largest activation in each layer. A model that nears the red line must not be served "
        "in float16.",
        _peaks,
        "range",
    ),
}


def plots_of(results: Results) -> dict[str, Plot]:
    """A check can be skipped after it has measured, and then its figures can't be trusted."""
    skipped = {it.name for it in results.checks if it.status == "skipped"}
    return {
        name: replace(it, title=f"{it.title} (unreliable: the {it.check} check was skipped)")
        if it.check in skipped
        else it
        for name, it in _PLOTS.items()
    }
