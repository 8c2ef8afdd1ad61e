"""Teacher-force the reference's tokens through cached decoding."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from quantcheck._checks import planning, replay
from quantcheck._checks.decode import capture
from quantcheck._checks.decode.records import DecodeRecord
from quantcheck._checks.layers.capture import compare_layers
from quantcheck._checks.session import Session
from quantcheck._engines.interface import Request
from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.residual import RESIDUAL_HOOKS
from quantcheck._schema.measurements import RAN, DecodeRun, not_applicable

# Short enough that no engine splits the prefill, so that each call for logits is a step.
_LONGEST_PROMPT = 48


@dataclass(frozen=True, slots=True)
class Prefilled:
    """Each token's figures in the prefill of the replayed sequences, to compare decoding with."""

    kl: Tensor | None = None
    # By layer.
    drift: dict[str, Tensor] = field(default_factory=dict)


def record(session: Session) -> None:
    if not (session.manifest.streamed or "decode" in session.skipped):
        with session.attempt("decode"):
            record_decode(session)


def compare(session: Session) -> None:
    if replayed := replay.of_quantized(session):
        layers = session.manifest.layers if replayed.errors else []
        prefilled = Prefilled(replayed.kl, {site: replayed.errors[site][:, 0] for site in layers})
        session.unless_skipped(partial(measure_decode, prefilled=prefilled), "decode")


def measure_decode(session: Session, prefilled: Prefilled | None) -> None:
    """Measure QUANT's decoding. Without `prefilled`, the model is compiled and unhooked."""
    done, check = _decode_runs(session, prefilled), "decode" if prefilled else "compiled"
    result = RAN if done else not_applicable("no sequence is long enough to decode")
    session.found.checks.setdefault(check, result)
    session.of(DecodeRecord).runs = done


def record_decode(session: Session) -> None:
    """Compare the reference's decoding with its own prefill, for the engine's own noise."""
    tokens = sum(replayed.length for replayed in session.manifest.replayed)
    session.manifest.decode = _decode_runs(session, Prefilled(kl=torch.zeros(tokens)))


def _decode_runs(session: Session, prefilled: Prefilled | None) -> list[DecodeRun]:
    """Decode at batch size 1 and at an odd batch size."""
    most = session.manifest.preset.decode_steps
    plans = [(1, max(1, most // 3)), (planning.ODD_BATCH, most)]
    runs = (
        _decode(session, prefilled, batch, steps)
        for batch, steps in session.track("decoding", plans)
    )
    return [run for run in runs if run is not None]


def _decode(
    session: Session, prefilled: Prefilled | None, batch: int, steps: int
) -> DecodeRun | None:
    """Decode one batch for up to `steps` steps. Returns None if the sequences are too short."""
    replayed = session.manifest.replayed_ids()
    long_enough = [index for index, ids in enumerate(replayed) if 2 * len(ids) >= len(replayed[0])]
    chosen = [long_enough[request % len(long_enough)] for request in range(batch)]
    length = min(len(replayed[index]) for index in chosen)
    steps = min(steps, length - 2)
    if steps < 1:
        return None
    prompt = min(length - steps - 1, _LONGEST_PROMPT)
    starts = planning.offsets([len(ids) for ids in replayed])
    forced = [replayed[index][prompt : prompt + steps + 1] for index in chosen]
    sources = [starts[index] + position for index in chosen for position in range(prompt + steps)]
    layers = list(prefilled.drift) if prefilled else []
    hooks = [compare_layers(sources=sources)] if layers else []
    captured = session.run_hooked(
        [Request(replayed[index][:prompt], steps + 1, ignore_eos=True) for index in chosen],
        [*hooks, capture.force_tokens(continuations=forced)],
        followed=prefilled is not None,
    )
    if [completion.token_ids for completion in captured.completions] != forced:
        raise UnmeasurableError("the engine did not take the forced tokens")

    pairs = [(request, step) for request in range(batch) for step in range(1, steps + 1)]
    tokens = [request * (prompt + steps) + prompt + step - 1 for request, step in pairs]
    rows = [sources[token] for token in tokens]
    hidden = session.files.read("replayed")["hidden"][rows]
    targets = [forced[request][step] for request, step in pairs]
    reference = hidden, session.manifest.head_finish
    kl = session.call(capture.score_steps, steps=pairs, targets=targets, reference=reference)["kl"]
    run = DecodeRun(
        batch=batch, steps=[step for _, step in pairs], kl=kl.tolist(), compiled=prefilled is None
    )
    if prefilled is not None and prefilled.kl is not None:
        run.kl_prefill = prefilled.kl[rows].tolist()
        captured.require(RESIDUAL_HOOKS)
        for site, errors in session.take(captured, layers).items():
            run.drift[int(site)] = errors[tokens, 0].tolist()
            run.drift_prefill[int(site)] = prefilled.drift[site][rows].tolist()
    return run
