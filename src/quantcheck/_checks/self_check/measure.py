"""Find by trial how a model's layers pass their state on."""

from quantcheck import _thresholds as thresholds
from quantcheck._checks.self_check import capture
from quantcheck._checks.session import Session
from quantcheck._hooks.residual import RESIDUAL_HOOKS
from quantcheck._hooks.rpc import Tensors
from quantcheck._metrics.activations import error_and_gain

_TOKENS = [0, 0]
_TRIED_SIZE = 8.0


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
    """Find how the layers are called, and which of the tensors that they are given they read.

    `check` is skipped if that can't be told.
    """
    with session.attempt(check):
        session.prefill([_TOKENS], [capture.find_methods()]).require(RESIDUAL_HOOKS)
        if not (plain := _outputs(session, size=0.0)):
            return
        other = _outputs(session, size=_TRIED_SIZE)
        # A layer that gives only NaN, or nothing, has no say.
        is_unmoved = {
            name: error_and_gain(other[name], rows)[0] < thresholds.UNREAD_INPUT
            for name, rows in plain.items()
            if name in other and rows.isfinite().all() and rows.any()
        }
        votes = [is_unmoved[site] for site in session.layers if site in is_unmoved]
        session.call_all(
            capture.set_conventions,
            has_stale_residual=2 * sum(votes) > len(votes),
            has_state_buffer=is_unmoved.get(capture.BESIDE_BUFFER, False)
            and capture.BUFFER in is_unmoved,
        )


def _outputs(session: Session, size: float) -> Tensors:
    captured = session.prefill([_TOKENS], [capture.try_state(size=size)])
    captured.require(RESIDUAL_HOOKS)
    return session.take(captured, [name for name in captured.names if name != "hidden"])
