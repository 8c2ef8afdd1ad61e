"""Teacher forcing on the traffic prompts, which are scored apart from those of mean KL."""

import torch
from torch import Tensor

from quantcheck._checks import planning
from quantcheck._checks.logits import scoring
from quantcheck._checks.logits.records import TRAFFIC_FILE
from quantcheck._checks.session import Session
from quantcheck._recording.manifest import Sequence
from quantcheck._schema.measurements import TokenScores


def recorded_sequences(session: Session) -> list[Sequence]:
    """Return the traffic sequences that the recording has hidden states for."""
    return _sequences(session) if session.files.has(TRAFFIC_FILE) else []


def record_hidden_states(session: Session) -> None:
    # Under disk offload, this would read all of the weights again.
    sequences = [] if session.manifest.streamed else _sequences(session)
    states: dict[str, Tensor] = {}
    for batch in session.track("scoring traffic", planning.batched(sequences)):
        hidden = session.take(scoring.checked_prefill(session, batch, []), ["hidden"])["hidden"]
        parts = hidden[planning.scored_rows(batch)[0]].split([one.scored for one in batch])
        states |= {str(one.prompt): part for one, part in zip(batch, parts, strict=True)}
    if states:
        session.files.write(TRAFFIC_FILE, states)


def recorded_hidden(session: Session, sequences: list[Sequence]) -> Tensor:
    """Return the reference's hidden states [scored tokens, hidden_size] for traffic sequences."""
    keys = [str(sequence.prompt) for sequence in sequences]
    return torch.cat([rows for _, rows in session.files.each(TRAFFIC_FILE, keys)])


def score_quantized(session: Session) -> list[TokenScores]:
    scores = []
    for batch in session.track("scoring traffic", planning.batched(recorded_sequences(session))):
        scoring.checked_prefill(session, batch, [])
        scores += scoring.scores_against(session, batch, recorded_hidden(session, batch))
    return scores


def _sequences(session: Session) -> list[Sequence]:
    manifest = session.manifest
    return planning.traffic_sequences(manifest.prompts, manifest.prompt_ids, manifest.answers)
