"""A report's headline metrics, each with a sentence that explains it."""

from dataclasses import dataclass

from quantcheck._report import sign_off
from quantcheck._report.summary import is_scored_on_own_answers
from quantcheck._report.text import counted, number, percent, size
from quantcheck._schema.report import Logits, Results


@dataclass(frozen=True, slots=True)
class Metric:
    """A headline number, formatted, with a sentence that explains it."""

    name: str
    value: str
    meaning: str


def metrics(results: Results) -> list[Metric]:
    """Return the headline metrics that the report has."""
    found = _logit_metrics(results, results.logits) if results.logits else []
    if (server := results.server) and server.same_answers is not None:
        meaning = (
            "How many greedy answers equal the reference's; on average, the first "
            f"{percent(server.shared_start)} of one does"
        )
        found.append(Metric("Same answers", percent(server.same_answers), meaning))
    if acceptance := results.speculation:
        rates = [rate for rate in (acceptance.reference, acceptance.quantized) if rate is not None]
        whose = "The reference's share, then its own" if len(rates) > 1 else "Its share"
        meaning = f"{whose}, of {counted(acceptance.draft_tokens, 'token')} drafted at each step"
        found.append(Metric("Draft acceptance rate", " → ".join(map(percent, rates)), meaning))
    quantized, reference = results.run.quantized, results.run.reference
    if quantized.weight_bytes:
        meaning = "On disk"
        if reference and reference.weight_bytes:
            share = quantized.weight_bytes / reference.weight_bytes
            meaning = f"{share:.0%} of the reference's, on disk"
        found.append(Metric("Weights", size(quantized.weight_bytes), meaning))
    return found


def _logit_metrics(results: Results, logits: Logits) -> list[Metric]:
    low, high = logits.kl_interval
    bounds = "" if low is None or high is None else f"; 95% interval {low:.3g} to {high:.3g}"
    if not logits.is_exact:
        bounds += f"; it is at least {number(logits.kl_lower_bound)}"
    estimated = "" if logits.is_exact else ", estimated"
    tail = f"One token in a hundred is worse than this, of {logits.tokens:,} scored"
    if logits.kl_median is not None:
        tail += f"; the median is {logits.kl_median:.2g}, and p99.9 {number(logits.kl_p999)}"
    flips = "How often both models rank the same token first"
    if logits.confident_flips is not None:
        flips += (
            f"; on {logits.confident_flips:.1%}, they differ though the reference was confident"
        )
    against = sign_off.baselines(logits)
    rtn = "none" if logits.kl_rtn is None else number(logits.kl_rtn)
    return [
        Metric(
            f"Mean KL{estimated}",
            number(logits.kl_mean),
            f"How far its predictions are from the reference's, in nats. 0 is equal{bounds}",
        ),
        *([Metric("RTN baseline", rtn, against[0].upper() + against[1:])] if against else []),
        Metric(f"p99 KL{estimated}", number(logits.kl_p99), tail),
        Metric("Top-1 agreement", percent(logits.top1_agreement), flips),
        Metric(
            f"Perplexity{estimated}" if is_scored_on_own_answers(results) else "Perplexity",
            f"{number(logits.perplexity_reference)} → {number(logits.perplexity_quantized)}",
            "The reference's, then its own. Lower is better",
        ),
    ]
