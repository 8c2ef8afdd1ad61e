"""How much of the model's loss each defect can account for.

Small errors add to KL by their squares. So a defect's share is the squared error that its layers
add to the residual stream beyond what a healthy layer does, out of all the squared error. Each
error counts by how much of it reaches the last layer's output.
"""

import math
import statistics
from dataclasses import replace
from itertools import pairwise

from quantcheck import _thresholds as thresholds
from quantcheck._checks.case import Case
from quantcheck._checks.layers.records import LayersRecord
from quantcheck._checks.logits.records import LogitsRecord
from quantcheck._checks.probes.attribution import Attribution, attribute
from quantcheck._checks.probes.records import ProbesRecord
from quantcheck._checks.range.rules import is_finite
from quantcheck._schema import sites
from quantcheck._schema.problems import Problem

# The square of a larger error could overflow.
_WILD_ERROR = 1e100


def with_loss_shares(case: Case, defects: list[Problem]) -> list[Problem]:
    """Return the defects with `loss_share` set, where it can be estimated."""
    attribution, layers = attribute(case), case.of(LayersRecord)
    places = [{site.partition(".")[0] for site in defect.sites} for defect in defects]
    broken = set().union(*places)
    errors = {str(layer): error for layer, error in layers.stream_error.items()}
    own = {site: layers.own_error[site].median for site in errors if site in layers.own_error}
    healthy = [error for site, error in own.items() if site not in broken]
    ends = {norm.site: norm.error for norm in case.of(ProbesRecord).norms}
    ends[sites.EMBEDDING] = case.basis.embedding_error
    ends |= {site: score.error for site, score in attribution.scores.items()}
    errors |= {site: ends[site] for site in broken if site in ends}
    weights = _propagation_weights(layers)
    costs = {
        site: weights.get(site, 1.0) * error**2
        for site, error in errors.items()
        if error < _WILD_ERROR
    }

    def excess(site: str) -> float:
        if not own.get(site):
            return costs[site]
        usual = statistics.median(healthy) if healthy else case.expected_layer_error(site)
        return costs[site] * (1 - min(1.0, usual / own[site]) ** 2)

    def share(defect: Problem, place: set[str]) -> float | None:
        if defect.code == "non-finite" and not is_finite(case):
            return 1.0
        if place == {sites.TOWER}:
            return _tower_share(case, attribution, defect)
        if not own or not place <= errors.keys():
            return None
        if not place <= costs.keys():
            return 1.0
        total = sum(costs.values())
        return math.fsum(map(excess, place)) / total if total else 0.0

    return [
        replace(defect, loss_share=share(defect, place))
        for defect, place in zip(defects, places, strict=True)
    ]


def _propagation_weights(layers: LayersRecord) -> dict[str, float]:
    """Return the factor by which later layers scale the squared error of each layer's output.

    Errors are relative to the residual stream, which grows with depth, so an early one is diluted.
    The embedding has a factor too.
    """
    errors = {str(layer): error for layer, error in sorted(layers.stream_error.items())}
    weights, weight = {}, 1.0
    for earlier, layer in reversed(list(pairwise([sites.EMBEDDING, *errors]))):
        if earlier in layers.drift and layer in layers.drift:
            before, after = layers.drift[earlier].median, layers.drift[layer].median
            weight *= _error_gain(before, after, errors[layer])
        weights[earlier] = weight
    return weights


def _error_gain(before: float, after: float, added: float) -> float:
    """Return one layer's factor on the squared drift of its input, or 1 if that can't be told.

    `before` and `after` are the drift of its input and output, and `added` is its own error. With
    independent errors, after**2 = factor * before**2 + added**2.
    """
    if not all(0 < drift < _WILD_ERROR for drift in (before, after)) or not added < _WILD_ERROR:
        return 1.0
    if added**2 > thresholds.DOMINANT_OWN_ERROR * after**2:
        return min(1.0, after / before) ** 2
    return (after**2 - added**2) / before**2


def _tower_share(case: Case, attribution: Attribution, defect: Problem) -> float | None:
    """Return a vision tower defect's share of the loss.

    That is its part of the tower's error, times the KL that answers to images have beyond the rest.
    """
    errors = {
        site: score.error for site, score in attribution.scores.items() if sites.is_auxiliary(site)
    }
    errors |= {
        norm.site: norm.error for norm in case.of(ProbesRecord).norms if norm.site in defect.sites
    }
    scores = case.of(LogitsRecord).scores
    on_images = [kl for score in scores if case.prompts[score.prompt].images for kl in score.kl]
    on_text = [kl for score in scores if not case.prompts[score.prompt].images for kl in score.kl]
    whole, squares = sum(on_images) + sum(on_text), sum(error**2 for error in errors.values())
    if not (on_images and errors.keys() >= set(defect.sites) and 0 < whole * squares < math.inf):
        return None
    beyond = sum(on_images) - len(on_images) * statistics.fmean(on_text or [0])
    return max(0.0, beyond / whole) * sum(errors[site] ** 2 for site in defect.sites) / squares
