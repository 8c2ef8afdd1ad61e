"""The advice that depends on a report's gate: where the loss comes from, and what repairs it."""

import shlex

from quantcheck._checks.logits.budget import narrowest_bits
from quantcheck._checks.registry import CODES
from quantcheck._judge import budgets
from quantcheck._judge.findings import blame_of, repair_for
from quantcheck._options.gate import Gate
from quantcheck._schema.report import Finding, Results, Run

_LOSS_SOURCES = "loss-sources"
# The repairs that need no reference.
_ALONE = ("dtype", "cache", "truncation", "unexpected-tensors", "index", "ignore-list")
# The commands that check a checkpoint, and how many models each names before its options.
_MODELS = {"compare": 2, "smoke": 1, "lint": 1}
# lint's options that `repair` lacks, and how many values each takes.
_LINT_ONLY = {"--reference": 1, "--headers-only": 0}


def advised(results: Results, gate: Gate) -> Results:
    """For a report whose findings and `run.command` are already those of this gate."""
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
    """It breaks a budget of the gate, or is more than its format should cost."""
    codes = (CODES[finding.code] for finding in results.findings if finding.code in CODES)
    if any(code.shows_in == "budget" for code in codes):
        return True
    bits = narrowest_bits(results.run.format, results.run.kv_cache_dtype)
    return bool(results.logits and budgets.default_problems(results.logits, bits))


def _repair_command(finding: Finding, results: Results, gate: Gate) -> str | None:
    """Only where the finding alone says that it can be repaired."""
    run, mend = results.run, repair_for(finding)
    if run.is_of_server or results.command not in _MODELS:
        return None
    is_loss = finding.code == "kl-over-budget" and finding.caused_by is None
    if is_loss and not (finding.evidence.get("value") and finding.evidence.get("budget")):
        return None
    if not (is_loss or _is_repairable(finding, mend, run)):
        return None
    # A recording has no weights to give, so the command names what it was made of.
    words = [run.reference.source] if run.reference else []
    # Of two copies of a tensor, only the reference can show which is stale.
    if not run.reference and (mend not in _ALONE or (mend, finding.severity) == ("index", "fail")):
        words.append("REF")
    words += [run.quantized.source, "--out", "mended"]
    if is_loss and gate.max_kl is None:
        words += ["--max-kl", f"{finding.evidence['budget']:.3g}"]
    return shlex.join(["quantcheck", "repair", *words, *_options(results)])


def _is_repairable(finding: Finding, mend: str | None, run: Run) -> bool:
    if mend in (None, "refused", "damaged-files") or blame_of(finding) == "unknown":
        return False
    if mend == "unexpected-tensors":
        return bool(finding.evidence.get("inert"))
    # No change to the files undoes a flag.
    return {"dtype": "--dtype", "cache": "--kv-cache-dtype"}.get(
        mend or ""
    ) not in run.quantized.flags


def _options(results: Results) -> list[str]:
    """All that the run had, as the command that repeats it spells them."""
    words = results.run.command[2 + _MODELS[results.command] :]
    while words and words[0] in _LINT_ONLY:
        words = words[1 + _LINT_ONLY[words[0]] :]
    return words
