"""How much of the model's loss each defect can account for.

Small errors add to KL by their squares. So a defect's share is the squared error that its layers
put into the stream beyond what a sound layer does, out of all the squared error.
"""

import math
import statistics
from dataclasses import replace

from quantcheck._checks.case import Case
from quantcheck._checks.layers.records import LayersRecord
from quantcheck._checks.logits.records import LogitsRecord
from quantcheck._checks.probes.attribution import Attribution, attribute
from quantcheck._checks.probes.records import ProbesRecord
from quantcheck._checks.range.rules import is_finite
from quantcheck._schema import sites
from quantcheck._schema.problems import Problem


def with_loss_shares(case: Case, defects: list[Problem]) -> list[Problem]:
    attribution = attribute(case)
    measured = case.measured
    places = [{site.partition(".")[0] for site in it.sites} for it in defects]
    broken = set().union(*places)
    errors = {str(layer): error for layer, error in measured.of(LayersRecord).stream_error.items()}
    own = {
        site: measured.of(LayersRecord).own_error[site].median
        for site in errors
        if site in measured.of(LayersRecord).own_error
    }
    sound = [error for site, error in own.items() if site not in broken]
    ends = {it.site: it.error for it in measured.of(ProbesRecord).norms} | {
        sites.EMBEDDING: case.basis.embedding_error
    }
    ends |= {site: score.error for site, score in attribution.scores.items()}
    errors |= {site: ends[site] for site in broken if site in ends}

    def excess(site: str) -> float:
        if not own.get(site):
            return errors[site] ** 2
        usual = statistics.median(sound) if sound else case.expected_layer_error(site)
        return errors[site] ** 2 * (1 - min(1.0, usual / own[site]) ** 2)

    def share(defect: Problem, place: set[str]) -> float | None:
        if defect.code == "non-finite" and not is_finite(case):
            return 1.0
        if place == {sites.TOWER}:
            return _tower_share(case, attribution, defect)
        if not own or not place <= errors.keys():
            return None
        if not all(errors[site] < 1e100 for site in place):
            return 1.0
        whole = sum(error**2 for error in errors.values() if error < 1e100)
        return math.fsum(map(excess, place)) / whole if whole else 0.0

    return [
        replace(it, loss_share=share(it, place)) for it, place in zip(defects, places, strict=True)
    ]


def _tower_share(case: Case, attribution: Attribution, defect: Problem) -> float | None:
    """Its part of the tower's error, of the KL that answers to pictures have beyond the rest."""
    errors = {site: it.error for site, it in attribution.scores.items() if sites.is_auxiliary(site)}
    errors |= {it.site: it.error for it in case.of(ProbesRecord).norms if it.site in defect.sites}
    scores = case.of(LogitsRecord).scores
    seen = [kl for it in scores if case.prompts[it.prompt].images for kl in it.kl]
    rest = [kl for it in scores if not case.prompts[it.prompt].images for kl in it.kl]
    whole, squares = sum(seen) + sum(rest), sum(it**2 for it in errors.values())
    if not (seen and errors.keys() >= set(defect.sites) and 0 < whole * squares < math.inf):
        return None
    beyond = sum(seen) - len(seen) * statistics.fmean(rest or [0])
    return max(0.0, beyond / whole) * sum(errors[it] ** 2 for it in defect.sites) / squares
