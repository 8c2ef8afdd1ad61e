"""The public Report, and the functions that make one."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from rich.console import Console, ConsoleOptions, RenderResult

from quantcheck._errors import QuantcheckError
from quantcheck._judge.rejudging import rejudged
from quantcheck._options.declared import JudgeOptions, Outputs, PolicyOptions, outputs_of
from quantcheck._options.option import explicit_options
from quantcheck._options.policy import Policy, load_policy
from quantcheck._outputs import require_safe_outputs, write_output
from quantcheck._report import frames, pages, passages, terminal
from quantcheck._report.card import model_card
from quantcheck._report.json_file import load_baseline, read_results, write_results
from quantcheck._report.layer_view import LayerView
from quantcheck._report.markdown import report_markdown
from quantcheck._report.output_files import inputs_of, write_outputs
from quantcheck._report.prompt_view import PromptView
from quantcheck._report.side_by_side import SideBySide
from quantcheck._report.token_view import TokenView
from quantcheck._runner.preflight.policy import found_policy
from quantcheck._schema.report import (
    Check,
    Coverage,
    Finding,
    Location,
    Logits,
    Repair,
    Results,
    Run,
    Task,
    Verdict,
)

if TYPE_CHECKING:
    import pandas as pd
    import plotly.graph_objects as go

_Item = TypeVar("_Item")
_TOKEN_VIEW_PROMPTS = 12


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
    def tasks(self) -> list[Task]:
        """Each metric of each task under `--tasks`, with its recovery."""
        return self._results.tasks

    @property
    def checks(self) -> list[Check]:
        return list(self._results.checks)

    @property
    def coverage(self) -> Coverage | None:
        """How many of QUANT's tensors were measured or are unchanged. Only `compare` has it."""
        return self._results.coverage

    @property
    def repair(self) -> Repair | None:
        """What `repair` changed, and what it could not fix."""
        return self._results.repair

    @property
    def run(self) -> Run:
        return self._results.run

    @property
    def exit_code(self) -> int:
        """The exit code of the command: 0, 1 or 2."""
        codes = {"pass": 0, "warn": int(self.run.strict), "fail": 1, "inconclusive": 2}
        return codes[self.verdict]

    @property
    def layers(self) -> "pd.DataFrame":
        """A row for each layer: own error, its limit, drift and peaks."""
        return frames.layers(self._results)

    @property
    def modules(self) -> "pd.DataFrame":
        """A row for each probed projection: its error, what its format should cost, and gain."""
        return frames.modules(self._results)

    @property
    def tokens(self) -> "pd.DataFrame":
        """A row for each scored token: KL, entropy, and each model's top choice."""
        return frames.tokens(self._results)

    @property
    def generations(self) -> "pd.DataFrame":
        """A row for each generated answer, beside the reference's."""
        return frames.generations(self._results)

    @property
    def prompts(self) -> "pd.DataFrame":
        """A row for each prompt: its kind, text and mean KL, and whether it has errors by layer."""
        return frames.prompts(self._results)

    def prompt(self, index: int) -> PromptView:
        """One prompt: both answers, KL by token, and error by layer and token."""
        _look_up(dict(enumerate(self._results.prompts)), index, "prompt")
        return PromptView(self._results, index)

    def figure(self, name: str = "layers") -> "go.Figure":
        """A Plotly figure: `layers`, `heatmap`, `modules`, `kl`, `entropy`, `peaks` or `size`."""
        from quantcheck._report.plots import report_figure

        return report_figure(self._results, name)

    def token_view(self, prompt: int | None = None) -> TokenView:
        """The scored text, shaded by KL: the worst prompts, or the whole of one, by its index."""
        if prompt is None:
            return TokenView(passages.worst_passages(self._results, _TOKEN_VIEW_PROMPTS))
        scored = {tokens.prompt: tokens for tokens in self._results.tokens}
        return TokenView(passages.whole_passage(self._results, _look_up(scored, prompt, "prompt")))

    def layer(self, index: int) -> LayerView:
        """One layer's findings, with DataFrames of its `modules`, worst `tokens` and `channels`."""
        layers = {layer.layer: layer for layer in self._results.layers}
        return LayerView(self._results, _look_up(layers, index, "layer"))

    def judged(self, **options: Any) -> "Report":
        """This report under other budgets, waivers, `strict` or `baseline`. No engine runs.

        The keywords are the options of `quantcheck judge`. One that is left out comes from the
        policy that `config` names, and then from this report's own gate. Waivers add up.
        `fresh=True` forgets that gate, and then the nearest policy applies, as in a run.
        """
        args = JudgeOptions(**options)
        nearest = found_policy(Path.cwd(), []) if args.config is None else Policy()
        policy, unapplied = load_policy(args.config), nearest
        if args.fresh and args.config is None:
            policy, unapplied = nearest, Policy()
        resolved = replace(args, **policy.under(args))
        inputs = [*inputs_of(resolved, policy), ("the policy", nearest.path)]
        require_safe_outputs(outputs_of(args), inputs)
        baseline = load_baseline(resolved.baseline)
        return saved_report(rejudged(self._results, args, policy, unapplied, baseline), args)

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
        write_results(path, self._results)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page that works offline."""
        write_output(path, pages.report_page(self._results))

    def save_markdown(self, path: str | os.PathLike[str]) -> None:
        """Write a summary for a pull request."""
        write_output(path, report_markdown(self._results))

    def save_model_card(self, path: str | os.PathLike[str]) -> None:
        """Write a short section to publish, with no local path, prompt or advice."""
        write_output(path, model_card(self._results))

    def __str__(self) -> str:
        return terminal.as_text(self._results)

    def __repr__(self) -> str:
        return f"<quantcheck.Report {self.verdict}, {len(self.findings)} findings>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return pages.render("notebook", results=self._results)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield terminal.render(self._results, options.max_width)


def load_report(path: str | os.PathLike[str]) -> Report:
    """Open a JSON report, written by this release or an earlier one."""
    return Report(read_results(path))


def side_by_side(*reports: Report | str | os.PathLike[str]) -> SideBySide:
    """Lay reports, or the paths of saved ones, side by side. KL is paired with the first's."""
    if not reports or not all(isinstance(report, Report | str | os.PathLike) for report in reports):
        raise QuantcheckError("side_by_side takes reports or their paths, one to an argument.")
    return SideBySide(
        [
            report._results if isinstance(report, Report) else read_results(report)
            for report in reports
        ]
    )


def saved_report(results: Results, options: PolicyOptions) -> Report:
    """Return the Report of these results, after writing the output files that `options` name."""
    report = Report(results)
    write_outputs(report, explicit_options(options, Outputs))
    return report


def _look_up(by_index: dict[int, _Item], index: int, noun: str) -> _Item:
    """Return a layer's or a prompt's entry, or raise with the range that the report has."""
    if index not in by_index:
        known = f"It has {min(by_index)} to {max(by_index)}" if by_index else "None was measured"
        raise QuantcheckError(f"This report has no measurements for {noun} {index!r}. {known}.")
    return by_index[index]
