"""HTML: whole pages that work offline, and fragments with no script for a notebook."""

import base64
import hashlib
from functools import cache
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from quantcheck._report import headline, passages, repairs, sign_off, summary, tables, text
from quantcheck._report.candidates import Candidate, coverage, overview, own_errors
from quantcheck._report.gate import gate_parts
from quantcheck._schema.report import Results

if TYPE_CHECKING:
    import jinja2
    import plotly.graph_objects as go

    from quantcheck._report.plotting import Plot


def render(template: str, **context: Any) -> str:
    """Render templates/TEMPLATE.html."""
    return _environment().get_template(f"{template}.html").render(**context)


def report_page(results: Results) -> str:
    from quantcheck._report.plots import plots_of

    title = f"{results.verdict.upper()}: {results.run.quantized.source}"
    return _page("report", title, plots_of(results), results, results=results)


def candidates_page(candidates: list[Candidate]) -> str:
    from quantcheck._report.candidate_plots import PLOTS

    context = {"candidates": candidates, "in_notebook": False}
    return _page("candidates", "Side by side", PLOTS, candidates, **context)


def _page(template: str, title: str, plots: dict[str, "Plot"], subject: Any, **context: Any) -> str:
    """Render a whole page, with each of the plots that `subject` has the data for."""
    from plotly.offline import get_plotlyjs

    figures = {
        name: (plot, figure) for name, plot in plots.items() if (figure := plot.draw(subject))
    }
    scripts = [get_plotlyjs(), _environment().get_template("draw.js").render()] if figures else []
    return render(
        template,
        title=title,
        figures=figures,
        scripts=[Markup(script) for script in scripts],
        content_security_policy=_content_security_policy(scripts),
        **context,
    )


def _content_security_policy(scripts: list[str]) -> str:
    """Return a policy that lets only these scripts run, and lets nothing be fetched."""
    digests = (hashlib.sha256(script.encode()).digest() for script in scripts)
    allowed = " ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)
    allowed = allowed or "'none'"
    return (
        f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; "
        "img-src data: blob:; base-uri 'none'; form-action 'none'"
    )


@cache
def _environment() -> "jinja2.Environment":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("quantcheck._report"),
        autoescape=True,
        finalize=_escape_controls,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    modules = (headline, passages, repairs, sign_off, summary, tables, text)
    helpers = (*modules, overview, coverage, own_errors, gate_parts)
    environment.globals |= {helper.__name__.rpartition(".")[2]: helper for helper in helpers}
    environment.filters["figure_json"] = _figure_json
    return environment


def _escape_controls(value: Any) -> Any:
    """Escape control characters. Jinja calls it on all that it prints, before it escapes HTML."""
    return value if isinstance(value, Markup) else text.readable(str(value))


def _figure_json(figure: "go.Figure") -> Markup:
    """Serialize a figure with no `<`, so that nothing in it can close its script element."""
    return Markup(figure.to_json().replace("<", "\\u003c"))
