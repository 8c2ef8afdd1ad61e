"""The replayed sequences, whose activations a recording keeps for every layer.

One pass over them serves the layers, the probes, routing and decoding. It runs for whichever check
asks first, and if it fails, each of those is skipped.
"""

from dataclasses import dataclass, field

from torch import Tensor

from quantcheck._checks import planning
from quantcheck._checks.layers.capture import compare_layers, hold_reference, record_layers
from quantcheck._checks.logits import scoring
from quantcheck._checks.moe.capture import watch_routing
from quantcheck._checks.probes.capture import trace_wiring
from quantcheck._checks.probes.records import ProbesRecord
from quantcheck._checks.session import Captured, Session
from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.residual import RESIDUAL_HOOKS
from quantcheck._hooks.rpc import Hook, Tensors
from quantcheck._schema import sites


@dataclass(slots=True)
class Replay:
    """What the pass gave. A part is empty where the check that needs it was skipped."""

    captured: Captured
    # By MoE block: the experts [T, k] that each token chose.
    routing: Tensors | None = None
    # QUANT's only. Its errors against the reference by site, its last hidden states if they are
    # in the reference's basis, and KL [T].
    errors: Tensors = field(default_factory=dict)
    hidden: Tensor | None = None
    kl: Tensor | None = None


def of_reference(session: Session) -> Replay | None:
    """Return the reference's pass, which stores its residual stream and traces its wiring."""
    return session.shared(_run_reference)


def of_quantized(session: Session) -> Replay | None:
    """Return QUANT's pass. The probes must have found its basis first."""
    return session.shared(_run_quantized)


def take_routing(session: Session, captured: Captured) -> Tensors:
    """Fetch the experts [T, k] that each token chose in a pass with `watch_routing`, by block."""
    names = [name for name in captured.names if name.startswith("routing/")]
    taken = session.take(captured, names)
    return {name.removeprefix("routing/"): chosen for name, chosen in taken.items()}


def send_residual_stream(session: Session) -> None:
    """Send the workers the reference's residual stream, in this model's basis."""
    for site, rows in session.files.each("streams"):
        session.call_all(hold_reference, name=site, rows=in_own_basis(session, rows))


def in_own_basis(session: Session, rows: Tensor) -> Tensor:
    """Map the reference's state between two layers [T, W] into this model's basis."""
    if session.basis.rotation is None and session.basis.scale == 1:
        return rows
    if rows.shape[1] % session.hidden_size:
        raise UnmeasurableError("it is rotated, and its layers pass on more than hidden states")
    return session.basis(rows.reshape(-1, session.hidden_size)).to(rows.dtype).view_as(rows)


def mean_kl(session: Session, hooks: list[Hook]) -> float | None:
    """Return the mean KL on the replayed sequences, or None if none of their tokens is scored."""
    manifest = session.manifest
    truncated = [
        manifest.sequences[replayed.sequence].model_copy(update={"token_ids": ids})
        for replayed, ids in zip(manifest.replayed, manifest.replayed_ids(), strict=True)
    ]
    rows, targets = planning.scored_rows(truncated)
    if not rows:
        return None
    hidden = session.files.read("replayed")["hidden"][rows]
    session.prefill(manifest.replayed_ids(), hooks).require(RESIDUAL_HOOKS)
    return float(scoring.score(session, hidden, targets, rows=rows)["kl"].mean())


def _run_reference(session: Session) -> Replay | None:
    manifest = session.manifest
    # For each layer: the residual stream, attention's output and the MLP's, in 16 bits.
    bytes_per_token = 6 * session.hidden_size * len(session.layers)
    manifest.replayed = planning.replayed(
        manifest.sequences, manifest.preset.replay_tokens, bytes_per_token
    )
    with session.attempt("layers", "probes", "experts", "decode", "compiled"):
        hooks = [watch_routing(), trace_wiring(), record_layers(with_sublayers=True)]
        replay = Replay(session.prefill(manifest.replayed_ids(), hooks))
        session.files.write("replayed", session.take(replay.captured, ["hidden"]))
        with session.attempt("layers"):
            _store_residual_stream(session, replay.captured)
        with session.attempt("experts"):
            replay.routing = take_routing(session, replay.captured)
        return replay
    return None


def _store_residual_stream(session: Session, captured: Captured) -> None:
    manifest = session.manifest
    if not session.layers:
        raise UnmeasurableError("the model's layers could not be found")
    captured.require(RESIDUAL_HOOKS)
    manifest.sublayers = [
        name for name in captured.names if sites.layer_of(name) is not None and "." in name
    ]
    names = [sites.EMBEDDING, *session.layers, *manifest.sublayers]
    session.files.write("streams", session.take(captured, names, at_once=4))


def _run_quantized(session: Session) -> Replay | None:
    session.unless_skipped(send_residual_stream, "layers")
    manifest, wanted = session.manifest, {"layers", "decode", "experts"} - set(session.skipped)
    if not wanted:
        return None
    replay = None
    with session.attempt("layers", "decode", "experts"):
        hooks = [watch_routing(), compare_layers()] if "layers" in wanted else [watch_routing()]
        replay = Replay(captured := session.prefill(manifest.replayed_ids(), hooks))
        if "layers" in wanted:
            with session.attempt("layers"):
                captured.require(RESIDUAL_HOOKS)
                replay.errors = session.take(captured, [sites.EMBEDDING, *manifest.layers])
                # Once the final norm is folded into `lm_head`, its outputs can't be compared.
                if (basis := session.of(ProbesRecord).basis) and basis.kind == "same":
                    replay.hidden = session.take(captured, ["hidden"])["hidden"]
        if "experts" in wanted and manifest.mixtures:
            with session.attempt("experts"):
                replay.routing = take_routing(session, captured)
        if "decode" in wanted:
            hidden = session.files.read("replayed")["hidden"]
            rows = list(range(len(hidden)))
            replay.kl = scoring.score(session, hidden, [0] * len(rows), rows=rows)["kl"]
    return replay
