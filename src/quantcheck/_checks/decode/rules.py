"""Faults that show only when tokens go through the cache one at a time, or only when compiled."""

import numpy as np

from quantcheck import _thresholds as thresholds
from quantcheck._checks.assessment import Assessment
from quantcheck._checks.case import Case
from quantcheck._checks.decode.records import DecodeRecord
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.logits.tables import pooled_logits
from quantcheck._checks.range.rules import first_non_finite
from quantcheck._metrics.statistics import mean
from quantcheck._schema.measurements import DecodeRun, skipped
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Logits


def was_measured(case: Case) -> bool:
    return bool(case.of(DecodeRecord).runs)


def assess(case: Case, defects: list[Problem]) -> Assessment:
    if fault := engines_fault(case):
        return Assessment(checks={"decode": skipped(fault)})
    return Assessment(decode_problems(case) if first_non_finite(case) is None else [])


def conclude(evidence: Evidence, case: Case, so_far: Assessment) -> Assessment:
    logits = pooled_logits(case)
    if logits is None or logits.kl_mean is None:
        return Assessment()
    # Validation turns NaN into null, and a copy is not validated.
    figures = logits.model_dump() | {"kl_decode": decode_kl(case, logits.kl_mean)}
    return Assessment(tables={"logits": Logits.model_validate(figures)})


def decode_problems(case: Case) -> list[Problem]:
    """Compare each cached decoding run with prefill on the same tokens."""
    runs = [] if engines_fault(case) else case.of(DecodeRecord).runs
    return divergence([(run, run.kl_prefill) for run in runs], case.kl_floor)


def divergence(runs: list[tuple[DecodeRun, list[float]]], floor: float) -> list[Problem]:
    """Return one problem for all the runs whose KL exceeds their baseline's on the same steps."""
    diverging = []
    for run, baseline in runs:
        if (
            start := _first_bad_step(run, baseline, thresholds.DECODE_KL_ALLOWANCE, floor)
        ) is not None:
            diverging.append((run, baseline, start))
    if not diverging:
        return []
    run, baseline, start = diverging[0]
    late = np.array(run.steps) >= start
    kl, before = mean(np.array(run.kl)[late].tolist()), mean(np.array(baseline)[late].tolist())
    batches = " and ".join(str(bad.batch) for bad, _, _ in diverging)
    onset = f" from about step {start}" if start > 1 else ""
    if run.compiled:
        what, against = "With compilation and CUDA graphs, decoding", "in eager mode"
        fix = "Serve with --enforce-eager, and report it to vLLM."
    else:
        what, against = "Cached decoding", "in prefill"
        fix = "The weights are healthy. Try another kernel, attention backend or KV cache dtype."
    size = f"KL {kl:.3g}" if np.isfinite(kl) else "NaN"
    return [
        Problem(
            "decode-diverges",
            f"{what} gives {size}{onset} at batch {batches}, against {before:.3g} {against}.",
            fix,
            sites=_first_bad_layer(run, late),
            spoils_answers=True,
            evidence={"kl": kl, "baseline": before, "from_step": start, "compiled": run.compiled},
        )
    ]


def engines_fault(case: Case) -> str | None:
    """Why QUANT's decoding can't be judged, if the reference's own fails the same check.

    A recording from another release or device counts only where QUANT fails too.
    """
    runs, floor = case.of(DecodeRecord).runs, case.kl_floor
    fails_too = bool(_failing(runs, thresholds.DECODE_KL_ALLOWANCE, floor))
    allowance = thresholds.SHARED_DECODE_KL if fails_too else thresholds.DECODE_KL_ALLOWANCE
    if case.manifest is None or not (failed := _failing(case.manifest.decode, allowance, floor)):
        return None
    theirs, ours = case.manifest.engine, case.measured.engine
    is_same_build = (theirs.version, theirs.device) == (ours.version, ours.device)
    if theirs.name != ours.name or not (is_same_build or fails_too):
        return None
    return (
        f"the engine is at fault: in {theirs.name} {theirs.version} on {theirs.device}, the "
        f"reference's own cached decoding gives KL {mean(failed[0].kl):.3g} against its prefill, "
        f"at batch {failed[0].batch}. Try another release, device or attention backend"
    )


def decode_kl(case: Case, prefill_kl: float) -> float | None:
    """The prefill's mean KL, plus what decoding adds on the tokens that went through both."""
    if engines_fault(case):
        return None
    added = [
        decoded - prefilled
        for run in case.of(DecodeRecord).runs
        if run.kl_prefill
        for decoded, prefilled in zip(run.kl, run.kl_prefill, strict=True)
    ]
    return float(np.maximum(0.0, prefill_kl + mean(added))) if added else None


def _failing(runs: list[DecodeRun], allowance: float, floor: float) -> list[DecodeRun]:
    return [
        run for run in runs if _first_bad_step(run, run.kl_prefill, allowance, floor) is not None
    ]


def _first_bad_step(
    run: DecodeRun, baseline: list[float], allowance: float, floor: float
) -> int | None:
    """Return the first decode step whose KL is past its limit, if enough of them are.

    All the steps are tested, and then each later part of them, for a fault that sets in late.
    `floor` is the KL that the engine's rounding alone costs.
    """
    if len(baseline) != len(run.kl) or not np.isfinite(baseline).all():
        return None
    steps, kl, before = np.array(run.steps), np.array(run.kl), np.array(baseline)
    limit = thresholds.DECODE_FACTOR * (before + floor) + allowance
    is_high = ~(kl <= limit)
    for start in sorted({1 + steps.max() * eighth // 8 for eighth in range(8)}):
        late = steps >= start
        is_common = (
            is_high[late].mean() >= thresholds.DECODE_HIGH_SHARE or not np.isfinite(kl[late]).all()
        )
        enough = start == 1 or late.sum() >= thresholds.LEAST_DECODE_TOKENS
        if enough and is_common and not kl[late].mean() <= limit[late].mean():
            return int(steps[late & is_high].min())
    return None


def _first_bad_layer(run: DecodeRun, late: "np.typing.NDArray[np.bool_]") -> tuple[str, ...]:
    """Return the first layer that drifts more in decoding than in prefill, on the `late` steps."""
    for layer, drift in sorted(run.drift.items()):
        before = np.array(run.drift_prefill[layer])[late].mean()
        limit = thresholds.DECODE_DRIFT_FACTOR * before + thresholds.DECODE_DRIFT_ALLOWANCE
        if not np.array(drift)[late].mean() <= limit:
            return (str(layer),)
    return ()
