"""Where a flag or the dtype is suspected, what to run instead, and what that run proves."""

from collections.abc import Iterator
from dataclasses import replace

from quantcheck import _thresholds as thresholds
from quantcheck._checks.case import Case, case_of
from quantcheck._checks.crashes import VERIFIED, suspect_flags, without_suspect_flags
from quantcheck._checks.evidence import Evidence, Rerun
from quantcheck._checks.range.rules import first_non_finite, is_finite, overflow, use_bfloat16
from quantcheck._checks.registry import CODES
from quantcheck._judge.causes import cause_of
from quantcheck._judge.diagnosis import Diagnosis, diagnose
from quantcheck._options.gate import Gate
from quantcheck._schema.measurements import RAN, Crash, Measurements
from quantcheck._schema.problems import Problem

# A flag may be behind these, and can't cause the rest.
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
    if suspect_flags(flags):
        yield Rerun("flags", without_suspect_flags(flags))


def _proved(before: Diagnosis, rerun: Rerun, after: Diagnosis) -> list[Problem]:
    """Return the problems, with the rerun's suspect as their cause if they went away without it."""
    remaining = {problem.key for problem in after.problems}
    gone = [
        problem
        for problem in before.problems
        if problem.key not in remaining and problem.blamed in _OPEN_BLAME
    ]
    cures = tuple(problem.key for problem in gone if problem.severity != "info")
    if rerun.suspect == "dtype" and not is_finite(before.case):
        return _overflowed(before, after, cures) if is_finite(after.case) else before.problems
    cured, left = _unexplained(before.problems), _unexplained(after.problems)
    if not all(map(is_budget, cured)):
        left = [problem for problem in left if not is_budget(problem)]
    kl, kl_after = (
        diagnosis.logits.kl_mean if diagnosis.logits else None for diagnosis in (before, after)
    )
    share = 1 - kl_after / kl if kl and kl_after is not None else 1.0
    # A model at the edge of its budget falls to either side of it on rounding alone.
    is_chance = (
        not any(problem.blamed for problem in cured) and 1 - share > thresholds.CURED_KL_SHARE
    )
    if not cured or left or is_chance:
        return before.problems
    cause = _cause(before.case, rerun)
    without = "" if kl_after is None else f" Without it, mean KL is {kl_after:.3g}."
    cause = replace(
        cause,
        message=cause.message + without,
        fix=cause.fix + VERIFIED,
        evidence={"verified": True},
        sites=next((problem.sites for problem in cured if problem.blamed and problem.sites), ()),
        loss_share=max(0.0, share),
        cures=cures,
    )
    return [cause, *before.problems]


def _overflowed(before: Diagnosis, after: Diagnosis, cures: tuple[str, ...]) -> list[Problem]:
    """Return the problems with an overflow verified: NaN in float16, and none in bfloat16."""
    problems = before.problems
    seen = (
        problem
        for problem in problems
        if problem.code in ("fp16-overflow", "non-finite") and problem.blamed != "weights"
    )
    new = old = next((problem for problem in seen if cause_of(problem, problems) is None), None)
    if old is None or new is None:
        return problems
    if old.code == "non-finite":
        first = first_non_finite(before.case)
        found = after.case.ranges.get(first.site) if first else None
        reach = f"In bfloat16 this reaches {found.absmax:,.0f}" if found else "It overflows"
        new = overflow(before.case, old.sites[:1], reach, found.absmax if found else None)
    evidence = new.evidence | {"verified": True}
    new = replace(new, fix=new.fix + VERIFIED, evidence=evidence, cures=cures)
    # The NaN hid whatever else is wrong.
    known = {problem.code for problem in problems}
    hidden = [problem for problem in after.problems if problem.blamed and problem.code not in known]
    return [*(new if problem is old else problem for problem in problems), *hidden]


def _unexplained(problems: list[Problem]) -> list[Problem]:
    """Return the failures that neither the files nor another problem explain."""
    failures = (
        problem
        for problem in problems
        if problem.severity == "fail" and problem.blamed in _OPEN_BLAME
    )
    return [failure for failure in failures if cause_of(failure, problems) is None]


def is_budget(problem: Problem) -> bool:
    return CODES[problem.code].shows_in == "budget"


def _cause(case: Case, rerun: Rerun) -> Problem:
    """Return the problem that blames a rerun's suspect setting."""
    if rerun.suspect == "kv-cache":
        if rerun.flags.kv_cache_dtype:
            fix = (
                "Calibrate k_scale and v_scale again or remove the cache scheme from the config, "
                f"or serve with --kv-cache-dtype {rerun.flags.kv_cache_dtype}."
            )
        else:
            fix = f"Serve without --kv-cache-dtype {case.flags.kv_cache_dtype}."
        cache = case.measured.engine.kv_cache_dtype
        message = f"The weights are healthy: the {cache} KV cache ruins the output."
        return Problem("kv-cache-corrupts", message, fix, blame="kv-cache")
    if rerun.suspect == "dtype":
        message = "The weights are healthy: running in float16 ruins the output."
        return Problem("flag-corrupts", message, use_bfloat16(case), blame="dtype")
    message = f"The weights are healthy: {suspect_flags(case.flags)} ruins the output."
    return Problem(
        "flag-corrupts", message, f"Serve without {suspect_flags(case.flags)}.", blame="flags"
    )
