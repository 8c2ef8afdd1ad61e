"""Find by trial how a model's layers pass the residual stream on."""

import math

from quantcheck import _thresholds as thresholds
from quantcheck._checks.self_check import capture
from quantcheck._checks.session import Session
from quantcheck._hooks.residual import RESIDUAL_HOOKS

_TOKENS = [0, 0]


def record(session: Session) -> None:
    manifest = session.manifest
    manifest.layers, manifest.width = session.layers, session.hidden_size
    if not manifest.streamed:
        find_conventions(session)


def compare(session: Session) -> None:
    find_conventions(session)
    with session.attempt("probes", "layers", "experts"):
        recorded = [projection.site for projection in session.manifest.projections]
        session.call_all(capture.match_site_names, projections=recorded)


def smoke(session: Session) -> None:
    find_conventions(session, "range")


def find_conventions(session: Session, check: str = "layers") -> None:
    """Find whether layers that pass two tensors on mean their sum, or ignore the second.

    `check` is skipped if that can't be told.
    """
    with session.attempt(check):
        plain = _checksums(session, residual_size=0.0)
        # A layer that gives only NaN has no say.
        paired = [site for site in session.layers if any(plain.get(site, []))]
        if paired:
            other = _checksums(session, residual_size=1.0)
            sums = ((sum(plain[site]), sum(other.get(site, []))) for site in paired)
            same = sum(math.isclose(*pair, rel_tol=thresholds.SAME_RUN) for pair in sums)
            if 2 * same > len(paired):
                session.call_all(capture.ignore_residual)


def _checksums(session: Session, residual_size: float) -> dict[str, list[float]]:
    captured = session.prefill([_TOKENS], [capture.try_residual(size=residual_size)])
    captured.require(RESIDUAL_HOOKS)
    return captured.checksums
