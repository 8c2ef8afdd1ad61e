"""Run the self-test's cases, and write what came of them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.locate import locate
from quantcheck._commands.compare import compare
from quantcheck._commands.planted import planted_copy
from quantcheck._commands.record import record
from quantcheck._commands.self_test.cases import CASES, Case, defects, misses
from quantcheck._commands.self_test.models import write_model
from quantcheck._commands.smoke import smoke
from quantcheck._engines.discovery import installed_versions
from quantcheck._options.declared import Flags
from quantcheck._options.flags import EngineFlags
from quantcheck._options.option import explicit_options
from quantcheck._report import markdown
from quantcheck._report.report import Report
from quantcheck._report.tables import Table
from quantcheck._schema.report import Finding
from quantcheck._scratch import scratch_folder

_PROMPTS = [
    {"messages": [{"role": "user", "content": "Why is the sky blue?"}]},
    {"text": "A ferry left at dawn with eleven passengers and a crate of hens."},
]
# A random model's answers are noise, and its KL says nothing about a format.
_WORKLOAD: dict[str, Any] = {"prompts": _PROMPTS, "preset": "quick", "max_new_tokens": 4}
_ANY_LOSS = 1e6


@dataclass(frozen=True, slots=True)
class Outcome:
    case: Case
    # Its reference's, if that could not be recorded.
    report: Report
    misses: list[str]


@dataclass(frozen=True, slots=True)
class SelfTest:
    flags: EngineFlags
    outcomes: list[Outcome]

    @property
    def has_passed(self) -> bool:
        return not any(outcome.misses for outcome in self.outcomes)

    def table(self) -> Table:
        rows = [
            (
                outcome.case.name,
                outcome.report.verdict,
                ", ".join(map(_named, defects(outcome.report))) or "none",
                "MISS: " + "; ".join(outcome.misses) if outcome.misses else "as planted",
            )
            for outcome in self.outcomes
        ]
        title = f"The self-test {'passed' if self.has_passed else 'FAILED'}"
        return Table(title, ("Checkpoint", "Verdict", "Defects", "Result"), rows, self._setting())

    def markdown(self) -> str:
        """The table, with versions and kernels. It has no path, name, variable or engine's text."""
        runs = [outcome.report.run for outcome in self.outcomes]
        facts = installed_versions(runs[0].engine) | {
            "kernels": ", ".join(sorted({name for run in runs for name in run.kernels})),
            "emulated": ", ".join(sorted({name for run in runs for name in run.emulated})),
        }
        used = Table(
            "What ran", ("Part", "Version or kind"), [row for row in facts.items() if row[1]]
        )
        return markdown.document([markdown.table(self.table()), markdown.table(used)])

    def reasons(self) -> list[str]:
        """Why checks were skipped. These may name this machine's files."""
        checks = (check for outcome in self.outcomes for check in outcome.report.checks)
        return list(dict.fromkeys(one.reason or "" for one in checks if one.status == "skipped"))

    def _setting(self) -> str:
        runs = [outcome.report.run for outcome in self.outcomes]
        run = next((run for run in runs if run.device), runs[0])
        parts = (run.engine, run.version, run.device and f"on {run.device}", *self.flags.shown())
        return " ".join(filter(None, parts))


def self_test(engine: str, flags: EngineFlags) -> SelfTest:
    """Run every case on a dense model and on an MoE, with the parallelism of `flags`."""
    dense = replace(flags, enable_expert_parallel=None)
    outcomes = [*_outcomes(engine, dense, has_experts=False)]
    return SelfTest(flags, [*outcomes, *_outcomes(engine, flags, has_experts=True)])


def _outcomes(engine: str, flags: EngineFlags, *, has_experts: bool) -> Iterator[Outcome]:
    """Record a tiny reference, and check its healthy and broken copies."""
    options: dict[str, Any] = {"engine": engine, "config": os.devnull}
    options |= explicit_options(flags, Flags)
    with scratch_folder() as scratch:
        folder = write_model(scratch / "reference", flags, has_experts=has_experts)
        reference, recording = read_checkpoint(locate(str(folder))), scratch / "recording"
        recorded = record(folder, recording, no_cache=True, **_WORKLOAD, **options)
        for number, case in enumerate(one for one in CASES if one.has_experts == has_experts):
            copy = planted_copy(
                reference, scratch / str(number), case.scheme, case.gains, case.dtype
            )
            if not case.has_reference:
                report = smoke(copy, **_WORKLOAD, **options)
            elif recording.exists():
                report = compare(recording, copy, max_kl=_ANY_LOSS, no_cache=True, **options)
            else:
                report = recorded
            yield Outcome(case, report, misses(case, report))


def _named(finding: Finding) -> str:
    return f"{finding.code} in {finding.location.module}" if finding.location else finding.code
