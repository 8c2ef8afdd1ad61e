"""Where a flag or the dtype is suspected, what to run instead, and what that run proves."""

from dataclasses import dataclass
from typing import Literal

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.schemes import declares_fp8_cache
from quantcheck._diagnosis import overflow
from quantcheck._diagnosis.case import Draft
from quantcheck._diagnosis.rules import Diagnosis
from quantcheck._options import EngineFlags

_VERIFIED = " A rerun that way confirmed it."
# No flag can mend these.
_SETTLED = ("weights", "config", "dtype", "kv-cache", "flags")


@dataclass(frozen=True, slots=True)
class Remedy:
    suspect: Literal["dtype", "kv-cache", "flags"]
    flags: EngineFlags


def next_remedy(diagnosis: Diagnosis, tried: list[Remedy]) -> Remedy | None:
    case, flags = diagnosis.case, diagnosis.case.flags
    open_questions = _unexplained(diagnosis.drafts)
    remedies = []
    overflows = any(draft.code == "fp16-overflow" for draft in diagnosis.drafts)
    if case.measured.engine.dtype == "float16" and (overflows or open_questions):
        remedies.append(Remedy("dtype", flags.model_copy(update={"dtype": "bfloat16"})))
    if open_questions and case.has_quantized_cache:
        # A checkpoint with cache scales gets an FP8 cache unless told otherwise.
        wide = case.measured.engine.dtype if declares_fp8_cache(case.checkpoint) else None
        remedies.append(Remedy("kv-cache", flags.model_copy(update={"kv_cache_dtype": wide})))
    if open_questions and (plain := without_extras(flags)):
        remedies.append(Remedy("flags", plain))
    return next((remedy for remedy in remedies if remedy not in tried), None)


def without_extras(flags: EngineFlags) -> EngineFlags | None:
    if not (flags.quantization or flags.extra):
        return None
    return flags.model_copy(update={"quantization": None, "extra": ()})


def apply_rerun(diagnosis: Diagnosis, remedy: Remedy, rerun: Diagnosis) -> None:
    """Rewrite the diagnosis with what the rerun showed."""
    if set(rerun.skipped) - set(diagnosis.skipped):
        return
    if remedy.suspect == "dtype" and not overflow.is_finite(diagnosis.case):
        if overflow.is_finite(rerun.case):
            _confirm_overflow(diagnosis, rerun)
        return
    cured = _unexplained(diagnosis.drafts)
    if not cured or _unexplained(rerun.drafts) or _only_crossed_a_line(diagnosis, rerun, cured):
        return
    cause = _cause(diagnosis, remedy)
    cause.evidence["verified"] = True
    cause.sites = next((draft.sites for draft in cured if draft.blame and draft.sites), [])
    if rerun.logits and rerun.logits.kl_mean is not None:
        cause.message += f" Without it, mean KL is {rerun.logits.kl_mean:.3g}."
    for draft in diagnosis.drafts:
        if (
            draft in cured
            or draft.cause in cured
            or (draft.severity == "warn" and _is_gone(draft, rerun))
        ):
            draft.cause, draft.blame, draft.fix = cause, None, cause.fix
    diagnosis.drafts[:] = [cause, *(it for it in diagnosis.drafts if it.code != "loss-sources")]


def blame_flags(crash: Draft, flags: EngineFlags) -> None:
    """For a crash that a run without the extra flags did not have."""
    crash.blame, crash.fix = "flags", f"Serve without {_extras(flags)}.{_VERIFIED}"
    crash.evidence["verified"] = True


def _unexplained(drafts: list[Draft]) -> list[Draft]:
    """Failures that are not down to the files. A budget that the user set is no mystery."""
    return [
        draft
        for draft in drafts
        if draft.severity == "fail"
        and draft.cause is None
        and draft.blame not in _SETTLED
        and not draft.evidence.get("users_budget")
    ]


def _only_crossed_a_line(before: Diagnosis, after: Diagnosis, cured: list[Draft]) -> bool:
    """A model at the edge of its budget falls to either side of it on rounding alone."""
    if any(draft.blame for draft in cured) or not (before.logits and after.logits):
        return False
    kl, kl_after = before.logits.kl_mean, after.logits.kl_mean
    return kl is not None and kl_after is not None and kl_after > thresholds.CURED_KL_SHARE * kl


def _is_gone(draft: Draft, rerun: Diagnosis) -> bool:
    return all(other.code != draft.code for other in rerun.drafts)


def _confirm_overflow(diagnosis: Diagnosis, rerun: Diagnosis) -> None:
    case, drafts = diagnosis.case, diagnosis.drafts
    roots = (it for it in drafts if it.code in ("fp16-overflow", "non-finite") and it.cause is None)
    old = next((draft for draft in roots if draft.blame != "weights"), None)
    if old is None:
        return
    new = old
    if old.code == "non-finite":
        first = overflow.first_non_finite(case)
        found = rerun.case.ranges.get(first.site) if first else None
        reach = f"In bfloat16 this reaches {found.absmax:,.0f}" if found else "It overflows"
        new = overflow.overflow(case, old.sites[:1], reach, found.absmax if found else None)
    new.fix += _VERIFIED
    new.evidence["verified"] = True
    drafts[drafts.index(old)] = new
    for draft in drafts:
        if draft.cause is old:
            draft.cause, draft.fix = new, new.fix
        elif draft.blame in ("unknown", "engine") and _is_gone(draft, rerun):
            draft.cause, draft.blame, draft.fix = new, None, new.fix
    # The NaN hid whatever else is wrong.
    known = {draft.code for draft in drafts}
    drafts += [it for it in rerun.drafts if it.blame and not it.cause and it.code not in known]


def _cause(diagnosis: Diagnosis, remedy: Remedy) -> Draft:
    case = diagnosis.case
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
        return Draft("kv-cache-corrupts", "fail", message, fix + _VERIFIED, blame="kv-cache")
    if remedy.suspect == "dtype":
        message = "The weights are sound: running in float16 ruins the output."
        return Draft(
            "flag-corrupts", "fail", message, overflow.use_bfloat16(case) + _VERIFIED, blame="dtype"
        )
    extras = _extras(case.flags)
    message = f"The weights are sound: {extras} ruins the output."
    return Draft(
        "flag-corrupts", "fail", message, f"Serve without {extras}.{_VERIFIED}", blame="flags"
    )


def _extras(flags: EngineFlags) -> str:
    return " ".join(EngineFlags(quantization=flags.quantization, extra=flags.extra).shown())
