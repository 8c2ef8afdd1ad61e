"""The image prompts: generate from them, and score them on the reference's `pixel_values`."""

from collections import Counter
from collections.abc import Iterator
from itertools import takewhile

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
from quantcheck._checks.vision.tower import measure_tower, record_tower, repeat_tower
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
        images.require_all()
        manifest.picture_settings = next(iter(images.prepared.values())).processor.settings
        answers, manifest.picture_sequences = answer(session, images, manifest.preset)
        manifest.answers += answers
        record_hidden_states(session, images)
        manifest.ranges = read_ranges(session)
        record_tower(session, images)


def repeat(session: Session) -> dict[str, dict[str, float]]:
    has_tower = bool(session.manifest.tower_layers)
    return {"images": repeat_tower(session, session.inputs.images)} if has_tower else {}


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
        images.require_all()
        answers, sequences = answer(session, images, session.inputs.preset)
        session.of(GenerationRecord).answers += answers
        _watch_language_model(session, images, sequences)
        session.of(RangeRecord).ranges = read_ranges(session)
        session.ran("images")


def _compare_on_images(session: Session) -> None:
    """Generate with QUANT's image processor, and compute KL on the reference's `pixel_values`."""
    own, references = session.inputs.images, session.inputs.reference_images
    generated = session.of(GenerationRecord)
    references.require_all()
    for index, expected in references.prepared.items():
        actual = own.prepared.get(index)
        if actual is None or actual.token_ids != expected.token_ids:
            generated.reencoded_prompts.append(index)
    generated.answers += answer(session, own, session.manifest.preset)[0]
    session.of(LogitsRecord).scores += score(session, references)
    session.of(RangeRecord).ranges = read_ranges(session)
    measure_tower(session, references)
    session.ran("images")


def answer(
    session: Session, processed: ProcessedImages, preset: Preset
) -> tuple[list[Answer], list[Sequence]]:
    """Generate greedily. The tower's ranges are watched here, since its outputs are then cached."""
    requests = {
        index: Request(images.token_ids, preset.max_new_tokens, images=images)
        for index, images in processed.prepared.items()
    }
    answers, sequences = [], []
    for batch in session.track("generating from images", [requests] if requests else []):
        captured = session.run_hooked(
            list(batch.values()), [capture.watch_tower_ranges()], followed=False
        )
        captured.require(RANGE_HOOKS)
        for (index, request), completion in zip(batch.items(), captured.completions, strict=True):
            answers.append(answer_of(session, index, request, completion))
            sequences += _sequence(index, request, completion)
        session.ran("generation")
    return answers, sequences


def record_hidden_states(session: Session, processed: ProcessedImages) -> None:
    """Store the reference's last hidden states on each image prompt and its answer."""
    sequences, first = session.manifest.picture_sequences, len(session.manifest.batches)
    for number, sequence in enumerate(session.track("scoring images", sequences), first):
        captured = scoring.checked_prefill(
            session, [sequence], [watch_ranges()], requests_for(processed, sequence)
        )
        hidden = session.take(captured, ["hidden"])["hidden"]
        if not hidden.isfinite().all():
            raise UnmeasurableError(f"the reference gives NaN on an image, in {session.info.dtype}")
        scoring.store_hidden(session, hidden, [sequence], number)


def score(session: Session, processed: ProcessedImages) -> Iterator[TokenScores]:
    """Score QUANT on the recorded image sequences."""
    sequences, first = session.manifest.picture_sequences, len(session.manifest.batches)
    for number, sequence in enumerate(session.track("scoring images", sequences), first):
        if sequence.prompt in processed.prepared:
            yield from scoring.batch_scores(
                session, [sequence], number, requests_for(processed, sequence)
            )


def _watch_language_model(
    session: Session, processed: ProcessedImages, sequences: list[Sequence]
) -> None:
    """Prefill the image sequences, for the peaks that images cause in the language model."""
    for sequence in session.track("scoring images", sequences):
        captured = scoring.checked_prefill(
            session, [sequence], [watch_ranges()], requests_for(processed, sequence)
        )
        captured.require(RANGE_HOOKS)


def requests_for(processed: ProcessedImages, sequence: Sequence) -> list[Request]:
    """Return the request for a sequence: its prompt, with images, and then its answer."""
    images = processed.prepared[sequence.prompt]
    generated = sequence.token_ids[sequence.first_scored :]
    return [Request(images.token_ids + generated, images=images)]


def _sequence(index: int, request: Request, completion: Completion) -> list[Sequence]:
    """Return the prompt and answer as a sequence to score, or none if the answer is empty.

    The answer ends before any image placeholder token, since it has no image for it.
    """
    prompt, expanded = Counter(request.token_ids), Counter(completion.expanded_ids)
    placeholders = {*(prompt - expanded), *dict((expanded - prompt).most_common(1))}
    generated = list(takewhile(lambda token: token not in placeholders, completion.token_ids))
    ids, start = completion.expanded_ids + generated, len(completion.expanded_ids)
    if not generated:
        return []
    return [Sequence(prompt=index, token_ids=ids, first_scored=start, is_answer=True)]
