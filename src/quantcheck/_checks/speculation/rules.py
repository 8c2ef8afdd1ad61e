"""Speculative decoding: QUANT's acceptance rate against the reference's."""

from dataclasses import replace

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.auxiliary import MTP_HEAD
from quantcheck._checks.assessment import Assessment
from quantcheck._checks.case import Case
from quantcheck._checks.crashes import crashed, skip_reason
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.speculation.records import SpeculationRecord, SpeculativeRun
from quantcheck._metrics.statistics import signed_rank_test
from quantcheck._schema.measurements import RAN, Crash, Speculation, skipped
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Acceptance

_FIX = (
    "Answers stay right, but come no faster. Check that the draft head is the reference's, and "
    "that the quantization config lists it as it is stored."
)


def conclude(evidence: Evidence, case: Case, so_far: Assessment) -> Assessment:
    run = evidence.common.of(SpeculativeRun).quantized
    if isinstance(run, Crash):
        return _of_crash(evidence, run)
    if run is None or (ours := run.of(SpeculationRecord).speculation) is None:
        return Assessment()
    acceptance = Acceptance(draft_tokens=ours.draft_tokens, quantized=_rate(ours))
    problems, result = [], RAN
    if evidence.manifest is not None:
        theirs = evidence.manifest.speculation
        if theirs is None or (theirs.flags, len(theirs.steps)) != (ours.flags, len(ours.steps)):
            result = skipped("the reference was not run in vLLM with these flags for speculation")
        else:
            acceptance = acceptance.model_copy(update={"reference": _rate(theirs)})
            problems = _problems(theirs, ours)
    return Assessment(
        problems, {"speculation": result}, {"speculation": acceptance}, so_far.exercising(MTP_HEAD)
    )


def _of_crash(evidence: Evidence, crash: Crash) -> Assessment:
    if crash.kind != "crash":
        return Assessment(
            checks={"speculation": skipped(skip_reason(crash, "QUANT, speculating,"))}
        )
    problem = crashed(crash, evidence)
    message = f"With speculation on, {problem.message}"
    fix = f"Serve without speculation, as it ran. The log is {crash.log}"
    return Assessment([replace(problem, message=message, fix=fix)], {"speculation": RAN})


def _problems(theirs: Speculation, ours: Speculation) -> list[Problem]:
    """Prompt by prompt, since one answer that loops is drafted almost whole."""
    before, after = _rate(theirs), _rate(ours)
    falls = [old - new for old, new in zip(_rates(theirs), _rates(ours), strict=True)]
    warn_below, fail_below = (it * before for it in thresholds.ACCEPTANCE_KEPT)
    if not (after < warn_below and signed_rank_test(falls) < thresholds.REGRESSION_SIGNIFICANCE):
        return []
    return [
        Problem(
            "drafts-rejected",
            f"It accepts {after:.0%} of its draft tokens, against the reference's {before:.0%}.",
            _FIX,
            severity="fail" if after < fail_below else "warn",
            evidence={"quantized": after, "reference": before},
        )
    ]


def _rate(it: Speculation) -> float:
    return sum(it.accepted) / max(1, sum(it.steps) * it.draft_tokens)


def _rates(it: Speculation) -> list[float]:
    pairs = zip(it.accepted, it.steps, strict=True)
    return [accepted / max(1, steps * it.draft_tokens) for accepted, steps in pairs]
