"""Trace a prompt through the layers: where its error arises, and its prediction diverges."""

import math

import torch

from quantcheck._checks.detokenizer import Detokenizer
from quantcheck._checks.layers import capture
from quantcheck._checks.layers.records import LayersRecord, Trace
from quantcheck._checks.logits.records import LogitsRecord
from quantcheck._checks.replay import in_own_basis
from quantcheck._checks.session import Captured, Session
from quantcheck._hooks.residual import RESIDUAL_HOOKS
from quantcheck._hooks.rpc import Tensors
from quantcheck._metrics.activations import token_errors
from quantcheck._recording.manifest import Sequence
from quantcheck._schema import sites
from quantcheck._schema.measurements import TokenScores

# The cache's recording keeps every sequence's residual stream if that takes no more than this.
MOST_BYTES = 2**30
_PROMPTS, _TOKENS, _CHANNELS, _LONGEST = 3, 3, 3, 1024


def store_streams(session: Session, captured: Captured, sequences: list[Sequence]) -> None:
    """Store each sequence's residual stream, from a pass that had `record_layers`."""
    captured.require(RESIDUAL_HOOKS)
    streams, start = session.take(captured, [sites.EMBEDDING, *session.layers], at_once=4), 0
    for sequence in sequences:
        rows = slice(start, start + min(len(sequence.token_ids), _LONGEST))
        session.files.write(
            f"traced-{sequence.prompt}", {site: whole[rows] for site, whole in streams.items()}
        )
        start += len(sequence.token_ids)


def trace_worst(session: Session) -> None:
    """Trace the prompts with the highest mean KL."""

    def mean_kl(scores: TokenScores) -> float:
        return math.inf if math.isnan(mean := sum(scores.kl) / len(scores.kl)) else mean

    sequences = {sequence.prompt: sequence for sequence in session.manifest.sequences}
    kept = [
        scores
        for scores in session.of(LogitsRecord).scores
        if scores.kl and session.files.has(f"traced-{scores.prompt}")
    ]
    for scores in session.track("tracing", sorted(kept, key=mean_kl)[: -_PROMPTS - 1 : -1]):
        streams = session.files.read(f"traced-{scores.prompt}")
        ids = sequences[scores.prompt].token_ids[:_LONGEST]
        captured = session.prefill([ids], [capture.record_layers()])
        session.of(LayersRecord).traces.append(trace(session, ids, captured, streams, scores))


def trace(
    session: Session,
    token_ids: list[int],
    captured: Captured,
    streams: Tensors,
    scores: TokenScores,
) -> Trace:
    """Trace one prompt against the reference's residual stream, `streams`.

    `captured` is QUANT's pass on these tokens, with `record_layers`.
    """
    captured.require(RESIDUAL_HOOKS)
    layers, length = session.layers, min(len(token_ids), _LONGEST)
    actual = {
        site: rows[:length] for site, rows in session.take(captured, layers, at_once=32).items()
    }
    expected = {site: in_own_basis(session, rows) for site, rows in streams.items()}
    for site, rows in expected.items():
        session.call_all(capture.hold_reference, name=site, rows=rows)
    replayed = session.prefill([token_ids[:length]], [capture.replay_layers()])
    replayed.require(RESIDUAL_HOOKS)
    errors = session.take(replayed, layers)
    own = torch.stack([errors[site][:, 0] for site in layers])
    worst = own.nan_to_num(math.inf).argmax(0).tolist()
    found = Trace(
        prompt=scores.prompt,
        text=Detokenizer(session.tokenizer).running(token_ids[:length]),
        own_error=own.tolist(),
        drift=[token_errors(actual[site], expected[site])[:, 0].tolist() for site in layers],
        worst_layers=worst,
    )
    for stage in session.call_all(capture.token_channels, layers=worst, count=_CHANNELS):
        found.channels |= stage
    if any(rows.shape[1] != session.hidden_size for rows in actual.values()):
        # The logit lens reads one residual stream.
        return found
    # A token is predicted at the position before it.
    kl = torch.tensor(scores.kl[: length + 1 - scores.first_position]).nan_to_num(math.inf)
    for step in kl.topk(min(_TOKENS, len(kl))).indices.tolist():
        row = scores.first_position + step - 1
        both = (torch.stack([model[site][row] for site in layers]) for model in (expected, actual))
        with session.optional("The layer where a wrong prediction sets in"):
            by_layer = session.call(capture.logit_lens_kl, expected=next(both), actual=next(both))
            if not by_layer[-1] <= 0:
                close = [
                    layer
                    for layer, value in enumerate(by_layer)
                    if value < min(by_layer[-1], 1e9) / 2
                ]
                found.partings[row + 1] = min(max(close, default=-1) + 1, len(by_layer) - 1)
    return found
