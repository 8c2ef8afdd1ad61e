"""Loss: what the format costs, held to a budget, and the layers that it comes from."""

import json
import math
import re

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.schemes import WEIGHT_NAMES
from quantcheck._diagnosis.case import Case, Draft
from quantcheck._diagnosis.symptoms import LOSS_FIX
from quantcheck._schema import sites
from quantcheck._schema.report import Logits, Severity


def default_budget(case: Case) -> tuple[float, float]:
    return thresholds.KL_BUDGET_8_BIT if case.narrowest_bits >= 8 else thresholds.KL_BUDGET_NARROWER


def budget_findings(case: Case, logits: Logits, max_kl: float | None) -> list[Draft]:
    severity: Severity = "fail"
    if logits.kl_mean is None:
        return [Draft("kl-over-budget", severity, "KL is not finite.", "Find the first NaN.")]
    if max_kl is not None:
        kl, budget = max(logits.kl_mean, logits.kl_decode or 0.0), max_kl
        what = "Mean KL" if kl == logits.kl_mean else "Mean KL in decoding"
        whose = f"--max-kl {max_kl:g}"
    else:
        on_answers = logits.kl_answers is not None
        kl = logits.kl_mean if logits.kl_answers is None else logits.kl_answers
        warn_above, fail_above = default_budget(case)
        severity, budget = ("fail", fail_above) if kl > fail_above else ("warn", warn_above)
        what = "Mean KL on the reference's answers" if on_answers else "Mean KL"
        width = "8 bits or more" if case.narrowest_bits >= 8 else "fewer than 8 bits"
        whose = f"the {budget:g} at which formats of {width} {severity}"
    if kl <= budget:
        return []
    passing = _rounded_up(max(logits.kl_mean, logits.kl_decode or 0.0))
    return [
        Draft(
            "kl-over-budget",
            severity,
            f"{what} is {kl:.3g}, above {whose}.",
            f"{LOSS_FIX} To accept it, pass --max-kl {passing:g}.",
            evidence={
                "kl": kl,
                "budget": budget,
                "would_pass": passing,
                "users_budget": max_kl is not None,
            },
        )
    ]


def loss_sources(case: Case) -> list[Draft]:
    """Whole layers, so that no fused group is split."""
    measured = case.measured
    weights = measured.kl_effect or measured.stream_error
    quantized = {sites.layer_of(site) for site, scheme in case.schemes.items() if scheme.bits < 16}
    ranked = sorted((it for it in weights if it in quantized), key=lambda layer: -weights[layer])
    if len(ranked) < 2 or case.declared.at_load:
        return []
    chosen = ranked[: max(1, round(thresholds.IGNORED_SHARE * len(weights)))]
    prefix = re.escape(case.naming.module("0").removesuffix("0"))
    patterns = [f"re:{prefix}({'|'.join(map(str, sorted(chosen)))})\\..*"]
    added = sum(_bytes_to_restore(case, str(layer)) for layer in chosen)
    basis = "by measured effect on KL" if measured.kl_effect else "by error added to the stream"
    return [
        Draft(
            "loss-sources",
            "info",
            f"The costliest layers, {basis}: {', '.join(map(str, chosen))}. Keeping them in 16 "
            f"bits adds {added / 1e6:,.1f} MB ({added / case.checkpoint.weight_bytes:.0%}).",
            f"Add to the quantizer's ignore list: {json.dumps(patterns)}",
            evidence={
                "ranking": ranked,
                "layers": chosen,
                "ignore": patterns,
                "added_bytes": added,
            },
        )
    ]


def _bytes_to_restore(case: Case, layer: str) -> int:
    bits = {case.naming.module(site): it.weights.bits for site, it in case.schemes.items()}
    added = 0
    for module, tensors in case.naming.modules_within(layer).items():
        weight = next((tensors[name] for name in WEIGHT_NAMES if name in tensors), None)
        if weight is not None and weight.dtype not in ("BF16", "F16", "F32"):
            width = bits.get(module, case.declared.narrowest.weights.bits)
            stored = sum(it.bytes for name, it in tensors.items() if name != "bias")
            added += weight.bytes * 16 // width - stored
    return added


def _rounded_up(value: float) -> float:
    """To two significant digits."""
    step = 10 ** (math.floor(math.log10(value)) - 1)
    return float(f"{(math.floor(value / step) + 1) * step:.2g}")
