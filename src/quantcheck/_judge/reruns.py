"""Where a flag or the dtype is suspected, what to run instead, and what that run proves."""

from collections.abc import Iterator
from dataclasses import replace

from quantcheck import _thresholds as thresholds
from quantcheck._checks.case import Case, case_of
from quantcheck._checks.crashes import VERIFIED, extras, without_extras
from quantcheck._checks.evidence import Evidence, Rerun
from quantcheck._checks.range import rules as overflow
from quantcheck._checks.registry import CODES
from quantcheck._judge.causes import cause_of
from quantcheck._judge.diagnosis import Diagnosis, diagnose
from quantcheck._options.gate import Gate
from quantcheck._schema.measurements import RAN, Crash, Measurements
from quantcheck._schema.problems import Problem

# A flag may be behind these, and can't mend the rest.
_OPEN_BLAME = (None, "unknown", "engine")


def next_rerun(evidence: Evidence, gate: Gate) -> Rerun | None:
    """Choose a suspect setting to run without: float16, the KV-cache dtype, or the extra flags.

    The rules are consulted only if the run had such a setting that no rerun has tested yet.
    """
    tried = [rerun for rerun, _ in evidence.reruns]
    untried = [rerun for rerun in _possible_reruns(evidence) if rerun not in tried]
    if not untried:
        return None
    measured = evidence.measured
    is_open = isinstance(measured, Crash) and measured.kind in ("crash", "unexplained")
    overflows = False
    if diagnosis := concluded(evidence):
        # A budget that the user set is no mystery, and takes the default one's place.
        failures = _unexplained(diagnosis.problems)
        is_open = any(gate.max_kl is None or not is_budget(failure) for failure in failures)
        overflows = any(problem.code == "fp16-overflow" for problem in diagnosis.problems)
    needed = (rerun for rerun in untried if is_open or (overflows and rerun.suspect == "dtype"))
    return next(needed, None)


def concluded(evidence: Evidence) -> Diagnosis | None:
    """Return QUANT's diagnosis with what its reruns prove, or None if nothing was measured."""
    if (case := case_of(evidence)) is None:
        return None
    diagnosis = diagnose(case)
    ran = [name for name, result in diagnosis.checks.items() if result == RAN]
    for rerun, measured in evidence.reruns:
        # A rerun that crashed, or measured less, verifies nothing.
        if isinstance(measured, Measurements):
            after = diagnose(replace(case, measured=measured, flags=rerun.flags))
            if all(after.checks.get(name) == RAN for name in ran):
                diagnosis = replace(diagnosis, problems=_proved(diagnosis, rerun, after))
    return diagnosis


def _possible_reruns(evidence: Evidence) -> Iterator[Rerun]:
    flags = evidence.flags
    if case := case_of(evidence):
        dtype = case.measured.engine.dtype
        if dtype == "float16":
            yield Rerun("dtype", replace(flags, dtype="bfloat16"))
        if case.has_quantized_cache:
            # A checkpoint with cache scales gets an FP8 cache unless told otherwise.
            unquantized = dtype if case.inventory.has_fp8_cache else None
            yield Rerun("kv-cache", replace(flags, kv_cache_dtype=unquantized))
    if extras(flags):
        yield Rerun("flags", without_extras(flags))


def _proved(before: Diagnosis, remedy: Rerun, after: Diagnosis) -> list[Problem]:
    remaining = {it.key for it in after.problems}
    gone = [it for it in before.problems if it.key not in remaining and it.blamed in _OPEN_BLAME]
    cures = tuple(it.key for it in gone if it.severity != "info")
    if remedy.suspect == "dtype" and not overflow.is_finite(before.case):
        return (
            _overflowed(before, after, cures) if overflow.is_finite(after.case) else before.problems
        )
    cured, left = _unexplained(before.problems), _unexplained(after.problems)
    if not all(map(is_budget, cured)):
        left = [it for it in left if not is_budget(it)]
    kl, kl_after = (it.logits.kl_mean if it.logits else None for it in (before, after))
    share = 1 - kl_after / kl if kl and kl_after is not None else 1.0
    # A model at the edge of its budget falls to either side of it on rounding alone.
    is_chance = not any(it.blamed for it in cured) and 1 - share > thresholds.CURED_KL_SHARE
    if not cured or left or is_chance:
        return before.problems
    cause = _cause(before.case, remedy)
    without = "" if kl_after is None else f" Without it, mean KL is {kl_after:.3g}."
    cause = replace(
        cause,
        message=cause.message + without,
        fix=cause.fix + VERIFIED,
        evidence={"verified": True},
        sites=next((it.sites for it in cured if it.blamed and it.sites), ()),
        loss_share=max(0.0, share),
        cures=cures,
    )
    return [cause, *before.problems]


def _overflowed(before: Diagnosis, after: Diagnosis, cures: tuple[str, ...]) -> list[Problem]:
    """NaN in float16, and none in bfloat16."""
    problems = before.problems
    seen = (
        it
        for it in problems
        if it.code in ("fp16-overflow", "non-finite") and it.blamed != "weights"
    )
    new = old = next((it for it in seen if cause_of(it, problems) is None), None)
    if old is None or new is None:
        return problems
    if old.code == "non-finite":
        first = overflow.first_non_finite(before.case)
        found = after.case.ranges.get(first.site) if first else None
        reach = f"In bfloat16 this reaches {found.absmax:,.0f}" if found else "It overflows"
        new = overflow.overflow(before.case, old.sites[:1], reach, found.absmax if found else None)
    evidence = new.evidence | {"verified": True}
    new = replace(new, fix=new.fix + VERIFIED, evidence=evidence, cures=cures)
    # The NaN hid whatever else is wrong.
    known = {it.code for it in problems}
    hidden = [it for it in after.problems if it.blamed and it.code not in known]
    return [*(new if it is old else it for it in problems), *hidden]


def _unexplained(problems: list[Problem]) -> list[Problem]:
    """Failures that are not down to the files, or to each other."""
    failures = (it for it in problems if it.severity == "fail" and it.blamed in _OPEN_BLAME)
    return [it for it in failures if cause_of(it, problems) is None]


def is_budget(problem: Problem) -> bool:
    return CODES[problem.code].shows_in == "budget"


def _cause(case: Case, remedy: Rerun) -> Problem:
    if remedy.suspect == "kv-cache":
        if remedy.flags.kv_cache_dtype:
            fix = (
                "Calibrate k_scale and v_scale again or remove the cache scheme from the config, "
                f"or serve with --kv-cache-dtype {remedy.flags.kv_cache_dtype}."
            )
        else:
            fix = f"Serve without --kv-cache-dtype {case.flags.kv_cache_dtype}."
        cache = case.measured.engine.kv_cache_dtype
        message = f"The weights are sound: the {cache} KV cache ruins the output."
        return Problem("kv-cache-corrupts", message, fix, blame="kv-cache")
    if remedy.suspect == "dtype":
        message = "The weights are sound: running in float16 ruins the output."
        return Problem("flag-corrupts", message, overflow.use_bfloat16(case), blame="dtype")
    message = f"The weights are sound: {extras(case.flags)} ruins the output."
    return Problem("flag-corrupts", message, f"Serve without {extras(case.flags)}.", blame="flags")
