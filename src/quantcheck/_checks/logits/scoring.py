"""Teacher-forced scoring, and the self-check that stands behind it."""

import math

import torch
from torch import Tensor

from quantcheck import _thresholds as thresholds
from quantcheck._checks import planning
from quantcheck._checks.logits import capture
from quantcheck._checks.logits.same_file import SameFile
from quantcheck._checks.range.capture import RANGE_HOOKS, watch_ranges
from quantcheck._checks.session import Captured, Session
from quantcheck._engines.interface import Request
from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.rpc import Hook, Tensors
from quantcheck._recording.manifest import Sequence
from quantcheck._schema.measurements import TokenScores

_BLOCK_BYTES = 2**25
_COLUMNS_AT_ONCE = 128


def batch_scores(
    session: Session, sequences: list[Sequence], number: int, requests: list[Request] | None = None
) -> list[TokenScores]:
    """Prefill a batch, watching its ranges, and score it against the recording's batch `number`."""
    captured = checked_prefill(session, sequences, [watch_ranges()], requests)
    scores = scores_of(session, sequences, number, watch_range=True)
    with session.attempt("range"):
        captured.require(RANGE_HOOKS)
    return scores


def store_hidden(session: Session, hidden: Tensor, sequences: list[Sequence], number: int) -> None:
    """Store those of a batch's last hidden states that `scores_of` reads."""
    session.files.write(f"hidden-{number}", {"hidden": hidden[planning.scored_rows(sequences)[0]]})


def recorded_hidden(session: Session, sequences: list[Sequence]) -> Tensor:
    """Return the reference's hidden states for the scored tokens of any sequences' starts."""
    manifest, wanted, found = (
        session.manifest,
        {one.prompt for one in sequences},
        dict[int, Tensor](),
    )
    batches = [[manifest.sequences[index] for index in batch] for batch in manifest.batches]
    for number, batch in enumerate([*batches, *([one] for one in manifest.picture_sequences)]):
        if wanted.intersection(one.prompt for one in batch):
            hidden = session.files.read(f"hidden-{number}")["hidden"]
            parts = hidden.split([one.scored for one in batch])
            found |= {one.prompt: part for one, part in zip(batch, parts, strict=True)}
    return torch.cat([found[one.prompt][: one.scored] for one in sequences])


def checked_prefill(
    session: Session,
    sequences: list[Sequence],
    hooks: list[Hook],
    requests: list[Request] | None = None,
) -> Captured:
    """Prefill, and require that the captured states give the logprobs that the engine reports.

    `requests` is for sequences that have images.
    """
    lengths = [len(sequence.token_ids) for sequence in sequences]
    requests = requests or [Request(sequence.token_ids) for sequence in sequences]
    captured = session.run_hooked(requests, hooks, lengths=lengths)
    for sequence, completion in zip(sequences, captured.completions, strict=True):
        if completion.expanded_ids not in ([], sequence.token_ids):
            raise UnmeasurableError("the two engines expand an image's placeholder differently")
    if "hidden" not in captured.names:
        raise UnmeasurableError("the ranks disagree on the last hidden states")
    reported = [completion.first_top_logprobs for completion in captured.completions]
    last_rows = [start + n - 1 for start, n in zip(planning.offsets(lengths), lengths, strict=True)]
    rebuilt = session.call(
        capture.logprobs, rows=last_rows, token_ids=[list(top) for top in reported]
    )
    for theirs, (ours, peak) in zip(reported, rebuilt, strict=True):
        for expected, actual in zip(theirs.values(), ours, strict=True):
            both_broken = not (math.isfinite(expected) or math.isfinite(actual))
            if not (
                both_broken
                or abs(expected - actual)
                <= thresholds.LEAST_LOGPROB_TOLERANCE + thresholds.LOGIT_ROUNDING * peak
            ):
                raise UnmeasurableError(
                    f"captured states give a logprob of {actual:.3g} where the engine reports "
                    f"{expected:.3g}"
                )
    return captured


def record_lm_head(session: Session, hidden: Tensor) -> None:
    """Store `lm_head`, and require that it rebuilds this engine's logits for the last batch."""
    hidden_size = hidden.shape[1]
    replies = [
        session.call(
            capture.lm_head_columns, start=start, stop=min(start + _COLUMNS_AT_ONCE, hidden_size)
        )
        for start in range(0, hidden_size, _COLUMNS_AT_ONCE)
    ]
    weight = torch.cat(replies).T
    tensors, session.manifest.head_finish = session.call(capture.after_lm_head)
    blocks = weight.split(max(1, _BLOCK_BYTES // (hidden_size * weight.element_size())))
    tensors |= {f"{index:05}": block for index, block in enumerate(blocks)}
    session.files.write("head", tensors)
    send_lm_head(session)
    rows = list(range(0, len(hidden), max(1, len(hidden) // 16)))
    kl = score(session, hidden[rows], [0] * len(rows), rows=rows)["kl"].mean()
    if not kl < thresholds.REBUILT_KL:
        raise UnmeasurableError(f"the stored lm_head does not rebuild the logits (KL {kl:.3g})")


def send_lm_head(session: Session) -> None:
    """Give the workers the reference's `lm_head`. Those that can map its file share one copy."""
    if all(session.call_all(capture.map_lm_head, file=SameFile.at(session.files.path("head")))):
        return
    for name, block in session.files.each("head"):
        session.call_all(capture.hold_lm_head, name=name, block=block)


def score(
    session: Session,
    hidden: Tensor | None,
    targets: list[int],
    rows: list[int],
    *,
    watch_range: bool = False,
) -> Tensors:
    """Return token statistics for `rows` of the last batch, against the reference's `hidden`."""
    reference = None if hidden is None else (hidden, session.manifest.head_finish)
    return session.call(
        capture.score, targets=targets, reference=reference, rows=rows, watch_range=watch_range
    )


def scores_of(
    session: Session, sequences: list[Sequence], number: int | None, *, watch_range: bool = False
) -> list[TokenScores]:
    """Score the last batch against the recording's of that number, or with none against itself."""
    hidden = None if number is None else session.files.read(f"hidden-{number}")["hidden"]
    return scores_against(session, sequences, hidden, watch_range=watch_range)


def scores_against(
    session: Session, sequences: list[Sequence], hidden: Tensor | None, *, watch_range: bool = False
) -> list[TokenScores]:
    """Score the last batch against the reference's `hidden`, or with none against itself."""
    rows, targets = planning.scored_rows(sequences)
    statistics = score(session, hidden, targets, rows=rows, watch_range=watch_range)
    counts = [sequence.scored for sequence in sequences]
    split = {name: values.split(counts) for name, values in statistics.items()}
    return [
        TokenScores(
            prompt=sequence.prompt,
            first_position=sequence.first_scored,
            **{name: parts[index].tolist() for name, parts in split.items()},
        )
        for index, sequence in enumerate(sequences)
    ]
