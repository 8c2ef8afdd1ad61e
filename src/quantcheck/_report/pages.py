"""HTML: whole pages that work offline, and fragments with no script for a notebook."""

import base64
import hashlib
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from quantcheck import _report
from quantcheck._report import passages, repairs, summary, tables, text
from quantcheck._report.candidates import Candidate, coverage, overview, own_errors
from quantcheck._report.gate import gate_parts
from quantcheck._schema.report import Results


def fragment(template: str, **content: Any) -> str:
    return _environment().get_template(f"{template}.html").render(**content)


def report_page(results: Results) -> str:
    title = f"{results.verdict.upper()}: {results.run.quantized.source}"
    return _page("report", title, _report.plots.plots_of(results), results, results=results)


def candidates_page(candidates: list[Candidate]) -> str:
    content = {"candidates": candidates, "in_notebook": False}
    return _page("candidates", "Side by side", _report.candidate_plots.PLOTS, candidates, **content)


def _page(template: str, title: str, plots: dict[str, Any], subject: Any, **content: Any) -> str:
    """The policy lets only these scripts run, and lets nothing be fetched."""
    drawn = {name: (it, figure) for name, it in plots.items() if (figure := it.draw(subject))}
    scripts = []
    if drawn:
        from plotly.offline import get_plotlyjs

        scripts = [get_plotlyjs(), _environment().get_template("draw.js").render()]
    hashes = (base64.b64encode(hashlib.sha256(it.encode()).digest()).decode() for it in scripts)
    allowed = " ".join(f"'sha256-{it}'" for it in hashes) or "'none'"
    policy = (
        f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; "
        "img-src data: blob:; base-uri 'none'; form-action 'none'"
    )
    marked = [Markup(it) for it in scripts]
    return fragment(template, title=title, drawn=drawn, scripts=marked, policy=policy, **content)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("quantcheck._report"),
        autoescape=True,
        finalize=_without_controls,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = (passages, repairs, summary, tables, text, overview, coverage, own_errors, gate_parts)
    environment.globals |= {it.__name__.rpartition(".")[2]: it for it in helpers}
    environment.filters["figure_json"] = _figure_json
    return environment


def _without_controls(value: Any) -> Any:
    """Runs on everything that a template prints, before it is escaped."""
    return value if isinstance(value, Markup) else text.readable(str(value))


def _figure_json(figure: Any) -> Markup:
    """With no `<`, nothing in it can close the script element that holds it."""
    return Markup(figure.to_json().replace("<", "\\u003c"))
