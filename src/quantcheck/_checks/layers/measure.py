"""Drift and own error, on the sequences whose activations the recording keeps."""

from collections.abc import Iterator

from torch import Tensor

from quantcheck._checks import replay
from quantcheck._checks.detokenizer import Detokenizer
from quantcheck._checks.layers import capture, planting, tracing
from quantcheck._checks.layers.records import LayersRecord
from quantcheck._checks.logits.records import LogitsRecord
from quantcheck._checks.session import Captured, Listener, Session
from quantcheck._hooks.residual import RESIDUAL_HOOKS
from quantcheck._metrics.activations import summarize, token_errors
from quantcheck._recording.manifest import Sequence
from quantcheck._schema import sites

_WORST_CHANNELS = 8


def during_scoring(session: Session) -> Listener:
    """Keep every sequence's residual stream for the traces, if that is small enough."""
    tokens = sum(len(sequence.token_ids) for sequence in session.manifest.sequences)
    if 2 * tokens * session.hidden_size * len(session.layers) > tracing.MOST_BYTES:
        return Listener([], lambda *_: None)

    def keep(captured: Captured, sequences: list[Sequence]) -> None:
        with session.attempt("layers"):
            tracing.store_streams(session, captured, sequences)

    return Listener([capture.record_layers()], keep)


def record(session: Session) -> None:
    manifest = session.manifest
    replay.of_reference(session)
    session.unless_skipped(_check_reference, "layers")
    # Under disk offload, one more pass would read all of the weights again.
    if manifest.replayed and not (manifest.streamed or "logits" in session.skipped):
        with session.optional("The noise floor"):
            # The reference against itself, rounded as another kernel might round it.
            manifest.kl_floor = replay.mean_kl(session, [capture.jitter()])


def repeat(session: Session) -> dict[str, dict[str, float]]:
    if "layers" in session.skipped:
        return {}
    return {"layers": {site: summarize(errors).median for site, errors in _own_errors(session)}}


def compare(session: Session) -> None:
    if (replayed := replay.of_quantized(session)) and replayed.errors:
        _summarize_drift(session, replayed.errors, replayed.hidden)
    session.unless_skipped(measure_own_error, "layers")
    if session.manifest.preset.measures_layer_effects and session.of(LogitsRecord).scores:
        session.unless_skipped(measure_effects, "layers")


def explain(session: Session) -> None:
    # Tracing replaces the residual stream that the workers hold, so it waits for every comparison.
    with session.optional("The worst prompts' error by layer"):
        if "layers" not in session.skipped:
            tracing.trace_worst(session)
    detokenize = Detokenizer(session.tokenizer).running
    session.of(LayersRecord).replayed_text = list(map(detokenize, session.manifest.replayed_ids()))


def _summarize_drift(session: Session, errors: dict[str, Tensor], hidden: Tensor | None) -> None:
    found = session.of(LayersRecord)
    found.drift |= {site: summarize(values) for site, values in errors.items()}
    found.token_drift = {int(site): errors[site][:, 0].tolist() for site in session.manifest.layers}
    if hidden is not None:
        expected = session.files.read("replayed")["hidden"]
        found.drift[sites.FINAL_NORM] = summarize(token_errors(hidden, expected))


def _check_reference(session: Session) -> None:
    replay.send_residual_stream(session)
    planting.require_found_in_place(session, is_reference=True)


def measure_own_error(session: Session) -> None:
    """Measure each sublayer's and layer's error when it is given the reference's input."""
    planting.require_found_in_place(session, is_reference=False)
    manifest, found = session.manifest, session.of(LayersRecord)
    for site, errors in _own_errors(session):
        found.own_error[site] = summarize(errors)
        if site in manifest.layers:
            found.stream_error[int(site)] = float(errors[:, 2].square().mean().sqrt())
            found.token_own_error[int(site)] = errors[:, 0].tolist()
    for stage in session.call_all(capture.worst_channels, count=_WORST_CHANNELS):
        found.worst_channels |= stage
    session.ran("layers")


def measure_effects(session: Session) -> None:
    """Measure how much KL falls when one layer's own error is subtracted from its output."""
    if (baseline := replay.mean_kl(session, [])) is not None:
        for layer in session.track("measuring each layer's effect", session.manifest.layers):
            without = replay.mean_kl(session, [capture.undo_own_error(layer=layer)])
            session.of(LayersRecord).kl_effect[int(layer)] = baseline - (without or 0.0)


def _own_errors(session: Session) -> Iterator[tuple[str, Tensor]]:
    """Replay the sublayers and then the layers, and yield each site with its token errors."""
    manifest = session.manifest
    passes = [(capture.replay_sublayers(), manifest.sublayers)] if manifest.sublayers else []
    passes.append((capture.replay_layers(), manifest.layers))
    for replaying, names in session.track("replaying layers", passes):
        captured = session.prefill(manifest.replayed_ids(), [replaying])
        captured.require(RESIDUAL_HOOKS)
        # Another implementation of the model may not have the same sublayers.
        held = [name for name in names if name in captured.names or name in manifest.layers]
        yield from session.take(captured, held).items()
