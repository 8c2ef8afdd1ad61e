"""Drift and own error, on the sequences whose activations the recording keeps."""

from dataclasses import dataclass, field

from torch import Tensor

from quantcheck import _thresholds as thresholds
from quantcheck._checks import planning
from quantcheck._checks.logits import measure as logits
from quantcheck._checks.session import Captured, Session
from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.worker import Instrument, Tap
from quantcheck._metrics.activations import summarize, token_errors
from quantcheck._schema import sites

_TAP = "streams"
_WORST_CHANNELS = 8


@dataclass(slots=True)
class Prefilled:
    """QUANT on the replayed sequences, for each token: what decoding is held against."""

    kl: Tensor | None = None
    drift: dict[str, Tensor] = field(default_factory=dict)


def record_streams(session: Session, swept: Captured) -> None:
    manifest = session.manifest
    if not session.layers:
        raise UnmeasurableError("the model's layers could not be found")
    swept.require(_TAP)
    manifest.sublayers = [n for n in swept.names if sites.layer_of(n) is not None and "." in n]
    names = [sites.EMBEDDING, *session.layers, *manifest.sublayers]
    session.files.write("streams", session.take(swept, names, at_once=4))


def check_replay(session: Session) -> None:
    """Layers that pass more than a residual stream along would be misread by a replay."""
    send_streams(session)
    for names in session.through("checking the instruments", [session.manifest.layers]):
        for site, errors in _sweep(session, "replay_layers", names).items():
            if not (noise := summarize(errors).median) < thresholds.REPLAY_NOISE:
                raise UnmeasurableError(
                    f"replaying the reference's own input changes layer {site} by {noise:.0%}"
                )


def send_streams(session: Session) -> None:
    for site, rows in session.files.each("streams"):
        session.ask_all(Instrument.hold_stream, site=site, rows=session.basis(rows).to(rows.dtype))


def measure_drift(session: Session, swept: Captured) -> dict[str, Tensor]:
    """Read the drift from a sweep with the `compare` tap. Returns it for each token, by layer."""
    manifest, found = session.manifest, session.found
    swept.require(_TAP)
    errors = session.take(swept, [sites.EMBEDDING, *manifest.layers])
    found.drift |= {site: summarize(values) for site, values in errors.items()}
    found.token_drift = {int(site): errors[site][:, 0].tolist() for site in manifest.layers}
    # Past a norm whose weights were moved into the head, the two can't be laid side by side.
    if found.basis and found.basis.kind == "same":
        hidden = session.take(swept, ["hidden"])["hidden"]
        expected = session.files.read("replayed")["hidden"]
        found.drift[sites.FINAL_NORM] = summarize(token_errors(hidden, expected))
    return {site: errors[site][:, 0] for site in manifest.layers}


def measure_own_error(session: Session) -> None:
    manifest, found = session.manifest, session.found
    passes: list[tuple[Tap, list[str]]]
    passes = [("replay_sublayers", manifest.sublayers), ("replay_layers", manifest.layers)]
    for mode, names in session.through("replaying layers", [it for it in passes if it[1]]):
        for site, errors in _sweep(session, mode, names).items():
            found.own_error[site] = summarize(errors)
            if site in manifest.layers:
                found.stream_error[int(site)] = float(errors[:, 2].square().mean().sqrt())
                found.token_own_error[int(site)] = errors[:, 0].tolist()
    for stage in session.ask_all(Instrument.worst_channels, count=_WORST_CHANNELS):
        found.worst_channels |= stage
    session.ran("layers")


def measure_effects(session: Session) -> None:
    """How much KL goes when one layer's own error is taken back out of the stream."""
    if (whole := replayed_kl(session, [])) is not None:
        for layer in session.through("weighing each layer", session.manifest.layers):
            without = replayed_kl(session, [], layer)
            session.found.kl_effect[int(layer)] = whole - (without or 0.0)


def replayed_kl(session: Session, taps: list[Tap], undo_layer: str | None = None) -> float | None:
    manifest = session.manifest
    cut = [
        manifest.sequences[it.sequence].model_copy(update={"token_ids": ids})
        for it, ids in zip(manifest.replayed, manifest.replayed_ids(), strict=True)
    ]
    rows, targets = planning.scored_rows(cut)
    if not rows:
        return None
    hidden = session.files.read("replayed")["hidden"][rows]
    session.prefill(manifest.replayed_ids(), taps, undo_layer=undo_layer).require(_TAP)
    return float(logits.score(session, hidden, targets, rows=rows)["kl"].mean())


def _sweep(session: Session, mode: Tap, names: list[str]) -> dict[str, Tensor]:
    manifest = session.manifest
    swept = session.prefill(manifest.replayed_ids(), [mode])
    swept.require(_TAP)
    # Another implementation of the model may not have the same sublayers.
    return session.take(swept, [n for n in names if n in swept.names or n in manifest.layers])
