"""The public Report, and several of them side by side."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import ValidationError
from rich.console import Console, ConsoleOptions, RenderResult

from quantcheck import _report
from quantcheck._errors import QuantcheckError
from quantcheck._files import MB, parse_json, read_text
from quantcheck._judge.rejudging import rejudged
from quantcheck._options.declared import Governed, JudgeOptions, Outputs, PathLike, outputs_of
from quantcheck._options.option import stated
from quantcheck._options.policy import Policy, load_policy
from quantcheck._outputs import require_safe_outputs, write_output
from quantcheck._report import candidates, passages, views
from quantcheck._report.card import model_card
from quantcheck._report.markdown import report_markdown
from quantcheck._report.prompt_view import PromptView
from quantcheck._report.terminal import as_text, render
from quantcheck._runner.preflight.policy import found_policy
from quantcheck._schema.report import (
    FORMAT_VERSION,
    Check,
    Coverage,
    Finding,
    Location,
    Logits,
    Repair,
    Results,
    Run,
    Verdict,
)

if TYPE_CHECKING:
    import pandas as pd
    import plotly.graph_objects as go

_Item = TypeVar("_Item")
# Keys with a figure for every token. Indented, they would be mostly spaces.
_BULKY = ("tokens", "replays", "traces")
_PASSAGES = 12
_LARGEST_REPORT = 500 * MB


class Report:
    """What a check found. `print(report)` shows it; attributes mirror the JSON report's keys."""

    def __init__(self, results: Results) -> None:
        self._results = results

    @property
    def verdict(self) -> Verdict:
        return self._results.verdict

    @property
    def first_divergent(self) -> Location | None:
        """The earliest defect in forward order. None also for a fault that has no module."""
        return self._results.first_divergent

    @property
    def findings(self) -> list[Finding]:
        return list(self._results.findings)

    @property
    def logits(self) -> Logits | None:
        return self._results.logits

    @property
    def checks(self) -> list[Check]:
        return list(self._results.checks)

    @property
    def coverage(self) -> Coverage | None:
        """How many of QUANT's tensors were measured or are unchanged. Only `compare` has it."""
        return self._results.coverage

    @property
    def repair(self) -> Repair | None:
        """What `repair` changed, and what it could not mend."""
        return self._results.repair

    @property
    def run(self) -> Run:
        return self._results.run

    @property
    def exit_code(self) -> int:
        """What the command exits with."""
        codes = {"pass": 0, "warn": int(self.run.strict), "fail": 1, "inconclusive": 2}
        return codes[self.verdict]

    @property
    def layers(self) -> "pd.DataFrame":
        """A row for each layer: own error, its limit, drift and peaks."""
        return _report.frames.layers(self._results)

    @property
    def modules(self) -> "pd.DataFrame":
        """A row for each probed projection: its error, what its format should cost, and gain."""
        return _report.frames.modules(self._results)

    @property
    def tokens(self) -> "pd.DataFrame":
        """A row for each scored token: KL, entropy, and each model's top choice."""
        return _report.frames.tokens(self._results)

    @property
    def generations(self) -> "pd.DataFrame":
        """A row for each free answer, beside the reference's."""
        return _report.frames.generations(self._results)

    @property
    def prompts(self) -> "pd.DataFrame":
        """A row for each prompt: its kind, text and mean KL, and whether it has layer figures."""
        return _report.frames.prompts(self._results)

    def prompt(self, index: int) -> PromptView:
        """One prompt: both answers, KL by token, and error by layer and token."""
        _pick(dict(enumerate(self._results.prompts)), index, "prompt")
        return PromptView(self._results, index)

    def figure(self, name: str = "layers") -> "go.Figure":
        """A Plotly figure: `layers`, `heatmap`, `modules`, `kl`, `entropy`, `peaks` or `size`."""
        return _report.plotting.standalone(
            _report.plots.plots_of(self._results), name, self._results
        )

    def token_view(self, prompt: int | None = None) -> views.TokenView:
        """The scored text, shaded by KL: the worst prompts, or the whole of one, by its index."""
        if prompt is None:
            return views.TokenView(passages.worst_passages(self._results, _PASSAGES))
        scored = {it.prompt: it for it in self._results.tokens}
        return views.TokenView(
            passages.whole_passage(self._results, _pick(scored, prompt, "prompt"))
        )

    def layer(self, index: int) -> views.LayerView:
        """One layer's findings, with frames of its `modules`, worst `tokens` and `channels`."""
        layers = {it.layer: it for it in self._results.layers}
        return views.LayerView(self._results, _pick(layers, index, "layer"))

    def judged(self, **options: Any) -> "Report":
        """This report under other budgets, waivers, `strict` or `baseline`. No engine runs.

        The keywords are the options of `quantcheck judge`. One that is left out comes from the
        policy that `config` names, and then from this report's own gate. Waivers add up.
        `fresh=True` forgets that gate, and then the nearest policy applies, as in a run.
        """
        given = JudgeOptions(**options)
        found = found_policy(Path.cwd(), []) if given.config is None else Policy()
        policy, unapplied = load_policy(given.config), found
        if given.fresh and given.config is None:
            policy, unapplied = found, Policy()
        chosen = replace(given, **policy.under(given))
        inputs = [*inputs_of(chosen, policy), ("the policy", found.path)]
        require_safe_outputs(outputs_of(given), inputs)
        baseline = load_baseline(chosen.baseline)
        return saved(rejudged(self._results, given, policy, unapplied, baseline), given)

    def assert_ok(self) -> None:
        """Raise AssertionError, with the report as its message, if the exit code is not 0."""
        __tracebackhide__ = True
        if self.exit_code:
            raise AssertionError(f"quantcheck's verdict is {self.verdict}\n\n{self}")

    def to_dict(self) -> dict[str, Any]:
        """The whole JSON report."""
        return self._results.model_dump(mode="json")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON report, which `load_report` opens."""
        write_output(path, _json_text(self.to_dict()))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page that works offline."""
        write_output(path, _report.pages.report_page(self._results))

    def save_markdown(self, path: str | os.PathLike[str]) -> None:
        """Write a summary for a pull request."""
        write_output(path, report_markdown(self._results))

    def save_model_card(self, path: str | os.PathLike[str]) -> None:
        """Write a short section to publish, with no local path, prompt or advice."""
        write_output(path, model_card(self._results))

    def __str__(self) -> str:
        return as_text(self._results)

    def __repr__(self) -> str:
        return f"<quantcheck.Report {self.verdict}, {len(self.findings)} findings>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return _report.pages.fragment("notebook", results=self._results)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield render(self._results, options.max_width)


class SideBySide:
    """Several candidates: size, KL paired by prompt against the first, and error by layer."""

    def __init__(self, reports: list[Results]) -> None:
        self._candidates = candidates.line_up(reports)

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each candidate."""
        return _report.frames.candidates(self._candidates)

    def figure(self, name: str = "layers") -> "go.Figure":
        """A Plotly figure: `layers` or `size`."""
        return _report.plotting.standalone(_report.candidate_plots.PLOTS, name, self._candidates)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page that works offline."""
        write_output(path, _report.pages.candidates_page(self._candidates))

    def save_markdown(self, path: str | os.PathLike[str]) -> None:
        """Write a summary for a pull request or a model card."""
        write_output(path, candidates.candidates_markdown(self._candidates))

    def __repr__(self) -> str:
        return views.as_text(self)

    def _repr_html_(self) -> str:
        return _report.pages.fragment("candidates", candidates=self._candidates, in_notebook=True)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        shown = [candidates.overview(self._candidates), candidates.own_errors(self._candidates)]
        shown.append(candidates.coverage(self._candidates))
        yield views.for_terminal([], shown)


def side_by_side(*reports: Report | str | os.PathLike[str]) -> SideBySide:
    """Lay reports, or the paths of saved ones, side by side. KL is paired with the first's."""
    if not reports or not all(isinstance(it, Report | str | os.PathLike) for it in reports):
        raise QuantcheckError("side_by_side takes reports or their paths, one to an argument.")
    loaded = (it if isinstance(it, Report) else load_report(it) for it in reports)
    return SideBySide([it._results for it in loaded])


def load_report(path: str | os.PathLike[str]) -> Report:
    """Open a JSON report, written by this release or an earlier one."""
    try:
        data = parse_json(read_text(Path(path).expanduser(), _LARGEST_REPORT))
    except ValueError as error:
        raise QuantcheckError(f"{path} is not JSON: {error}.") from None
    version = data.get("format_version") if isinstance(data, dict) else None
    if not isinstance(version, int):
        raise QuantcheckError(f"{path} is not a quantcheck report: it has no format_version.")
    if version > FORMAT_VERSION:
        raise QuantcheckError(
            f"{path} has format version {version}. Upgrade quantcheck to open it."
        )
    try:
        return Report(Results.model_validate(data))
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise QuantcheckError(f"{path} is a damaged report: {where}: {problem['msg']}.") from None


def load_baseline(path: PathLike | None) -> Results | None:
    return None if path is None else load_report(path)._results


def inputs_of(chosen: Governed, policy: Policy) -> list[tuple[str, object]]:
    named = [(f"the {name}", getattr(chosen, name, None)) for name in ("prompts", "baseline")]
    return [*named, ("the policy", policy.path)]


def saved(results: Results, chosen: Governed) -> Report:
    write_outputs(report := Report(results), stated(chosen, Outputs))
    return report


def write_outputs(shown: Report | SideBySide, paths: Mapping[str, PathLike]) -> None:
    """By their options' names."""
    for name, path in paths.items():
        getattr(shown, "save" if name == "json" else f"save_{name}")(path)


def _pick(known: dict[int, _Item], index: int, noun: str) -> _Item:
    if index not in known:
        held = f"It has {min(known)} to {max(known)}" if known else "None was measured"
        raise QuantcheckError(f"This report has no figures for {noun} {index!r}. {held}.")
    return known[index]


def _json_text(data: dict[str, Any]) -> str:
    def entry(key: str, value: Any) -> str:
        if key in _BULKY and value:
            items = (json.dumps(it, separators=(",", ":"), allow_nan=False) for it in value)
            text = "[\n " + ",\n ".join(items) + "\n]"
        else:
            text = json.dumps(value, indent=1, allow_nan=False)
        return f" {json.dumps(key)}: " + text.replace("\n", "\n ")

    return "{\n" + ",\n".join(entry(*item) for item in data.items()) + "\n}\n"
