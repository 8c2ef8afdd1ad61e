"""QUANT's KL, held to the RTN baseline, and where it stands in words."""

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.schemes import display_scheme
from quantcheck._checks.logits.budget import rtn_limit
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Logits, Severity, Slice

_RECIPE_FIX = (
    "Quantize with plain RTN, and add the recipe's steps back one at a time: smoothing, rotations, "
    "clipping, and calibration on text like the model's own."
)
_W4A16_FIX = "Use more bits, or measure what the loss costs on your own tasks with --tasks."
_SLICE_FIX = "Calibrate on such text too, or check the KV cache and rotary settings."


def is_above_rtn(logits: Logits) -> bool:
    return _severity(logits) is not None


def standing(logits: Logits) -> str:
    """Say in a few words how QUANT stands against RTN, or nothing if that is not known."""
    if logits.kl_mean is None or not logits.kl_rtn:
        return ""
    ratio, rtn = logits.kl_mean / logits.kl_rtn, _rtn_name(logits)
    if is_above_rtn(logits):
        return f"worse than {rtn}, with {ratio:.1f} times its KL"
    if ratio < 1 / thresholds.KL_OVER_RTN[0]:
        return f"better than {rtn}, with {ratio:.2f} of its KL"
    if ratio > thresholds.KL_OVER_RTN[0]:
        return f"within noise of {rtn}, at {ratio:.1f} times its KL"
    return f"on a par with {rtn}, at {ratio:.2f} times its KL"


def rtn_problems(logits: Logits) -> list[Problem]:
    """Return one problem if mean KL is clearly above RTN's, or that of some kinds or positions."""
    if logits.kl_mean is None or not logits.kl_rtn or logits.rtn is None:
        return []
    slices = _slices_above(logits)
    where = "; ".join(f"{name}, {_ratio(row):.1f} times" for name, row in slices.items())
    evidence = {"kl": logits.kl_mean, "kl_rtn": logits.kl_rtn, "slices": list(slices)}
    if (severity := _severity(logits)) is None:
        if not slices:
            return []
        message = f"KL is significantly above that of {_rtn_name(logits)} {where}."
        share = max(
            ((row.kl_mean or 0) - (row.kl_rtn or 0)) * row.tokens for row in slices.values()
        ) / (logits.kl_mean * logits.tokens)
        return [
            Problem(
                "kl-above-rtn", message, _SLICE_FIX, (), "warn", evidence=evidence, excess=share
            )
        ]
    sentences = [
        f"Mean KL is {logits.kl_mean:.3g}, which is {logits.kl_mean / logits.kl_rtn:.1f} times the "
        f"{logits.kl_rtn:.3g} that {_rtn_name(logits)} gives this model."
    ]
    if logits.rtn.excess:
        sources = ", ".join(f"{one.name} ({one.ratio or 0:.1f} times)" for one in logits.rtn.excess)
        sentences.append(
            f"The squared error is above RTN's in {sources}, "
            f"most in {logits.rtn.excess[0].modules[0]}."
        )
    elif not logits.rtn.scheme:
        sentences.append(
            "No kind of projection stands out. The excess is spread over all of them, or is in "
            "what the probes leave out: experts, the KV cache, and tokens with large activations."
        )
    if slices and len(slices) <= (len(logits.by_kind) + len(logits.by_position)) // 2:
        sentences.append(f"It shows most {where}.")
    fix = _W4A16_FIX if logits.rtn.scheme else _RECIPE_FIX
    excess = 1 - _limit(logits, severity) / logits.kl_mean
    message = " ".join(sentences)
    return [Problem("kl-above-rtn", message, fix, (), severity, evidence=evidence, excess=excess)]


def cause_of_loss(logits: Logits, budget: float) -> str:
    """Say whether the format or the recipe is behind a KL that is over a budget."""
    if not logits.kl_rtn or (logits.rtn and logits.rtn.scheme):
        return ""
    if not is_above_rtn(logits):
        cause = "The format is the cause, and not the recipe"
    elif logits.kl_rtn > budget:
        cause = "The format and the recipe both add to it"
    else:
        cause = "The recipe, or a defect, is the cause, and not the format"
    return f" {cause}: RTN gives {logits.kl_rtn:.3g}."


def _severity(logits: Logits) -> Severity | None:
    """A few tokens can double a mean, so a ratio that is not significant is one level lower."""
    if logits.kl_mean is None or not logits.kl_rtn or logits.rtn is None:
        return None
    p_above = logits.rtn.p_above
    is_significant = p_above is not None and p_above < thresholds.REGRESSION_SIGNIFICANCE
    if logits.kl_mean > _limit(logits, "fail"):
        return "fail" if is_significant and not logits.rtn.scheme else "warn"
    return "warn" if is_significant and logits.kl_mean > _limit(logits, "warn") else None


def _limit(logits: Logits, severity: Severity) -> float:
    (warn, fail), kl_rtn, floor = thresholds.KL_OVER_RTN, logits.kl_rtn or 0.0, logits.kl_floor
    if severity == "warn":
        return rtn_limit(kl_rtn, floor, warn)
    return max(rtn_limit(kl_rtn, floor, fail), thresholds.LEAST_FAILING_KL)


def _slices_above(logits: Logits) -> dict[str, Slice]:
    """Return the kinds and ranges that are above their baselines, by a phrase, the worst first."""
    rows = {f"on {row.name} prompts": row for row in logits.by_kind}
    rows |= {f"at positions {row.name}": row for row in logits.by_position}
    tested = {name: row for name, row in rows.items() if row.p_above_rtn is not None}
    # Bonferroni's correction.
    level = thresholds.REGRESSION_SIGNIFICANCE / max(len(tested), 1)
    above = [name for name, row in tested.items() if (row.p_above_rtn or 0.0) < level]
    return {name: rows[name] for name in sorted(above, key=lambda name: -_ratio(rows[name]))}


def _ratio(row: Slice) -> float:
    return (row.kl_mean or 0.0) / row.kl_rtn if row.kl_rtn else 0.0


def _rtn_name(logits: Logits) -> str:
    scheme = logits.rtn.scheme if logits.rtn else None
    return f"RTN in {display_scheme(scheme).partition(' ')[0]}" if scheme else "RTN"
