"""What every Plotly figure shares."""

import html
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import plotly.graph_objects as go

from quantcheck._errors import QuantcheckError
from quantcheck._report.text import printable

# These stay apart for the common kinds of colour blindness.
BLUE, ORANGE, GREY, RED, BLACK = "#0072b2", "#e69f00", "#7d8590", "#cf222e", "#1f2328"
PALETTE = (BLUE, ORANGE, "#009e73", "#cc79a7", "#56b4e9", "#d55e00", GREY, BLACK)
HEAT = ((0, "#f7f9fb"), (0.35, "#fde3a7"), (0.65, "#f08c4b"), (1, "#a40e26"))
NO_DATA = "The report holds no data for this figure."
_AXIS = {"gridcolor": "#e8ebef", "zeroline": False, "automargin": True, "title": {"standoff": 8}}


@dataclass(frozen=True, slots=True)
class Plot:
    """A figure's heading, and the function that draws it from a report or from candidates."""

    title: str
    caption: str
    # Returns None if the data for the figure are missing.
    draw: Callable[[Any], go.Figure | None]
    # The check that measures its data.
    check: str = ""


def label(text: str) -> str:
    """Escape a label: Plotly reads tags, fills in `%{...}`, and hands `$...$` to MathJax."""
    return html.escape(printable(text), quote=False).replace("$", "&#36;").replace("%{", "%&#123;")


def canvas(x: str, y: str, height: int = 340) -> go.Figure:
    """Return an empty figure in the report's style, with these axis titles."""
    figure = go.Figure(
        layout={
            "template": "none",
            "height": height,
            "margin": {"l": 60, "r": 20, "t": 36, "b": 45},
            "font": {"family": "system-ui, sans-serif", "size": 13, "color": BLACK},
            "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
            "hoverlabel": {"namelength": -1},
            "xaxis": _AXIS,
            "yaxis": _AXIS,
        }
    )
    return figure.update_xaxes(title_text=x, showgrid=False).update_yaxes(title_text=y)


def standalone(plots: dict[str, Plot], name: str, subject: Any) -> go.Figure:
    """Draw the named plot with its title inside the figure. A page has it in a heading instead."""
    if name not in plots:
        raise QuantcheckError(f"There is no figure {name!r}. Choose from {', '.join(plots)}.")
    figure = plots[name].draw(subject)
    if figure is None:
        figure = canvas("", "", height=110).update_xaxes(visible=False).update_yaxes(visible=False)
        figure.add_annotation(text=NO_DATA, showarrow=False, xref="paper", yref="paper")
    heading = {"text": plots[name].title, "x": 0.01, "y": 1, "yanchor": "top", "pad": {"t": 14}}
    return figure.update_layout(title=heading, margin_t=76, height=figure.layout.height + 40)


def line(
    figure: go.Figure, name: str, x: Sequence[Any], y: Sequence[Any], colour: str, **style: Any
) -> None:
    mode = "lines+markers" if len(x) <= 48 and not style else "lines"
    figure.add_scatter(
        name=name, x=x, y=y, mode=mode, line={"color": colour, **style}, marker={"size": 5}
    )


def crosses(
    figure: go.Figure, x: Sequence[Any], y: Sequence[Any], name: str = "not finite"
) -> None:
    """Mark values that are not finite, which would otherwise be gaps that nobody notices."""
    if len(x):
        marker = {"symbol": "x", "size": 8, "color": BLACK}
        hover = f"{name}<extra></extra>"
        figure.add_scatter(name=name, x=x, y=y, mode="markers", marker=marker, hovertemplate=hover)
        figure.update_layout(showlegend=True)


def rings(figure: go.Figure, x: Sequence[Any], y: Sequence[Any], colour: str = RED) -> None:
    """Ring the points that have a defect."""
    if len(x):
        marker = {"symbol": "circle-open", "size": 15, "color": colour, "line": {"width": 2.5}}
        figure.add_scatter(name="defect", x=x, y=y, mode="markers", marker=marker, hoverinfo="skip")
        figure.update_layout(showlegend=True)


def integer_ticks(count: int) -> dict[str, int]:
    """Return the ticks for an axis of `count` layers, which has no place for 2.5."""
    return {"tick0": 0, "dtick": 1 if count <= 16 else 2 if count <= 32 else 5 * (count // 90 + 1)}


def percent_axis(figure: go.Figure, values: Sequence[float | None]) -> None:
    """Show the y axis in percent, on a log scale where one spike would flatten the rest."""
    ranked = sorted(value for value in values if value is not None)
    if ranked and ranked[0] > 0 and ranked[-1] > max(1.5, 8 * ranked[len(ranked) // 2]):
        spans_decades = ranked[-1] / ranked[0] > 1e3
        title = f"{figure.layout.yaxis.title.text} (log scale)"
        figure.update_yaxes(type="log", dtick=None if spans_decades else "D2", title_text=title)
    figure.update_yaxes(tickformat=",.3~%", hoverformat=",.1%", rangemode="tozero")
