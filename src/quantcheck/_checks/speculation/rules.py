"""Speculative decoding: QUANT's acceptance rate against the reference's."""

from dataclasses import replace

from quantcheck import _thresholds as thresholds
from quantcheck._checks.crashes import crashed, skip_reason
from quantcheck._checks.evidence import Evidence
from quantcheck._metrics.statistics import signed_rank_test
from quantcheck._schema.measurements import RAN, Checks, Crash, Speculation, skipped
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Acceptance

_FIX = (
    "Answers stay right, but come no faster. Check that the draft head is the reference's, and "
    "that the quantization config lists it as it is stored."
)


def read(evidence: Evidence) -> tuple[list[Problem], Checks, Acceptance | None]:
    run = evidence.speculated
    if isinstance(run, Crash):
        if run.kind != "crash":
            return [], {"speculation": skipped(skip_reason(run, "QUANT, speculating,"))}, None
        problem = crashed(run, "vllm")
        message = f"With speculation on, {problem.message}"
        fix = f"Serve without speculation, as it ran. The log is {run.log}"
        return [replace(problem, message=message, fix=fix)], {"speculation": RAN}, None
    if run is None or (ours := run.speculation) is None:
        return [], {}, None
    found = Acceptance(draft_tokens=ours.draft_tokens, quantized=_rate(ours))
    if evidence.manifest is None:
        return [], {"speculation": RAN}, found
    theirs = evidence.manifest.speculation
    if theirs is None or (theirs.flags, len(theirs.steps)) != (ours.flags, len(ours.steps)):
        why = "the reference was not run in vLLM with these flags for speculation"
        return [], {"speculation": skipped(why)}, found
    found = found.model_copy(update={"reference": _rate(theirs)})
    return _problems(theirs, ours), {"speculation": RAN}, found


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
