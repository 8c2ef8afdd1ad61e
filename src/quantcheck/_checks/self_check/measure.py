"""How a model's layers hand their stream on, found by trial on the model itself."""

import math

from quantcheck import _thresholds as thresholds
from quantcheck._checks.session import Session
from quantcheck._hooks.worker import Instrument, Tap

_TOKENS = [0, 0]


def record(session: Session) -> None:
    manifest = session.manifest
    manifest.layers, manifest.width = session.layers, session.width
    if not manifest.streamed:
        find_conventions(session)


def compare(session: Session) -> None:
    find_conventions(session)
    with session.attempt("probes", "layers", "experts"):
        recorded = [projection.site for projection in session.manifest.projections]
        session.ask_all(Instrument.spell_as, projections=recorded)


def smoke(session: Session) -> None:
    find_conventions(session, "range")


def find_conventions(session: Session, check: str = "layers") -> None:
    """Layers that pass two tensors along mean their sum, unless the second changes nothing.

    `check` is skipped if that can't be told.
    """
    with session.attempt(check):
        plain = _checksums(session, "without_residual")
        # A layer that gives only NaN has no say.
        paired = [site for site in session.layers if any(plain.get(site, []))]
        if paired:
            other = _checksums(session, "with_residual")
            sums = ((sum(plain[site]), sum(other.get(site, []))) for site in paired)
            same = sum(math.isclose(*it, rel_tol=thresholds.SAME_RUN) for it in sums)
            if 2 * same > len(paired):
                session.ask_all(Instrument.ignore_residual)


def _checksums(session: Session, tap: Tap) -> dict[str, list[float]]:
    swept = session.prefill([_TOKENS], [tap])
    swept.require("streams")
    return swept.checksums
