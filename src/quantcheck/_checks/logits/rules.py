"""The logits' figures for the report. The gate holds them to the budgets."""

import math

from quantcheck._checks.assessment import Assessment
from quantcheck._checks.case import Case
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.logits import tables
from quantcheck._checks.logits.records import LogitsRecord
from quantcheck._schema.problems import Problem
from quantcheck._wording import some


def was_measured(case: Case) -> bool:
    return bool(case.of(LogitsRecord).scores)


def assess(case: Case, defects: list[Problem]) -> Assessment:
    """Report NaN that only the traffic prompts bring out. No range is watched on those."""
    found = case.of(LogitsRecord)
    kinds = dict.fromkeys(
        case.prompts[score.prompt].kind
        for score in found.traffic_scores
        if math.isnan(sum(score.nll_quantized))
    )
    if not kinds or any(math.isnan(sum(score.nll_quantized)) for score in found.scores):
        return Assessment()
    message = f"The logits are not finite on {some(kinds, 4)} prompts, though they are on others."
    fix = "Try --dtype bfloat16. To find the module, run such prompts with --prompts."
    return Assessment([Problem("non-finite", message, fix, blame="unknown", spoils_answers=True)])


def conclude(evidence: Evidence, case: Case, so_far: Assessment) -> Assessment:
    rows = {"prompts": tables.prompts(case), "tokens": tables.tokens(case)}
    return Assessment(_kernel_loss(case), tables={"logits": tables.pooled_logits(case), **rows})


def _kernel_loss(case: Case) -> list[Problem]:
    """What vLLM's own int8 kernel costs on this processor. The checkpoint is not judged by it."""
    both = case.of(LogitsRecord).int8_kernel_kl
    if both is None or not math.isfinite(both[0]):
        return []
    exact, native = both
    message = (
        "This processor has no VNNI, so vLLM's int8 kernel saturates its sums. On the replayed "
        f"tokens, mean KL is {native:.3g} in that kernel, against {exact:.3g} with exact sums. The "
        "difference is the engine's loss, and the checkpoint is judged on exact sums."
    )
    fix = "Serve on a GPU or on a processor with VNNI, or quantize the weights alone."
    figures = {"kl_exact": exact, "kl_kernel": native}
    return [Problem("kernel-loss", message, fix, severity="info", evidence=figures)]
