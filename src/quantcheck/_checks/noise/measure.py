"""Hold the reference to its own recording, where its engine does not repeat itself exactly."""

from quantcheck import _thresholds as thresholds
from quantcheck._checks import registry
from quantcheck._checks.session import Session
from quantcheck._schema.measurements import skipped


def record(session: Session) -> None:
    manifest = session.manifest
    # Under disk offload, each pass would read all of the weights again.
    if manifest.streamed or not manifest.replayed:
        return
    with session.optional("The engine's noise"):
        repeated = session.take(session.prefill(manifest.replayed_ids(), []), ["hidden"])["hidden"]
        if repeated.equal(session.files.read("replayed")["hidden"]):
            return
        for repeat in registry.in_dependency_order("measure", "repeat"):
            for check, errors in repeat(session).items():
                _keep(session, check, errors)


def _keep(session: Session, check: str, errors: dict[str, float]) -> None:
    """Store a check's errors by site. Under too much noise, its limits would let any fault pass."""
    session.manifest.noise |= errors
    loud = [site for site, error in errors.items() if not error <= thresholds.MOST_NOISE]
    if 2 * len(loud) > len(errors):
        why = (
            "the engine is at fault: the reference differs from itself by over "
            f"{thresholds.MOST_NOISE:.0%} in {len(loud):,} of {len(errors):,} places"
        )
        session.found.checks[check] = skipped(why)
