"""Which problem causes which. Every such link is made here, and each needs evidence."""

from typing import NamedTuple

from quantcheck import _thresholds as thresholds
from quantcheck._checks.registry import CODES
from quantcheck._schema import sites
from quantcheck._schema.problems import Problem


class Edge(NamedTuple):
    cause: Problem
    # The effect is no fault in its own right: it has the cause's fix, and no blame.
    absorbs: bool


def cause_of(effect: Problem, problems: list[Problem]) -> Edge | None:
    """Return the link from a problem to its cause among the others, if it has one."""
    others = [other for other in problems if other is not effect and other.severity != "info"]
    from_run = [other for other in others if other.effect is None]
    for cause in others:
        if CODES[cause.code].part_of == effect.code and cause.message == effect.message:
            return Edge(cause, True)
    if effect.effect is not None:
        # Lint's failure is a cause. Its warning is explained by what a run found in the same place.
        same = (other for other in from_run if effect.severity == "warn" and is_same(effect, other))
        return next((Edge(other, False) for other in same), None)
    for cause in from_run:
        if effect.key in cause.cures:
            return Edge(cause, True)
    if sufficient := [other for other in from_run if _accounts_for(other, effect)]:
        return Edge(
            max(sufficient, key=lambda cause: (cause.blame is not None, cause.loss_share or 0)),
            True,
        )
    for cause in others:
        is_drift = cause.code == "config-drift" and cause.effect is None
        if is_drift and (effect.code, effect.blame) == ("layer-diverges", cause.blamed):
            return Edge(cause, False)
        if cause.effect is not None and cause.severity == "fail" and is_same(cause, effect):
            return Edge(cause, False)
    return None


def is_same(linted: Problem, measured: Problem) -> bool:
    """Whether lint and a run have seen one fault."""
    if measured.code in CODES[linted.code].seen_as:
        return True
    if measured.blamed is None or linted.effect == "crash" or not measured.modules:
        return False
    # An expert is measured whole, and linted by its projections.
    place = measured.modules[0]
    is_expert = ".experts." in place
    return any(
        module == place or (is_expert and sites.is_within(module, place))
        for module in linted.modules
    )


def _accounts_for(defect: Problem, effect: Problem) -> bool:
    """Whether a defect is large enough, or of the right kind, to explain a symptom."""
    share, shows_in = defect.loss_share, CODES[effect.code].shows_in
    if effect.code == "non-finite" and effect.spoils_answers:
        # NaN that was seen in the run, and by no probe, may come from a wild value before it.
        depth = sites.depth_of(effect.sites[0] if effect.sites else sites.LM_HEAD)
        depths = [sites.depth_of(site) for site in defect.sites]
        is_large = (share or 0) >= thresholds.CAUSE_SHARE
        return defect.blame is not None and (
            depth in depths or (is_large and min(depths, default=depth) < depth)
        )
    if shows_in is None or effect.blame:
        return False
    if shows_in == "answers" and defect.spoils_answers:
        return True
    return share is not None and share >= (effect.excess or thresholds.CAUSE_SHARE)
