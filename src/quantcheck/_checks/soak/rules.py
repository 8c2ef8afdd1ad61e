"""A soak's rate of bad replies, and its loops against their rate without load."""

from collections.abc import Iterator

from quantcheck import _thresholds as thresholds
from quantcheck._checks.assessment import Assessment
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.generation.answers import symptoms
from quantcheck._checks.soak.records import SoakRecord
from quantcheck._metrics.statistics import rate_bound, rate_test
from quantcheck._schema.measurements import RAN, CheckResult, skipped
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Soak
from quantcheck._schema.served import Served

_FIX = (
    "If they are healthy alone, serve with --no-enable-prefix-caching, then --enforce-eager, then "
    "without --speculative-config, and soak again."
)


def assess_server(evidence: Evidence) -> Assessment:
    served = evidence.served
    assert served is not None
    found = served.of(SoakRecord)
    if not found.asked:
        return Assessment()
    bad, judged = found.garbage + found.errors, found.judged
    rates = {"rate": bad / judged, "rate_bound": rate_bound(bad, judged)} if judged else {}
    row = Soak.model_validate(found.model_dump(include=set(Soak.model_fields)) | rates)
    problems = [*_garbage(found), *_loops(found, evidence, served)]
    return Assessment(problems, {"soak": _status(found, served)}, {"soak": row})


def _status(found: SoakRecord, served: Served) -> CheckResult:
    done = f"after {found.sent:,} of {found.asked:,} requests"
    if found.is_interrupted:
        return skipped(f"it was interrupted {done}")
    if found.sent < found.asked:
        return skipped(f"it ended {done}: {served.silence or 'the server gave no usable answer'}")
    if found.unanswered > found.judged:
        return skipped(f"the server gave no whole answer to {found.unanswered:,} of its requests")
    return RAN


def _garbage(found: SoakRecord) -> Iterator[Problem]:
    if found.garbage:
        rate, bound = found.garbage / found.judged, rate_bound(found.garbage, found.judged)
        yield Problem(
            "soak-garbage",
            f"Under load, {found.garbage:,} of {found.judged:,} replies are garbage: a rate of "
            f"{rate:.2%}, and at most {bound:.2%} with 95% confidence. The first is "
            f"{found.first_garbage}.",
            _fix(found),
            evidence={"replies": found.judged, "garbage": found.garbage, "rate": rate},
        )


def _loops(found: SoakRecord, evidence: Evidence, served: Served) -> Iterator[Problem]:
    controls = [(found.control_loops, found.control, "without load")]
    # A server that load has left broken loops afterwards too.
    if found.loops >= thresholds.NOTABLE_SHARE * found.judged:
        earlier = [symptoms(one, evidence.prompts[one.prompt].preview) for one in served.answers]
        controls.append((sum(map(bool, earlier)), len(earlier), "before the soak"))
    for loops, count, when in controls:
        p_value = rate_test(found.loops, found.judged, loops, count)
        if p_value < thresholds.REGRESSION_SIGNIFICANCE:
            yield Problem(
                "soak-loops",
                f"Under load, {found.loops:,} of {found.judged:,} replies loop or are degenerate, "
                f"against {loops:,} of {count:,} {when} (p = {p_value:.2g}). One ends in "
                f"{found.first_loop}.",
                _fix(found),
                evidence={"replies": found.judged, "loops": found.loops, "p_value": p_value},
            )
            return


def _fix(found: SoakRecord) -> str:
    where = f" They are in {found.saved}, which --prompts reads." if found.saved else ""
    return f"Send the bad requests again.{where} {_FIX}"
