"""The prompts that have pictures: answered, and scored on the reference's pixels."""

from collections import Counter
from collections.abc import Iterator

from quantcheck._checks.generation.measure import answer_of
from quantcheck._checks.generation.records import GenerationRecord
from quantcheck._checks.inputs import ProcessedImages
from quantcheck._checks.logits import scoring
from quantcheck._checks.logits.records import LogitsRecord
from quantcheck._checks.range.capture import RANGE_HOOKS, watch_ranges
from quantcheck._checks.range.measure import read_ranges
from quantcheck._checks.range.records import RangeRecord
from quantcheck._checks.session import Session
from quantcheck._checks.vision import capture
from quantcheck._checks.vision.tower import measure_tower, record_tower
from quantcheck._engines.interface import Completion, Request
from quantcheck._errors import UnmeasurableError
from quantcheck._options.presets import Preset
from quantcheck._recording.manifest import Sequence
from quantcheck._schema.measurements import Answer, TokenScores


def record(session: Session) -> None:
    manifest, images = session.manifest, session.inputs.images
    if not images:
        return
    with session.attempt("images"):
        images.require_whole()
        manifest.picture_settings = next(iter(images.prepared.values())).processor.settings
        answers, manifest.picture_sequences = answer(session, images, manifest.preset)
        manifest.answers += answers
        record_hidden_states(session, images)
        manifest.ranges = read_ranges(session)
        record_tower(session, images)


def compare(session: Session) -> None:
    if session.inputs.reference_images:
        session.unless_skipped(_compare_on_images, "images")
    else:
        # QUANT is run without images, so what the reference made of them has no bearing.
        session.found.checks.pop("images", None)


def smoke(session: Session) -> None:
    if not (images := session.inputs.images):
        return
    with session.attempt("images"):
        images.require_whole()
        answers, sequences = answer(session, images, session.inputs.preset)
        session.of(GenerationRecord).answers += answers
        score_alone(session, images, sequences)
        session.of(RangeRecord).ranges = read_ranges(session)
        session.ran("images")


def _compare_on_images(session: Session) -> None:
    """Generate with QUANT's image processor, and compute KL on the reference's `pixel_values`."""
    own, references = session.inputs.images, session.inputs.reference_images
    generated = session.of(GenerationRecord)
    references.require_whole()
    for index, theirs in references.prepared.items():
        ours = own.prepared.get(index)
        if ours is None or ours.token_ids != theirs.token_ids:
            generated.reencoded_prompts.append(index)
    generated.answers += answer(session, own, session.manifest.preset)[0]
    session.of(LogitsRecord).scores += score(session, references)
    session.of(RangeRecord).ranges = read_ranges(session)
    measure_tower(session, references)
    session.ran("images")


def answer(
    session: Session, processed: ProcessedImages, preset: Preset
) -> tuple[list[Answer], list[Sequence]]:
    """Greedily. The tower is watched here, since the engine keeps what it gives for later."""
    requests = {
        index: Request(it.token_ids, preset.max_new_tokens, images=it)
        for index, it in processed.prepared.items()
    }
    answers, sequences = [], []
    for asked in session.track("answering pictures", [requests] if requests else []):
        captured = session.run_hooked(
            list(asked.values()), [capture.watch_tower_ranges()], followed=False
        )
        captured.require(RANGE_HOOKS)
        for (index, request), completion in zip(asked.items(), captured.completions, strict=True):
            answers.append(answer_of(session, index, request, completion))
            sequences += _sequence(index, request, completion)
        session.ran("generation")
    return answers, sequences


def record_hidden_states(session: Session, processed: ProcessedImages) -> None:
    sequences, first = session.manifest.picture_sequences, len(session.manifest.batches)
    for number, sequence in enumerate(session.track("scoring pictures", sequences), first):
        captured = scoring.checked_prefill(
            session, [sequence], [watch_ranges()], _asking(processed, sequence)
        )
        hidden = session.take(captured, ["hidden"])["hidden"]
        if not hidden.isfinite().all():
            raise UnmeasurableError(
                f"the reference gives NaN on a picture, in {session.info.dtype}"
            )
        scoring.store_hidden(session, hidden, [sequence], number)


def score(session: Session, processed: ProcessedImages) -> Iterator[TokenScores]:
    sequences, first = session.manifest.picture_sequences, len(session.manifest.batches)
    for number, sequence in enumerate(session.track("scoring pictures", sequences), first):
        if sequence.prompt in processed.prepared:
            yield from scoring.batch_scores(
                session, [sequence], number, _asking(processed, sequence)
            )


def score_alone(session: Session, processed: ProcessedImages, sequences: list[Sequence]) -> None:
    """For the peaks that pictures bring about in the language model."""
    for sequence in session.track("scoring pictures", sequences):
        captured = scoring.checked_prefill(
            session, [sequence], [watch_ranges()], _asking(processed, sequence)
        )
        captured.require(RANGE_HOOKS)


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
