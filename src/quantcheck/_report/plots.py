"""A report's Plotly figures."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import plotly.graph_objects as go

from quantcheck._report import plotting, slice_plots, summary
from quantcheck._report.plotting import BLACK, BLUE, GREY, HEAT, ORANGE, RED, Plot, label
from quantcheck._report.tables import error_ratio
from quantcheck._report.text import number, percent, quoted, shortened
from quantcheck._schema.report import End, Layer, Module, Results
from quantcheck._thresholds import FP16_MAX, PROBE_MARGIN

_MAX_PROJECTIONS = 24
_MIN_KL, _BINS_PER_DECADE = 1e-5, 5
_MAX_LINEAR_STEPS = 256


def report_figure(results: Results, name: str) -> go.Figure:
    """Draw one of a report's plots by its name, with its title."""
    return plotting.standalone(plots_of(results), name, results)


def plots_of(results: Results) -> dict[str, Plot]:
    """Return every plot by name, with a warning in the title of one whose check was skipped.

    A check can be skipped after it has measured, and then its data can't be trusted.
    """
    skipped = {check.name for check in results.checks if check.status == "skipped"}
    plots = dict(_PLOTS)
    for name, plot in _PLOTS.items():
        if plot.check in skipped:
            title = f"{plot.title} (unreliable: the {plot.check} check was skipped)"
            plots[name] = replace(plot, title=title)
    return plots


def _layers(results: Results) -> go.Figure | None:
    if not summary.has_layer_errors(results):
        return None
    x = [layer.layer for layer in results.layers]
    own_errors = [layer.own_error for layer in results.layers]
    drift = [layer.drift for layer in results.layers]
    figure = plotting.canvas("layer", "error")
    figure.add_scatter(
        name="own error allowed for its format",
        x=x,
        y=[layer.own_error_limit for layer in results.layers],
        mode="lines",
        line={"width": 0, "shape": "hvh"},
        fill="tozeroy",
        fillcolor="rgba(0,158,115,0.13)",
    )
    plotting.line(figure, "drift", x, drift, GREY, dash="dot")
    plotting.line(figure, "own error", x, own_errors, BLUE)
    top = max((error for error in (*own_errors, *drift) if error is not None), default=0) or 0.01
    heights = {
        layer.layer: top if layer.own_error is None else layer.own_error for layer in results.layers
    }
    non_finite = [layer.layer for layer in results.layers if layer.own_error is None]
    defects = sorted(summary.defective_layers(results) & set(x))
    plotting.crosses(figure, non_finite, [top] * len(non_finite))
    plotting.rings(figure, defects, [heights[layer] for layer in defects])
    plotting.percent_axis(figure, own_errors)
    # The data set the scale, and the band may run off the top.
    if figure.layout.yaxis.type != "log":
        figure.update_yaxes(range=[0, 1.15 * top])
    return figure.update_layout(hovermode="x unified", xaxis=plotting.integer_ticks(len(x)))


def _heatmap(results: Results) -> go.Figure | None:
    replays, maps = results.replays, {}
    for name, title in (("own_error", "own error"), ("drift", "drift")):
        depths = {len(getattr(replay, name)) for replay in replays}
        if len(depths) == 1 and depths != {0}:
            by_prompt = [np.array(getattr(replay, name), dtype=np.float64) for replay in replays]
            maps[title] = np.hstack(by_prompt)
    if not any(values.size for values in maps.values()):
        return None
    tokens = [
        f"prompt {replay.prompt}, token {position}: {label(quoted(text[:40]))}"
        for replay in replays
        for position, text in enumerate(replay.text)
    ]
    figure = plotting.canvas("tokens, in order", "layer", height=400)
    for index, (title, values) in enumerate(maps.items()):
        finite = values[np.isfinite(values)]
        # A few outliers would otherwise leave the other tokens without a colour.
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
    starts = np.cumsum([0, *(len(replay.text) for replay in replays)])[:-1]
    for start in starts[1:]:
        figure.add_vline(x=start - 0.5, line={"color": GREY, "width": 1})
    buttons = [
        {
            "label": title,
            "method": "restyle",
            "args": [{"visible": [other == title for other in maps]}],
        }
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
            "ticktext": [f"prompt {replay.prompt}" for replay in replays],
            "ticks": "outside",
        },
        yaxis={"showgrid": False, **plotting.integer_ticks(len(replays[0].own_error))},
    )


def _modules(results: Results) -> go.Figure | None:
    # By name within a layer, then by layer. Parts of one fused tensor share a name, and the worst
    # of them is shown.
    cells: dict[str, dict[int, Module]] = {}
    for module in results.modules:
        if module.layer is not None:
            name = module.module.partition(f".{module.layer}.")[2] or module.module
            row = cells.setdefault(name, {})
            row[module.layer] = max(row.get(module.layer, module), module, key=error_ratio)
    if not cells:
        return None
    worst = sorted(cells, key=lambda name: -max(map(error_ratio, cells[name].values())))
    names = [name for name in cells if name in worst[:_MAX_PROJECTIONS]]
    x = sorted({layer for name in names for layer in cells[name]})
    grid = [[cells[name].get(layer) for layer in x] for name in names]

    def hover(module: Module) -> str:
        return (
            f"{label(shortened(module.module, 120))}<br>error {percent(module.error)}, expected "
            f"{percent(module.expected_error)}, gain {number(module.gain)}"
        )

    figure = plotting.canvas("layer", "", height=130 + 26 * len(names))
    figure.add_heatmap(
        x=x,
        z=[[min(error_ratio(cell), 1e9) if cell else None for cell in row] for row in grid],
        text=[[hover(cell) if cell else "" for cell in row] for row in grid],
        zmin=0.5,
        zmax=PROBE_MARGIN,
        colorscale=HEAT,
        colorbar={"ticksuffix": "×", "thickness": 12, "title": {"text": "of expected"}},
        hovertemplate="%{text}<extra></extra>",
        hoverongaps=False,
        xgap=1,
        ygap=1,
    )
    defective = summary.defective_modules(results)
    defects = [
        (cell.layer, y)
        for y, row in enumerate(grid)
        for cell in row
        if cell and cell.module in defective
    ]
    plotting.rings(figure, [layer for layer, _ in defects], [y for _, y in defects], BLACK)
    ticks = {"tickvals": list(range(len(names))), "ticktext": [label(name[-48:]) for name in names]}
    return figure.update_layout(
        xaxis={"range": [x[0] - 0.5, x[-1] + 0.5], **plotting.integer_ticks(len(x))},
        yaxis={"range": [len(names) - 0.5, -0.5], "showgrid": False, **ticks},
    )


def _kl(results: Results) -> go.Figure | None:
    kl = np.array([value for tokens in results.tokens for value in tokens.kl], dtype=float)
    if not kl.size:
        return None
    log_kl = np.log10(kl[np.isfinite(kl)].clip(min=_MIN_KL))
    low, high = math.floor(log_kl.min(initial=-1)), math.ceil(log_kl.max(initial=0))
    counts, edges = np.histogram(log_kl, (high - low) * _BINS_PER_DECADE, (low, high))
    bounds = [f"{10**edge:.2g}" if 10**edge > 1.01 * _MIN_KL else "0" for edge in edges]
    figure = plotting.canvas("KL of one token, in nats (log scale)", "tokens", height=300)
    figure.add_bar(
        name="tokens",
        x=((edges[:-1] + edges[1:]) / 2).tolist(),
        y=counts.tolist(),
        hovertext=[f"KL {start} to {stop}" for start, stop in pairwise(bounds)],
        hovertemplate="%{hovertext}: %{y:,} tokens<extra></extra>",
        marker_color=BLUE,
    )
    if non_finite := len(kl) - len(log_kl):
        figure.add_bar(
            name="not finite", x=[high + 0.5], y=[non_finite], width=0.2, marker_color=BLACK
        )
    logits = results.logits
    marks = {"mean": logits.kl_mean, "p99": logits.kl_p99} if logits else {}
    for (name, value), side in zip(marks.items(), ("top left", "top right"), strict=False):
        if value and value > _MIN_KL:
            figure.add_vline(
                x=math.log10(value),
                line={"color": BLACK, "width": 1, "dash": "dash"},
                annotation={"text": f"{name} {number(value)}", "yanchor": "bottom"},
                annotation_position=side,
            )
    ticks = list(range(low, high + 1, (high - low) // 12 + 1))
    texts = [
        f"{10.0**tick:g}" if 10.0**tick > 1.01 * _MIN_KL else f"≤{_MIN_KL:g}" for tick in ticks
    ]
    return figure.update_layout(bargap=0.06, xaxis={"tickvals": ticks, "ticktext": texts})


def _entropy(results: Results) -> go.Figure | None:
    if not any(tokens.entropy_quantized for tokens in results.tokens):
        return None
    longest = max(len(tokens.text) for tokens in results.tokens)
    # Few prompts get far, so later steps are pooled in ever wider bins.
    starts = np.unique(np.geomspace(1, longest + 1, 48, endpoint=False).astype(int))
    is_long = longest > _MAX_LINEAR_STEPS
    x_title = f"step: tokens into the answer or text{' (log scale)' if is_long else ''}"
    figure = plotting.canvas(x_title, "mean entropy, in nats", height=300)
    for side, colour in (("reference", GREY), ("quantized", ORANGE)):
        by_prompt = [
            np.array(getattr(tokens, f"entropy_{side}"), dtype=float) for tokens in results.tokens
        ]
        if not (values := np.concatenate(by_prompt)).size:
            continue
        steps = np.concatenate([np.arange(1, len(entropy) + 1) for entropy in by_prompt])
        bins = np.searchsorted(starts, steps, side="right") - 1
        means = np.bincount(bins, values) / np.bincount(bins).clip(min=1)
        x = starts[: len(means)]
        plotting.line(figure, side, x.tolist(), means.round(3).tolist(), colour, width=2)
        non_finite = x[~np.isfinite(means)].tolist()
        plotting.crosses(figure, non_finite, [0] * len(non_finite))
    figure.update_xaxes(type="log" if is_long else "linear").update_yaxes(rangemode="tozero")
    return figure.update_layout(hovermode="x unified", showlegend=True)


def _peaks(results: Results) -> go.Figure | None:
    layers = results.layers
    if not any(layer.absmax is not None or layer.non_finite for layer in layers):
        return None
    by_index: dict[int, Layer | End] = {layer.layer: layer for layer in layers}
    x, last = list(by_index), max(by_index)
    # The embedding is drawn before the first layer, and the final norm and lm_head after the last.
    ends = dict(zip((-1, last + 1, last + 2), results.ends, strict=False))
    figure = plotting.canvas("layer", "peak (log scale)", height=320)
    reference_peaks = [layer.absmax_reference for layer in layers]
    if any(peak is not None for peak in reference_peaks):
        plotting.line(figure, "reference", x, reference_peaks, GREY, width=4)
    plotting.line(figure, "quantized", x, [layer.absmax for layer in layers], ORANGE, width=2)
    if ends:
        figure.add_scatter(
            name="embedding, final norm, lm_head",
            x=list(ends),
            y=[end.absmax for end in ends.values()],
            hovertext=[label(shortened(end.module, 120)) for end in ends.values()],
            hovertemplate="%{hovertext}: %{y}<extra></extra>",
            mode="markers",
            marker={"symbol": "diamond", "color": ORANGE, "size": 8},
        )
    limit = f"float16 ends at {FP16_MAX:,.0f}"
    plotting.line(figure, limit, [-1, last + 2], [FP16_MAX] * 2, RED, dash="dash", width=1.5)
    non_finite = [index for index, part in (by_index | ends).items() if part.non_finite]
    plotting.crosses(figure, non_finite, [2 * FP16_MAX] * len(non_finite))
    figure.update_xaxes(tickvals=x[:: plotting.integer_ticks(len(x))["dtick"]])
    return figure.update_yaxes(type="log", hoverformat=",.4~r", dtick=1)


def _size(results: Results) -> go.Figure | None:
    if not (results.repair and (steps := results.repair.steps)):
        return None
    figure = plotting.canvas("added size, in MB", "mean KL", height=300)
    x = [step.added_bytes / 1e6 for step in steps]
    for name, y, colour in (
        ("prompts that chose", [step.kl_choosing for step in steps], GREY),
        ("prompts that confirmed", [step.kl_confirming for step in steps], ORANGE),
        ("all", [step.kl for step in steps], BLUE),
    ):
        plotting.line(figure, name, x, y, colour)
    if (budget := results.run.max_kl) is not None:
        plotting.line(figure, "budget", [0, max(x)], [budget] * 2, RED, dash="dash", width=1.5)
    for megabytes, step in zip(x, steps, strict=True):
        if step.groups == results.repair.groups > 0:
            figure.add_annotation(x=megabytes, y=step.kl, text="kept", ay=34, ax=0)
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
    "kinds": Plot(
        "KL by kind of prompt",
        "Kinds differ in any format, so read each against RTN's.",
        slice_plots.by_kind,
        "logits",
    ),
    "positions": Plot(
        "KL by position",
        "A gap that grows points to the KV cache or the rotary settings.",
        slice_plots.by_position,
        "logits",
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
