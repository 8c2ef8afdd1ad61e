"""The compiled run's one pass: teacher-forced decoding, with no hooks on the modules."""

from quantcheck._checks.decode.measure import measure_decode
from quantcheck._checks.logits import scoring
from quantcheck._checks.session import Session


def run_alone(session: Session) -> None:
    with session.attempt("compiled"):
        scoring.send_lm_head(session)
        measure_decode(session, None)
