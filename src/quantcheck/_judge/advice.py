"""The advice that depends on a report's gate: where the loss comes from, and what repairs it."""

import shlex

from quantcheck._checks.logits.budget import narrowest_bits
from quantcheck._checks.registry import CODES
from quantcheck._judge import budgets
from quantcheck._judge.findings import blame_of, repair_for
from quantcheck._options.gate import Gate
from quantcheck._schema.report import Finding, Results, Run

_LOSS_SOURCES = "loss-sources"
_NEED_NO_REFERENCE = ("dtype", "cache", "truncation", "unexpected-tensors", "index", "ignore-list")
# The commands that check a checkpoint, and how many models each names before its options.
_MODELS = {"compare": 2, "smoke": 1, "lint": 1}
# lint's options that `repair` lacks, and how many values each takes.
_LINT_ONLY = {"--reference": 1, "--headers-only": 0, "--download-reference": 0}


def advised(results: Results, gate: Gate) -> Results:
    """Add the `loss-sources` note and each finding's repair command to a report.

    The report's findings and `run.command` must already be those of this gate.
    """
    # A note is no finding's cause, and comes after them all, so this one can come and go.
    findings = [finding for finding in results.findings if finding.code != _LOSS_SOURCES]
    own = (finding for finding in results.findings if finding.code == _LOSS_SOURCES)
    if note := next(own, results.loss_sources):
        note = note.model_copy(update={"allowed": gate.waives(note.code, ())})
        if _has_too_much_loss(results):
            findings.append(note)
    findings = [
        finding.model_copy(update={"repair": _repair_command(finding, results, gate)})
        for finding in findings
    ]
    return results.model_copy(update={"findings": findings, "loss_sources": note})


def _has_too_much_loss(results: Results) -> bool:
    """Whether the loss breaks a budget of the gate, or is more than its format should cost."""
    codes = (CODES[finding.code] for finding in results.findings if finding.code in CODES)
    if any(code.shows_in == "budget" and code.kind == "symptom" for code in codes):
        return True
    bits = narrowest_bits(results.run.format, results.run.kv_cache_dtype)
    return bool(results.logits and budgets.default_problems(results.logits, bits))


def _repair_command(finding: Finding, results: Results, gate: Gate) -> str | None:
    """Return the command that repairs a finding, if the finding alone shows that one does."""
    run, repair_kind = results.run, repair_for(finding)
    if run.is_of_server or results.command not in _MODELS:
        return None
    is_loss = finding.code == "kl-over-budget" and finding.caused_by is None
    if is_loss and not (finding.evidence.get("value") and finding.evidence.get("budget")):
        return None
    if not (is_loss or _is_repairable(finding, repair_kind, run)):
        return None
    # A recording has no weights to give, so the command names what it was made of.
    argv = [run.reference.source] if run.reference else []
    # Of two copies of a tensor, only the reference can show which is stale.
    if not run.reference and (
        repair_kind not in _NEED_NO_REFERENCE
        or (repair_kind, finding.severity) == ("index", "fail")
    ):
        argv.append("REF")
    argv += [run.quantized.source, "--out", "repaired"]
    if is_loss and gate.max_kl is None:
        argv += ["--max-kl", f"{finding.evidence['budget']:.3g}"]
    return shlex.join(["quantcheck", "repair", *argv, *_options(results)])


def _is_repairable(finding: Finding, repair_kind: str | None, run: Run) -> bool:
    if repair_kind in (None, "refused", "damaged-files") or blame_of(finding) == "unknown":
        return False
    if repair_kind == "unexpected-tensors":
        return bool(finding.evidence.get("inert"))
    # No change to the files undoes a flag.
    flag = {"dtype": "--dtype", "cache": "--kv-cache-dtype"}.get(repair_kind or "")
    return flag not in run.quantized.flags


def _options(results: Results) -> list[str]:
    """Return the run's options, as the command that repeats it spells them."""
    argv = results.run.command[2 + _MODELS[results.command] :]
    while argv and argv[0] in _LINT_ONLY:
        argv = argv[1 + _LINT_ONLY[argv[0]] :]
    return argv
