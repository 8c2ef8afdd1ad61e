"""The files that --json, --html, --markdown and --model-card write, and those they must spare."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from quantcheck._options.declared import PathLike, PolicyOptions
from quantcheck._options.policy import Policy
from quantcheck._options.task_names import task_names

if TYPE_CHECKING:
    from quantcheck._report.report import Report
    from quantcheck._report.side_by_side import SideBySide


def inputs_of(options: PolicyOptions, policy: Policy) -> list[tuple[str, object]]:
    """Return the files that a run reads and no output may overwrite, each with its description."""
    named = [(f"the {name}", getattr(options, name, None)) for name in ("prompts", "baseline")]
    named += [("a task", name) for name in task_names(getattr(options, "tasks", None))]
    return [*named, ("the policy", policy.path)]


def write_outputs(report: "Report | SideBySide", paths: Mapping[str, PathLike]) -> None:
    """Save a report in each form that has a path. The keys are option names, such as `html`."""
    for name, path in paths.items():
        getattr(report, "save" if name == "json" else f"save_{name}")(path)
