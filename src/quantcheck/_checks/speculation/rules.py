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
    "Answers stay right, but come no faster. Check that the MTP head is the reference's, and "
    "that the quantization config lists it as it is stored."
)


def conclude(evidence: Evidence, case: Case, so_far: Assessment) -> Assessment:
    run = evidence.common.of(SpeculativeRun).quantized
    if isinstance(run, Crash):
        return _assess_crash(evidence, run)
    if run is None or (quantized := run.of(SpeculationRecord).speculation) is None:
        return Assessment()
    acceptance = Acceptance(
        draft_tokens=quantized.draft_tokens, quantized=_acceptance_rate(quantized)
    )
    problems, result = [], RAN
    if evidence.manifest is not None:
        reference = evidence.manifest.speculation
        if reference is None or (reference.flags, len(reference.steps)) != (
            quantized.flags,
            len(quantized.steps),
        ):
            result = skipped("the reference was not run in vLLM with these flags for speculation")
        else:
            acceptance = acceptance.model_copy(update={"reference": _acceptance_rate(reference)})
            problems = _problems(reference, quantized)
    return Assessment(
        problems,
        {"speculation": result},
        {"speculation": acceptance},
        so_far.marking_exercised(MTP_HEAD),
    )


def _assess_crash(evidence: Evidence, crash: Crash) -> Assessment:
    if crash.kind != "crash":
        return Assessment(
            checks={"speculation": skipped(skip_reason(crash, "QUANT, speculating,"))}
        )
    problem = crashed(crash, evidence)
    message = f"With speculation on, {problem.message}"
    fix = f"Serve without speculation, as it ran. The log is {crash.log}"
    return Assessment([replace(problem, message=message, fix=fix)], {"speculation": RAN})


def _problems(reference: Speculation, quantized: Speculation) -> list[Problem]:
    """Report a significant fall in acceptance rate.

    It is tested prompt by prompt, since one answer that loops is drafted almost whole.
    """
    before, after = _acceptance_rate(reference), _acceptance_rate(quantized)
    falls = [
        old - new
        for old, new in zip(_rates_by_prompt(reference), _rates_by_prompt(quantized), strict=True)
    ]
    warn_below, fail_below = (share * before for share in thresholds.ACCEPTANCE_KEPT)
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


def _acceptance_rate(run: Speculation) -> float:
    return sum(run.accepted) / max(1, sum(run.steps) * run.draft_tokens)


def _rates_by_prompt(run: Speculation) -> list[float]:
    pairs = zip(run.accepted, run.steps, strict=True)
    return [accepted / max(1, steps * run.draft_tokens) for accepted, steps in pairs]
