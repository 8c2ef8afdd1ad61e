"""Which checks ran. One that applies, and has no result, was skipped."""

from quantcheck._checks.crashes import why_nothing_ran
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.registry import CHECKS, LISTED, SPECS
from quantcheck._options.unchecked import unchecked
from quantcheck._schema.codes import LINT_CHECKS
from quantcheck._schema.measurements import Checks, Crash, not_applicable, skipped
from quantcheck._schema.report import Check

# Why a check does not apply, by the command that leaves it out.
_LEFT_OUT_BY = {
    "lint": "lint runs no engine",
    "record": "there is no QUANT yet",
    "smoke": "there is no reference",
}
_LEFT_OUT_BY_A_SERVER = "a server shows only its replies"


def every_check(evidence: Evidence, assessed: Checks) -> list[Check]:
    """Return the report's `checks`, from lint, the recording and the rules' `assessed` results."""
    results = dict(evidence.linted.checks) if evidence.linted else {}
    if evidence.command != "lint":
        # The engine tries for itself whatever lint has no rules for.
        unknown = {
            name: result.reason for name, result in results.items() if result.status == "skipped"
        }
        results |= {name: not_applicable(reason or "") for name, reason in unknown.items()}
    if evidence.linted and evidence.linted.other_weights:
        results["lint-tensors"] = skipped(evidence.linted.other_weights)
    if evidence.command == "record" and evidence.manifest:
        results |= evidence.manifest.checks()
    why = evidence.halted or "nothing was measured for it"
    if isinstance(evidence.measured, Crash):
        why = why_nothing_ran(evidence, evidence.measured)
    results = dict.fromkeys(_occasional(evidence), skipped(why)) | results
    results |= {name: skipped(reason) for name, reason in unchecked(evidence.flags).items()}
    return completed(results | assessed, evidence.command, evidence.run.is_of_server, why)


def completed(results: Checks, command: str, is_of_server: bool, why: str) -> list[Check]:
    """Return a row for every check. `why` is the reason for those that have no result."""
    left_out: dict[str, str] = {}
    if reason := _LEFT_OUT_BY.get(command):
        names = [name for name, spec in LISTED.items() if command not in spec.commands]
        left_out |= dict.fromkeys([*names, *(LINT_CHECKS if command == "record" else ())], reason)
    if is_of_server:
        names = [name for name, spec in LISTED.items() if not spec.runs_on_servers]
        left_out |= dict.fromkeys([*names, *LINT_CHECKS], _LEFT_OUT_BY_A_SERVER)
        # A check that the server's replies did give a result for needs no reference after all.
        left_out = {name: reason for name, reason in left_out.items() if name not in results}
    rows = dict.fromkeys(CHECKS, skipped(why)) | results
    rows |= {name: not_applicable(reason) for name, reason in left_out.items()}
    return [Check(name=name, status=row.status, reason=row.reason) for name, row in rows.items()]


def _occasional(evidence: Evidence) -> list[str]:
    """Return the checks that only some runs call for, and this one does."""
    return [
        spec.name
        for spec in SPECS.values()
        if spec.name
        and spec.applies
        and evidence.command in spec.commands
        and spec.applies(evidence)
    ]
