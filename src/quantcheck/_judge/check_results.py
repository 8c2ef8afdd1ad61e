"""Which checks ran. One that applies, and has no result, was skipped."""

from collections.abc import Iterator

from quantcheck._checks.crashes import why_nothing_ran
from quantcheck._checks.evidence import Evidence
from quantcheck._options.unchecked import unchecked
from quantcheck._schema import sites
from quantcheck._schema.codes import CHECKS, ENGINE_CHECKS, LINT_CHECKS
from quantcheck._schema.measurements import (
    RAN,
    Checks,
    Crash,
    Measurements,
    not_applicable,
    skipped,
)
from quantcheck._schema.report import Check

_NEED_A_REFERENCE = ("logits", "layers", "probes", "experts", "decode", "compiled", "coverage")
# By command, and for a server: the checks that it makes no claim to, and why.
_UNCLAIMED = {
    "lint": ((*ENGINE_CHECKS, "coverage"), "lint runs no engine"),
    "record": (("compiled", "coverage", *LINT_CHECKS), "there is no QUANT yet"),
    "smoke": (_NEED_A_REFERENCE, "there is no reference"),
    "server": (
        (
            "self-check",
            "range",
            "layers",
            "probes",
            "experts",
            "compiled",
            "coverage",
            *LINT_CHECKS,
        ),
        "a server shows only its replies",
    ),
}


def every_check(evidence: Evidence, read: Checks) -> list[Check]:
    results = dict(evidence.linted.checks) if evidence.linted else {}
    if evidence.command != "lint":
        # The engine tries for itself whatever lint has no rules for.
        unknown = {name: it.reason for name, it in results.items() if it.status == "skipped"}
        results |= {name: not_applicable(reason or "") for name, reason in unknown.items()}
    if evidence.linted and evidence.linted.other_weights:
        results["lint-tensors"] = skipped(evidence.linted.other_weights)
    if evidence.command == "record" and evidence.manifest:
        results |= evidence.manifest.checks()
    why = evidence.halted or "nothing was measured for it"
    if isinstance(evidence.measured, Crash):
        why = why_nothing_ran(evidence, evidence.measured)
    results = dict.fromkeys(_occasioned(evidence), skipped(why)) | results
    results |= {name: skipped(reason) for name, reason in unchecked(evidence.flags).items()}
    return completed(results | read, evidence.command, evidence.run.engine, why)


def _occasioned(evidence: Evidence) -> Iterator[str]:
    if evidence.served:
        return
    if any(0 < len(it.images) <= evidence.flags.max_images for it in evidence.prompts):
        yield "images"
    if evidence.flags.speculation and evidence.run.engine == "vllm" and evidence.command != "lint":
        yield "speculation"


def completed(results: Checks, command: str, engine: str, why: str) -> list[Check]:
    """Every check. `why` is the reason for those that have no result."""
    # A server's decoding is held against its own prefill, which needs no reference.
    own = {"decode": results["decode"]} if engine == "server" and "decode" in results else {}
    results = dict.fromkeys(CHECKS, skipped(why)) | results
    for names, reason in (_UNCLAIMED.get(it, ((), "")) for it in (command, engine)):
        results |= dict.fromkeys(names, not_applicable(reason))
    return [
        Check(name=name, status=it.status, reason=it.reason) for name, it in (results | own).items()
    ]


def borne_out(measured: Measurements) -> Checks:
    """The passes' own results, less any that says it ran and has nothing to show."""
    shown = {
        **dict.fromkeys(("self-check", "logits"), measured.scores),
        "decode": measured.decode,
        "range": measured.ranges,
        "layers": measured.own_error and measured.drift,
        "probes": measured.basis and measured.probes,
        "experts": measured.expert_probes and measured.routing,
        "generation": measured.answers,
        "images": any(sites.is_auxiliary(it.site) for it in measured.ranges),
    }
    return {name: it for name, it in measured.checks.items() if it != RAN or shown.get(name)}
