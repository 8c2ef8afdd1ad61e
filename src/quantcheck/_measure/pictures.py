"""The prompts that have pictures: answered, and scored on the reference's pixels."""

from collections import Counter
from collections.abc import Iterator

from quantcheck._engines.interface import Completion, Request
from quantcheck._errors import UnmeasurableError
from quantcheck._measure import logits
from quantcheck._measure.albums import Album
from quantcheck._measure.generation import answer_of
from quantcheck._measure.session import Session
from quantcheck._options.presets import Preset
from quantcheck._recording.manifest import Sequence
from quantcheck._schema.measurements import Answer, TokenScores


def answer(session: Session, album: Album, preset: Preset) -> tuple[list[Answer], list[Sequence]]:
    """Greedily. The tower is watched here, since the engine keeps what it gives for later."""
    requests = {
        index: Request(it.token_ids, preset.max_new_tokens, pictures=it)
        for index, it in album.prepared.items()
    }
    answers, sequences = [], []
    for asked in session.through("answering pictures", [requests] if requests else []):
        swept = session.sweep(list(asked.values()), ["tower_ranges"], followed=False)
        swept.require("ranges")
        for (index, request), completion in zip(asked.items(), swept.completions, strict=True):
            answers.append(answer_of(session, index, request, completion))
            sequences += _sequence(index, request, completion)
        session.ran("generation")
    return answers, sequences


def record(session: Session, album: Album) -> None:
    sequences, first = session.manifest.picture_sequences, len(session.manifest.batches)
    for number, sequence in enumerate(session.through("scoring pictures", sequences), first):
        swept = logits.checked_prefill(session, [sequence], ["ranges"], _asking(album, sequence))
        hidden = session.take(swept, ["hidden"])["hidden"]
        if not hidden.isfinite().all():
            raise UnmeasurableError(
                f"the reference gives NaN on a picture, in {session.info.dtype}"
            )
        logits.keep_hidden(session, hidden, [sequence], number)


def score(session: Session, album: Album) -> Iterator[TokenScores]:
    sequences, first = session.manifest.picture_sequences, len(session.manifest.batches)
    for number, sequence in enumerate(session.through("scoring pictures", sequences), first):
        if sequence.prompt in album.prepared:
            yield from logits.batch_scores(session, [sequence], number, _asking(album, sequence))


def score_alone(session: Session, album: Album, sequences: list[Sequence]) -> None:
    """For the peaks that pictures bring about in the language model."""
    for sequence in session.through("scoring pictures", sequences):
        swept = logits.checked_prefill(session, [sequence], ["ranges"], _asking(album, sequence))
        swept.require("ranges")


def _asking(album: Album, sequence: Sequence) -> list[Request]:
    pictures = album.prepared[sequence.prompt]
    said = sequence.token_ids[sequence.first_scored :]
    return [Request(pictures.token_ids + said, pictures=pictures)]


def _sequence(index: int, request: Request, completion: Completion) -> list[Sequence]:
    """An answer ends before any token that stands for a picture, since it has none to show."""
    asked, filled = Counter(request.token_ids), Counter(completion.filled_ids)
    marks = {*(asked - filled), *dict((filled - asked).most_common(1))}
    said = completion.token_ids
    said = said[: next((n for n, it in enumerate(said) if it in marks), None)]
    ids, start = completion.filled_ids + said, len(completion.filled_ids)
    return [Sequence(prompt=index, token_ids=ids, first_scored=start, is_answer=True)] * bool(said)
