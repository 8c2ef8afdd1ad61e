"""The prompts that have pictures: answered, and scored on the reference's pixels."""

from collections import Counter
from collections.abc import Iterator

from quantcheck._checks.generation.measure import answer_of
from quantcheck._checks.logits import measure as logits
from quantcheck._checks.session import Session
from quantcheck._checks.vision.processed_images import ProcessedImages
from quantcheck._engines.interface import Completion, Request
from quantcheck._errors import UnmeasurableError
from quantcheck._options.presets import Preset
from quantcheck._recording.manifest import Sequence
from quantcheck._schema.measurements import Answer, TokenScores


def answer(
    session: Session, processed: ProcessedImages, preset: Preset
) -> tuple[list[Answer], list[Sequence]]:
    """Greedily. The tower is watched here, since the engine keeps what it gives for later."""
    requests = {
        index: Request(it.token_ids, preset.max_new_tokens, images=it)
        for index, it in processed.prepared.items()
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


def record(session: Session, processed: ProcessedImages) -> None:
    sequences, first = session.manifest.picture_sequences, len(session.manifest.batches)
    for number, sequence in enumerate(session.through("scoring pictures", sequences), first):
        swept = logits.checked_prefill(
            session, [sequence], ["ranges"], _asking(processed, sequence)
        )
        hidden = session.take(swept, ["hidden"])["hidden"]
        if not hidden.isfinite().all():
            raise UnmeasurableError(
                f"the reference gives NaN on a picture, in {session.info.dtype}"
            )
        logits.keep_hidden(session, hidden, [sequence], number)


def score(session: Session, processed: ProcessedImages) -> Iterator[TokenScores]:
    sequences, first = session.manifest.picture_sequences, len(session.manifest.batches)
    for number, sequence in enumerate(session.through("scoring pictures", sequences), first):
        if sequence.prompt in processed.prepared:
            yield from logits.batch_scores(
                session, [sequence], number, _asking(processed, sequence)
            )


def score_alone(session: Session, processed: ProcessedImages, sequences: list[Sequence]) -> None:
    """For the peaks that pictures bring about in the language model."""
    for sequence in session.through("scoring pictures", sequences):
        swept = logits.checked_prefill(
            session, [sequence], ["ranges"], _asking(processed, sequence)
        )
        swept.require("ranges")


def _asking(processed: ProcessedImages, sequence: Sequence) -> list[Request]:
    images = processed.prepared[sequence.prompt]
    said = sequence.token_ids[sequence.first_scored :]
    return [Request(images.token_ids + said, images=images)]


def _sequence(index: int, request: Request, completion: Completion) -> list[Sequence]:
    """An answer ends before any token that stands for a picture, since it has none to show."""
    asked, filled = Counter(request.token_ids), Counter(completion.filled_ids)
    marks = {*(asked - filled), *dict((filled - asked).most_common(1))}
    said = completion.token_ids
    said = said[: next((n for n, it in enumerate(said) if it in marks), None)]
    ids, start = completion.filled_ids + said, len(completion.filled_ids)
    return [Sequence(prompt=index, token_ids=ids, first_scored=start, is_answer=True)] * bool(said)
