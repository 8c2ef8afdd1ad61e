"""Two reports' KL on the prompts that they share, for showing them side by side."""

import math
from dataclasses import dataclass

from quantcheck._schema.report import Model, Results


@dataclass(frozen=True, slots=True)
class PairedKl:
    """A figure is NaN if it is not finite or can't be had."""

    prompts: int = 0
    # The second report's mean KL on those prompts, and how far that is above the first's.
    kl: float = math.nan
    difference: float = math.nan
    interval: tuple[float, float] = (math.nan, math.nan)
    # Why no prompt pairs.
    obstacle: str = ""


def paired_kl(first: Results, second: Results) -> PairedKl:
    """Prompts differ far more than candidates do, so only the same prompts can be compared."""
    if first.logits is None or second.logits is None:
        return PairedKl(obstacle="no KL was measured")
    if weights_of(first.run.reference) != weights_of(second.run.reference):
        return PairedKl(obstacle="another reference")
    before, after = _scored(first), _scored(second)
    shared = [key for key in before if key in after]
    if not shared:
        return PairedKl(obstacle="no prompt in common" if before and after else "no prompt digests")
    tokens = sum(count for _, count in shared)
    kl = sum(after[key] * key[1] for key in shared) / tokens
    rises = [(after[key] - before[key], key[1]) for key in shared]
    difference = sum(rise * count for rise, count in rises) / tokens
    margin = _margin([(rise - difference) * count / tokens for rise, count in rises])
    return PairedKl(len(shared), kl, difference, (difference - margin, difference + margin))


def _margin(residuals: list[float]) -> float:
    """Half of a 95% interval, as `mean_interval` gives it: each prompt is one observation."""
    from scipy.special import stdtrit  # Slow to import, and `lint` must start quickly.

    if (count := len(residuals)) < 2:
        return math.nan
    return float(stdtrit(count - 1, 0.975)) * math.hypot(*residuals) * (count / (count - 1)) ** 0.5


def _scored(results: Results) -> dict[tuple[str, int], float]:
    """By digest and length: an answer of another length is another text."""
    return {
        (it.digest, it.tokens): math.nan if it.kl_mean is None else it.kl_mean
        for it in results.prompts
        if it.digest and it.tokens > 0
    }


def weights_of(model: Model | None) -> object:
    """What tells a model's weights from others, wherever they are kept."""
    if model is None:
        return None
    hashes = {digest for name, digest in model.files.items() if name.endswith(".safetensors")}
    return hashes or (model.source, model.revision)
