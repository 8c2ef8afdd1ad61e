"""Two reports' KL on the prompts that they share, for showing them side by side."""

import math
from dataclasses import dataclass

from quantcheck._schema.report import Model, Results


@dataclass(frozen=True, slots=True)
class PairedKl:
    """Two reports' KL on shared prompts. A figure is NaN if it is not finite or is unknown."""

    prompts: int = 0
    # The second report's mean KL on those prompts, and how far that is above the first's.
    kl: float = math.nan
    difference: float = math.nan
    interval: tuple[float, float] = (math.nan, math.nan)
    # Why no prompt pairs.
    obstacle: str = ""


def paired_kl(first: Results, second: Results) -> PairedKl:
    """Compare two reports' KL on the prompts that they share.

    Prompts differ far more than candidates do, so only the same prompts can be compared.
    """
    from quantcheck._metrics.statistics import mean_and_margin  # It imports SciPy.

    if first.logits is None or second.logits is None:
        return PairedKl(obstacle="no KL was measured")
    if weights_of(first.run.reference) != weights_of(second.run.reference):
        return PairedKl(obstacle="another reference")
    before, after = _scored(first), _scored(second)
    shared = [key for key in before if key in after]
    if not shared:
        return PairedKl(obstacle="no prompt in common" if before and after else "no prompt digests")
    counts = [count for _, count in shared]
    kl = mean_and_margin([after[key] for key in shared], counts)[0]
    difference, margin = mean_and_margin([after[key] - before[key] for key in shared], counts)
    return PairedKl(len(shared), kl, difference, (difference - margin, difference + margin))


def _scored(results: Results) -> dict[tuple[str, int], float]:
    """Return mean KL by (digest, length). An answer of another length is another text."""
    return {
        (prompt.digest, prompt.tokens): math.nan if prompt.kl_mean is None else prompt.kl_mean
        for prompt in results.prompts
        if prompt.digest and prompt.tokens > 0 and not prompt.traffic
    }


def weights_of(model: Model | None) -> object:
    """Return a key that identifies a model's weights, wherever they are kept."""
    if model is None:
        return None
    hashes = {digest for name, digest in model.files.items() if name.endswith(".safetensors")}
    return hashes or (model.source, model.revision)
