"""KL against the last release's report, prompt by prompt."""

import math
from dataclasses import dataclass, replace

from quantcheck import _thresholds as thresholds
from quantcheck._errors import QuantcheckError
from quantcheck._judge.paired import weights_of
from quantcheck._metrics.statistics import mean, signed_rank_test
from quantcheck._schema import report
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Results, Severity

_CODE = "kl-regression"
_REMAKE = "Make the baseline again: run this command on the last release, with --json."
_FIX = (
    "Find what changed since the baseline: the recipe, the calibration data or the engine flags. "
    "To accept it, make this report the baseline."
)
_WORST_SHOWN = 5


@dataclass(frozen=True, slots=True)
class _Pair:
    """One prompt's mean KL in the baseline and in this run."""

    index: int
    tokens: int
    before: float
    after: float

    @property
    def log_ratio(self) -> float:
        """The rise as a log ratio: prompts differ tenfold, and worse rounding multiplies each."""
        return math.log((self.after + thresholds.KL_NOISE) / (self.before + thresholds.KL_NOISE))


def require_comparable(
    baseline: Results, reference: report.Model, digests: set[str], answer_length: int | None
) -> None:
    """Refuse a baseline against which no regression could show.

    `digests` are the prompts', and `answer_length` is None if none of them is answered.
    """
    if obstacle := _obstacle(baseline, reference, digests, answer_length):
        raise QuantcheckError(f"The baseline can't be compared: {obstacle}. {_REMAKE}")


def regression_problems(baseline: Results, results: Results) -> list[Problem]:
    """Report a rise in KL since the baseline, or why none could be tested for."""
    prompts = results.prompts
    if not any(prompt.tokens for prompt in prompts):
        # The skipped logits make the verdict inconclusive, unless they were waived.
        message = "No prompt was scored, so nothing was held against the baseline."
        return [_regression("warn", message, "See why the logits were skipped.")]
    if any(prompt.tokens and prompt.kl_mean is None for prompt in prompts):
        return [
            _regression(
                "fail", "KL is not finite, and the baseline's was.", "Find the first NaN.", 1.0
            )
        ]
    pairs = _pairs(baseline, prompts)
    if len(pairs) < thresholds.LEAST_PAIRED_PROMPTS:
        message = f"Only {len(pairs)} prompts pair with the baseline's: too few to compare."
        return [_regression("fail", message, _REMAKE)]
    if all(logits.is_exact for logits in (baseline.logits, results.logits) if logits):
        return _judged(pairs, pairs)
    # Other kernels round in their own way, which the reference's floor measures.
    floor = (results.logits and results.logits.kl_floor) or 0.0
    allowed = [
        replace(pair, before=thresholds.ESTIMATE_RATIO * pair.before + floor) for pair in pairs
    ]
    return _judged(allowed, pairs)


def _obstacle(
    baseline: Results, reference: report.Model, digests: set[str], answer_length: int | None
) -> str | None:
    """Return why the baseline can't be compared with this run, if it can't."""
    theirs, scored = baseline.run.reference, _scored(baseline)
    if baseline.command != "compare":
        return f"it is from `{baseline.command}`, which measures no KL"
    if baseline.logits is None or theirs is None:
        return f"its run measured no KL (its verdict is {baseline.verdict})"
    if baseline.logits.kl_mean is None:
        return "its KL is not finite"
    if weights_of(theirs) != weights_of(reference):
        return f"its reference, {theirs.source}, had other weights than {reference.source} has"
    if theirs.streamed != reference.streamed:
        return "only one of the two references was offloaded to disk, so they score other text"
    if not scored:
        return "it has no prompts[].digest to pair prompts by"
    least = thresholds.LEAST_PAIRED_PROMPTS
    if len(digests) < least:
        return f"{len(digests)} different prompts can't show a significant rise, and {least} can"
    least = max(least, math.ceil(thresholds.LEAST_PAIRED_SHARE * len(digests)))
    if (shared := len(digests & set(scored))) < least:
        return (
            f"it has {shared} of these {len(digests)} prompts, and {least} are needed (tools and "
            "--chat-template-kwargs are part of a prompt)"
        )
    length = baseline.run.prompts.get("max_new_tokens")
    if answer_length not in (None, length):
        return f"its answers had up to {length} tokens, and these have {answer_length}"
    return None


def _scored(results: Results) -> dict[str, float]:
    return {
        prompt.digest: prompt.kl_mean
        for prompt in results.prompts
        if prompt.digest and prompt.tokens and prompt.kl_mean is not None and not prompt.traffic
    }


def _pairs(baseline: Results, prompts: list[report.PromptSummary]) -> list[_Pair]:
    """Pair prompts with the baseline's by digest. A repeated prompt is one observation."""
    earlier = _scored(baseline)
    pairs = {
        prompt.digest: _Pair(
            index, prompt.tokens, max(earlier[prompt.digest], 0.0), max(prompt.kl_mean, 0.0)
        )
        for index, prompt in enumerate(prompts)
        if prompt.digest in earlier and prompt.tokens and prompt.kl_mean is not None
    }
    return list(pairs.values())


def _judged(pairs: list[_Pair], measured: list[_Pair]) -> list[Problem]:
    """Test for a rise. `pairs` allow for an estimated KL, and `measured` are without that."""
    tokens = sum(pair.tokens for pair in pairs)
    before = sum(pair.before * pair.tokens for pair in pairs) / tokens
    after = sum(pair.after * pair.tokens for pair in pairs) / tokens
    # One long text can hold most of the tokens, and hide a rise in all the others.
    typical = math.exp(mean([pair.log_ratio for pair in pairs]))
    is_material = after > max(thresholds.MATERIAL_KL_RATIO * before, before + thresholds.KL_NOISE)
    beyond_noise = mean([pair.after - pair.before for pair in pairs]) > thresholds.KL_NOISE
    if not (is_material or (typical > thresholds.MATERIAL_KL_RATIO and beyond_noise)):
        return []
    p_value = signed_rank_test([pair.log_ratio for pair in pairs])
    worst = [pair.index for pair in sorted(pairs, key=lambda pair: -pair.log_ratio)[:_WORST_SHOWN]]
    rose = sum(pair.after > pair.before for pair in pairs)
    baseline_kl = sum(pair.before * pair.tokens for pair in measured) / tokens
    message = (
        f"Mean KL is {after:.3g}, against the baseline's {baseline_kl:.3g}. It rose on {rose} of "
        f"{len(pairs)} prompts"
    )
    evidence = {"kl": after, "baseline": baseline_kl, "typical_ratio": typical, "p_value": p_value}
    evidence |= {"pairs": len(pairs), "rose": rose}
    excess = 1 - thresholds.MATERIAL_KL_RATIO / max(after / (before or 1e-9), typical)
    if p_value < thresholds.REGRESSION_SIGNIFICANCE:
        message += f", typically {typical:.3g}-fold (p = {p_value:.2g})."
        return [_regression("fail", message, _FIX, excess, worst_prompts=worst, **evidence)]
    if is_material and after > thresholds.UNEVEN_KL_RATIO * before:
        message += f", too unevenly to be significant (p = {p_value:.2g})."
        fix = f"Look at prompts[{worst[0]}], which rose most, and add more like it."
        return [_regression("warn", message, fix, excess, worst_prompts=worst, **evidence)]
    return []


def _regression(
    severity: Severity, message: str, fix: str, excess: float = math.inf, **facts: object
) -> Problem:
    evidence = facts | {"users_budget": True}
    return Problem(_CODE, message, fix, severity=severity, evidence=evidence, excess=excess)
